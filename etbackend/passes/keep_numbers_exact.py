import math

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend import _compat
from etbackend._ir import graphs, programs

# To add or subtract, PyTorch too rounds the number to 16 bits.
_SCALING = {"mul", "div", "floor_divide"}
_HALVES = (torch.float16, torch.bfloat16)


def keep_numbers_exact(program: ExportedProgram) -> None:
    """Protect the numbers that `to_edge` would spoil, as in `half * 1e5` or `x * 1j`.

    It makes each a float32 tensor, and then converts that to the dtype of the other operand.
    """
    constants = {n: e.tensor for n, e in programs.stored(program).items() if not e.is_state}
    for node in graphs.operators(program.graph_module):
        result = node.meta.get("val")
        if not isinstance(node.target, _compat.OpOverload) or not isinstance(result, Tensor):
            continue
        if result.dtype == torch.float64 or result.is_complex():
            _hold_as_tensors(node, result.dtype)
        elif result.dtype in _HALVES and graphs.family(node).rstrip("_") in _SCALING:
            other = constants.get(node.args[1], node.args[1])  # type: ignore[arg-type]
            _pass_as_scalar(node, other, result.dtype)


def _hold_as_tensors(node: fx.Node, dtype: torch.dtype) -> None:
    parameters = _compat.schema(node.target).arguments  # type: ignore[arg-type]
    for index, (number, parameter) in enumerate(zip(node.args, parameters, strict=False)):
        is_number = isinstance(number, int | float | complex) and str(parameter.type) == "Tensor"
        if is_number and (dtype.is_complex or torch.tensor(number).item() != number):
            exact = torch.tensor(number, dtype=dtype)
            node.update_arg(index, graphs.add_attribute(node, f"{node.name}_scalar", exact))


def _pass_as_scalar(node: fx.Node, other: object, dtype: torch.dtype) -> None:
    """PyTorch computes with the number in float32, and so does the `Scalar` overload."""
    if isinstance(other, Tensor) and other.dim() == 0:
        other = other.item()
    if not isinstance(other, int | float) or not isinstance(node.args[0], fx.Node):
        return
    rounded = torch.tensor(other, dtype=torch.float64).to(dtype).item()
    is_floor = graphs.family(node).startswith("floor_divide")
    # Where the quotient is rounded, the smallest error in the divisor can move it by 1.
    slack = 0 if is_floor or node.kwargs.get("rounding_mode") else torch.finfo(dtype).eps
    survives = math.isnan(other) or math.isclose(rounded, other, rel_tol=slack)
    if survives or node.args[0].meta["val"].dtype != dtype:
        return
    _, name, variant = graphs.op_name(node).split(".")
    if is_floor:
        name, variant = name.replace("floor_divide", "div"), "Scalar_mode"
        node.update_kwarg("rounding_mode", "floor")
    node.target = getattr(getattr(torch.ops.aten, name), variant.replace("Tensor", "Scalar"))
    node.update_arg(1, other)
