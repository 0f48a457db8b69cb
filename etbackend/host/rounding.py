"""Divisions, powers, shifts and scales that the host rounds in another way than PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import exir, fakes
from etbackend._ir import graphs, programs, quantization
from etbackend.host.correction import Case, correction

Operand = Tensor | int | float
_ROUNDED_DIVISIONS = "div.Tensor_mode", "div.Scalar_mode"
_NAMES = ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "fmod", "remainder")
_PLACES = {f"aten.{name}.Scalar": 1 for name in _NAMES} | {"aten.pow.Scalar": 0}
_CLAMP = exir.edge_ops.aten.clamp.default
_BEYOND_ANY_RANGE = 2.0**34  # In steps.


def _truncates(case: Case, *dtypes: torch.dtype) -> bool:
    return case.named.get("rounding_mode", "trunc") == "trunc" and case.result.dtype in dtypes


def _truncates_halves(case: Case) -> bool:
    divisor = case.named["other"]
    is_whole_tensor = isinstance(divisor, Tensor) and math.prod(fakes.largest_shape(divisor)) > 1
    return is_whole_tensor and _truncates(case, torch.float16, torch.bfloat16)


def _may_shift_too_far(case: Case) -> bool:
    count = case.named["other"]
    return not isinstance(count, int) or not 0 <= count < bits(case.result)


def _has_fractions(case: Case) -> bool:
    return case.in_integers and any(isinstance(each, float) for each in case.args)


@correction("remainder", when=lambda case: case.in_integers)
def remainder(x: Tensor, divisor: Operand) -> Tensor:
    """The kernel gives the dividend's sign."""
    return x - x // divisor * divisor


@correction("fmod", when=lambda case: _truncates(case, torch.int64))
def fmod(x: Tensor, divisor: Operand) -> Tensor:
    """The kernel computes in float64, which holds 53 bits."""
    return x - _truncated(x, divisor) * divisor


@correction(*_ROUNDED_DIVISIONS, when=lambda case: _truncates(case, torch.int64))
def trunc_divide(x: Tensor, divisor: Operand, **_: object) -> Tensor:
    return _truncated(x, divisor)


def _truncated(x: Tensor, divisor: Operand) -> Tensor:
    floor = x // divisor
    return floor + ((floor < 0) & (floor * divisor != x))


@correction("div.Tensor_mode", when=_truncates_halves)
def trunc_divide_halves(x: Tensor, divisor: Tensor, **_: object) -> Tensor:
    """PyTorch rounds the quotient to 16 bits first, which can reach an integer."""
    return (x / divisor).trunc()


@correction("pow", when=lambda case: case.in_integers)
def power(base: Operand, exponent: Operand) -> Tensor:
    """The kernel goes by way of float64. This multiplies repeated squares instead."""
    dtype = torch.result_type(base, exponent)
    count = exponent.bit_length() if isinstance(exponent, int) else torch.iinfo(dtype).bits
    first, wanted = (torch.as_tensor(x).long().unsqueeze(-1) for x in (base, exponent))
    squares = [first]
    for _ in range(count - 1):
        squares.append(squares[-1] * squares[-1])
    is_picked = torch.bitwise_right_shift(wanted, torch.arange(len(squares))).bitwise_and(1) == 1
    factors = torch.where(is_picked, torch.cat(squares, -1), 1)
    return (factors * ((wanted >= 0) | (first.abs() == 1))).prod(-1).to(dtype)


@correction("ceil", "floor", "round", "trunc", when=lambda case: case.in_integers)
def already_whole(x: Tensor) -> Tensor:
    """The kernels round an integer by way of a float, which loses its low bits."""
    return x + 0


@correction("bitwise_left_shift", when=_may_shift_too_far)
def shift_left(x: Tensor, count: Any) -> Tensor:
    """The kernels take the count modulo the width, where PyTorch shifts every bit out."""
    shifted = torch.bitwise_left_shift(x, count)
    return shifted * ((count >= 0) & (count < bits(shifted)))


@correction("bitwise_right_shift", when=_may_shift_too_far)
def shift_right(x: Tensor, count: Any) -> Tensor:
    shifted = torch.bitwise_right_shift(x, count)
    fits = torch.as_tensor((count >= 0) & (count < bits(shifted)))
    return torch.where(fits, shifted, -(x < 0).to(shifted.dtype))


@correction("arange.start", "arange.start_step", when=_has_fractions)
def whole_range(start: float, end: float, step: float = 1, *, dtype: Any, **_: object) -> Tensor:
    """PyTorch drops the fractions of `start` and `step`, and the kernel those of the results."""
    count = torch.ops.aten.arange.start_step(start, end, step, dtype=dtype).shape[0]
    return (torch.arange(count) * math.trunc(step) + math.trunc(start)).to(dtype)


@correction("quantized_decomposed.choose_qparams.tensor")
def choose_qparams(x: Tensor, least: int, most: int, eps: float, _: object) -> tuple[Tensor, ...]:
    """The kernel has a smallest scale of its own, and ignores `eps`."""
    low = x.flatten().amin(0, keepdim=True).clamp(max=0)
    high = x.flatten().amax(0, keepdim=True).clamp(min=0)
    scale = ((high - low) / (most - least)).float().clamp(min=eps)
    zero_point = (least - (low / scale).round()).clamp(least, most)
    return scale.double(), zero_point.long()


per_token_qparams = correction("choose_qparams_per_token_asymmetric.default")(
    exir.per_token_qparams
)


def bits(tensor: Tensor) -> int:
    return 8 * tensor.dtype.itemsize


def round_numbers(program: ExportedProgram) -> None:
    """Round a number to the 16 bits of the other operand, as PyTorch does, where that matters."""
    for node in graphs.operators(program.graph_module):
        place = _PLACES.get(graphs.op_name(node))
        if place is not None and isinstance(number := node.args[place], int | float):
            dtype = node.all_input_nodes[0].meta["val"].dtype
            if dtype in (torch.float16, torch.bfloat16):
                node.update_arg(place, torch.tensor(number, dtype=torch.float64).to(dtype).item())


def saturate_quantizes(program: ExportedProgram) -> None:
    """Clamp what the host quantizes. Its kernel overflows, and makes a huge value the least.

    On ExecuTorch's routes a later partitioner, or its `QuantizeInputs`, has yet to find each
    quantize beside its source. So this waits until the program is serialized.
    """
    constants = {n: e.tensor for n, e in programs.stored(program).items() if not e.is_state}
    for node in filter(_may_overflow, graphs.operators(program.graph_module)):
        if known := quantization.read(node, constants.get):
            source = node.all_input_nodes[0]
            bound = float(known.scale.max()) * _BEYOND_ANY_RANGE
            bound = min(bound, torch.finfo(source.meta["val"].dtype).max)
            node.replace_input_with(source, graphs.add_call(node, _CLAMP, source, -bound, bound))


def _may_overflow(node: fx.Node) -> bool:
    if not quantization.is_quantize(node) or not quantization.needs_quantized_kernels(node):
        return False
    return not quantization.is_dequantize(node.all_input_nodes[0])
