"""What OpInfo's samples lack: numbers as operands, channels-last, special values, long sums."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etbackend._compat import OpOverload
from etbackend.testing.opinfo_calls import Call, family_of, record

_LONG_SHAPE = (1, 2, 512, 1024)
LONG: dict[str, Callable[[Tensor], Any]] = {
    "adaptive_avg_pool2d": lambda x: torch.ops.aten._adaptive_avg_pool2d(x, (1, 2)),
    "adaptive_avg_pool3d": lambda x: torch.ops.aten._adaptive_avg_pool3d(x, (1, 1, 2)),
    "addmm": lambda x: torch.addmm(x[0, :, 0, 0], x.view(2, -1), x.view(-1, 2)),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 512),
    "batch_norm_legit": lambda x: torch.ops.aten._native_batch_norm_legit(
        x, None, None, True, 0.1, 1e-5
    ),
    "bmm": lambda x: torch.bmm(x.view(2, 1, -1), x.view(2, -1, 1)),
    "cumsum": lambda x: x.view(2, -1).cumsum(1),
    "group_norm": lambda x: F.group_norm(x, 2),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[2:]),
    "linear": lambda x: F.linear(x.view(2, -1), x.view(2, -1)),
    "log_softmax": lambda x: x.view(2, -1).log_softmax(1),
    "matmul": lambda x: x.view(2, -1) @ x.view(-1, 2),
    "mean": lambda x: (x.mean(), x.mean((2, 3)), x.view(-1, 2).mean(0)),
    "mm": lambda x: x.view(2, -1).mm(x.view(-1, 2)),
    "softmax": lambda x: x.view(2, -1).softmax(1),
    "sum": lambda x: (x.sum((2, 3)), x.view(-1, 2).sum(0)),
    "var": lambda x: (x.var((2, 3)), torch.ops.aten.var.correction(x, [0, 1, 2, 3])),
}
"""For each family of operators that adds elements up, calls that add half a million."""

# Whether an infinity stays one or becomes NaN here depends on which of its kernels PyTorch picks.
_NO_INFINITIES = {"fft_c2c", "fft_r2c", "gelu", "group_norm", "layer_norm", "var_mean"}
_NO_INFINITIES |= {"scaled_dot_product_attention"}  # On whether a tiny weight becomes zero.
# Where a quotient overflows, PyTorch's vector loop gives NaN and its scalar loop gives a number.
_NO_HUGE_QUOTIENTS = {"fmod", "remainder"}


def is_pointwise(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags or family_of(op) == "floor_divide"


def with_numbers(calls: Sequence[Call]) -> Iterator[Call]:
    """Yield a binary call of each rounding mode, with a Python number as either operand."""
    binary = [c for c in calls if is_pointwise(c.op) and len(c.args) > 1 and c.tensors]
    binary = [c for c in binary if family_of(c.op) != "logit"]  # Its `eps` is no operand.
    by_size = sorted(binary, key=lambda call: call.tensors[0].numel())
    for call in {call.kwargs.get("rounding_mode"): call for call in by_size}.values():
        first, _, *rest = call.args
        tensor = call.tensors[0]
        numbers: list[float] = [3, -2.5]
        if tensor.is_floating_point():
            # One that rounds to an element in 16 bits, and one that 16 bits cannot hold.
            numbers += [float(f"{tensor.flatten()[0]:.4g}"), 1e5]
        for number in numbers:
            yield replace(call, args=(first, number, *rest))
            yield replace(call, args=(number, tensor, *rest))


def channels_last(call: Call) -> Iterator[Call]:
    """Yield the call with all its four-dimensional operands channels-last, and with the first."""
    rank = max((tensor.dim() for tensor in call.tensors), default=0)
    if rank > 4 or not all(tensor.numel() > 1 for tensor in call.tensors if tensor.dim() == rank):
        return
    if 0 < rank < 4:
        call = call.map(lambda x: _with_four_dimensions(x) if x.dim() == rank else x)
    images = [x for x in call.tensors if x.dim() == 4 and not _last(x).is_contiguous()]
    if images:
        yield call.map(lambda x: _last(x) if x.dim() == 4 else x)
    if len(images) > 1:
        yield call.map(lambda x: _last(x) if x is images[0] else x)


def _last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _with_four_dimensions(tensor: Tensor) -> Tensor:
    shape = (*tensor.shape, *(3, 2, 4)[: 4 - tensor.dim()])
    return tensor.flatten()[torch.randint(tensor.numel(), shape)]


def long_reductions(op: OpOverload, dtype: torch.dtype) -> list[Call]:
    """Return calls on values far from zero, where a careless sum drifts."""
    values = torch.rand(_LONG_SHAPE)
    values = values + 100 if dtype.itemsize > 2 else values / 16
    return record(op, LONG[family_of(op)], (values.to(dtype),), {})


def with_special_values(call: Call) -> Call:
    """Return the call with some of its elements replaced by the awkward values of their dtype."""

    def sprinkle(tensor: Tensor) -> Tensor:
        values = _special_values(call.op, tensor.dtype)
        if not values or not _may_be_special(call, tensor):
            return tensor
        chosen = torch.tensor(values, dtype=tensor.dtype)[torch.randint(len(values), tensor.shape)]
        share = 0.6 if is_pointwise(call.op) else min(0.3, 3 / max(tensor.numel(), 1))
        return tensor.clone().copy_(torch.where(torch.rand(tensor.shape) < share, chosen, tensor))

    return call.map(sprinkle)


def _may_be_special(call: Call, tensor: Tensor) -> bool:
    """Whether PyTorch's own kernels agree on what a NaN or an infinity in this operand does."""
    # Only some multiply the padding by the weight. No pixel is at a coordinate that is not finite.
    # Boundaries must stay sorted.
    if family_of(call.op) in ("bucketize", "convolution", "grid_sampler_2d"):
        return tensor is call.tensors[0]
    # A row of scores with a NaN gives zeros in its fused kernel, and NaNs in its plain one.
    if family_of(call.op) == "scaled_dot_product_attention":
        return tensor is call.tensors[2]
    return True


def _special_values(op: OpOverload, dtype: torch.dtype) -> list[float]:
    """Only pointwise operators get extremes: an integer may be an index, and a sum may overflow."""
    extremes = is_pointwise(op)
    if dtype.is_floating_point:
        values = [math.nan, -0.0]
        if family_of(op) not in _NO_INFINITIES:
            values += [math.inf, -math.inf]
        if extremes:
            values += [0.0, 0.5, 1.0, -1.0, -2.5, 100.0, -100.0]
        if extremes and family_of(op) not in _NO_HUGE_QUOTIENTS:
            values += [torch.finfo(dtype).tiny, torch.finfo(dtype).max / 4]
        return values
    if dtype.is_complex or dtype == torch.bool or not extremes:
        return []
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return [1, 2, most, *((-1, least + 1) if least else ())]  # The least over -1 traps the CPU.
