import math

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend import _compat
from etbackend._ir import graphs, programs

_SCALING = {"mul", "div"}  # To add or subtract, PyTorch too rounds the number to 16 bits.
_HALVES = (torch.float16, torch.bfloat16)


def keep_numbers_exact(program: ExportedProgram) -> None:
    """Protect the numbers that `to_edge` would spoil, as in `half * 1e5` or `double * 1e-60`.

    It makes each a float32 tensor, and then converts that to the dtype of the other operand.
    """
    constants = {n: e.tensor for n, e in programs.stored(program).items() if not e.is_state}
    for node in graphs.operators(program.graph_module):
        result = node.meta.get("val")
        if not isinstance(node.target, _compat.OpOverload) or not isinstance(result, Tensor):
            continue
        if result.dtype in (torch.float64, torch.complex128):
            _hold_as_doubles(node)
        elif result.dtype in _HALVES and _name(node) in _SCALING:
            other = constants.get(node.args[1], node.args[1])  # type: ignore[arg-type]
            _pass_as_scalar(node, other, result.dtype)


def _name(node: fx.Node) -> str:
    return graphs.op_name(node).split(".")[1].rstrip("_")


def _hold_as_doubles(node: fx.Node) -> None:
    parameters = _compat.schema(node.target).arguments  # type: ignore[arg-type]
    for index, (number, parameter) in enumerate(zip(node.args, parameters, strict=False)):
        is_number = isinstance(number, int | float) and str(parameter.type) == "Tensor"
        if is_number and torch.tensor(number).item() != number:
            double = torch.tensor(number, dtype=torch.float64)
            node.update_arg(index, graphs.add_attribute(node, f"{node.name}_scalar", double))


def _pass_as_scalar(node: fx.Node, other: object, dtype: torch.dtype) -> None:
    """PyTorch computes with the number in float32, and so does the `Scalar` overload."""
    if isinstance(other, Tensor) and other.dim() == 0:
        other = other.item()
    if not isinstance(other, int | float) or not isinstance(node.args[0], fx.Node):
        return
    rounded = torch.tensor(other, dtype=torch.float64).to(dtype).item()
    survives = math.isnan(other) or math.isclose(rounded, other, rel_tol=torch.finfo(dtype).eps)
    if not survives and node.args[0].meta["val"].dtype == dtype:
        variant = graphs.op_name(node).split(".")[2].replace("Tensor", "Scalar")
        node.target = getattr(node.target.overloadpacket, variant)  # type: ignore[union-attr]
        node.update_arg(1, other)
