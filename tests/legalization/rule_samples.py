"""Calls on which to prove the rules: OpInfo's, more where it has too few, and awkward values."""

import functools
import math
import random
import re
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from etbackend.testing import opinfo_calls, opinfo_variants
from etbackend.testing.case import seeded
from etbackend.testing.opinfo_calls import family_of

aten = torch.ops.aten
INF = math.inf


def _convolutions(new):
    x, depthwise = new(2, 4, 6, 7), new(4, 1, 3, 2)
    yield F.conv2d, x, new(3, 4, 2, 3), new(3), (2, 3), (1, 0)
    yield F.conv2d, x, depthwise, new(4), 2, 1, 1, 4
    yield F.conv2d, x, depthwise, None, 1, 0, 2, 4
    yield F.conv_transpose2d, x, new(4, 3, 2, 3), new(3), (2, 3)
    yield F.conv3d, new(2, 4, 5, 4, 3), new(6, 2, 2, 3, 2), new(6), (2, 1, 1), 1, (2, 1, 1), 2


def _pools(new, pool):
    x = new(2, 3, 6, 8)
    yield from ((pool, x, *rest) for rest in [(2,), ((3, 4),), (3, 2, 1), (4,), (3, 1)])


def _five_dimensions(new, function, *arguments):
    return [(function, new(2, 3, 1, 4, 2, 3), *rest) for rest in arguments]


def _norm(new):
    x = new(2, 3, 4, 5)
    for weight, bias in ((new(3), new(3)), (None, None)):
        yield aten._native_batch_norm_legit.no_stats, x, weight, bias, True, 0.1, 1e-5


MORE = {
    "add": lambda new: [(aten.add.Tensor, new(2, 1, 3, 4, 2), new(3, 1, 4, 2)[..., :1])],
    "as_strided": lambda new: [
        (torch.as_strided_copy, new(2, 1, 1, 3), (2, 3, 1, 1), (3, 1, 3, 3))
    ],
    "batch_norm_legit": _norm,
    "avg_pool2d": lambda new: _pools(new, F.avg_pool2d),
    "max_pool2d": lambda new: _pools(new, F.max_pool2d),
    "adaptive_avg_pool2d": lambda new: [(aten._adaptive_avg_pool2d, new(2, 3, 6, 8), (3, 2))],
    "adaptive_max_pool2d": lambda new: [(aten.adaptive_max_pool2d, new(2, 3, 6, 8), (3, 2))],
    "addmm": lambda new: [(torch.addmm, new(5), new(3, 4), new(4, 5))],
    "clamp": lambda new: (
        [
            (aten.clamp.default, new(9), *ends)
            for ends in [(0,), (None, 0), (-1, 2), (3, 1), (None, 6), (-INF, INF)]
        ]
        + [
            (aten.clamp.default, new(9), *ends)
            for ends in [(1e-3,), (None, -2), (1, 3), (-8, -0.5)]
        ]
    ),
    "convolution": _convolutions,
    "copy": lambda new: [(aten.copy, new(2, 3), new(3))],
    "expand": lambda new: _five_dimensions(new, Tensor.expand, ((2, -1, -1, 5, -1, -1, -1),)),
    "hardtanh": lambda new: [(F.hardtanh, new(9), 0, 6)],
    "index": lambda new: [
        (aten.index.Tensor, new(4, 3, 5), indices)
        for first, second in [(torch.tensor([[1], [-1]]), torch.tensor([2, 0, 2]))]
        for indices in ([first, second], [first, None, second], [None, second, second], [second])
    ],
    "index_put": lambda new: [
        (aten.index_put, new(2, 5, 3), [None, torch.tensor([3, -1])], values)
        for values in (new(2, 2, 3), new(3), new(()))
    ],
    "index_select": lambda new: [
        (torch.index_select, new(3, 7, 2), 1, torch.tensor(picks))
        for picks in ([5, 6, 0, 1, 2], [1, 3, 5], [2, 2, 2], [4])
    ],
    "leaky_relu": lambda new: [(F.leaky_relu, new(9), slope) for slope in (0.0, 0.2, 1.5, -1.0)],
    "mean": lambda new: [
        (torch.mean, new(2, 3, 1400), (1, 2)),
        *_five_dimensions(new, torch.mean, (2,), ((0, 3, 5),), ((4, 5), True)),
    ],
    "sum": lambda new: [(torch.sum, new(4200, 2), 0)],
    "permute": lambda new: _five_dimensions(
        new, torch.permute, ((5, 3, 1, 4, 0, 2),), ((0, 2, 1, 3, 4, 5),), ((3, 4, 2, 0, 1, 5),)
    ),
    "pow": lambda new: [
        *(
            (aten.pow.Tensor_Scalar, new(9), n)
            for n in (2, 3, -2, 7, 1, 0.5, -0.5, 2.5, -0.75, 1 / 3)
        ),
        *((aten.pow.Scalar, base, new(9)) for base in (2, 0.3, 10000.0)),
    ],
    "prelu_kernel": lambda new: [(aten._prelu_kernel, new(4, 3), new(3))],
    "repeat": lambda new: [(aten.repeat, new(2, 3), counts) for counts in ([11, 70], [2, 1, 64])],
    "safe_softmax": lambda new: [(aten._safe_softmax, new(3, 4, 5), dim) for dim in (-1, 0, 1)],
    "slice": lambda new: [
        (aten.slice.Tensor, new(3, 7, 2), 1, *ends)
        for ends in [(0, None, 2), (1, None, 3), (2, -1, 2), (6, 9, 4), (2, 5), (None, -2), (-3,)]
    ],
    "softplus": lambda new: [(F.softplus, new(9), *rest) for rest in [(), (3.0, 40.0)]],
    "softshrink": lambda new: [(F.softshrink, new(9))],
    "upsample_nearest2d": lambda new: [
        (aten.upsample_nearest2d.vec, new(2, 3, 4, 5), *rest)
        for rest in [(None, [2.0, 3.0]), ([8, 5], None), (None, [1.1, 1.7])]
    ],
    "upsample_bilinear2d": lambda new: [
        (aten.upsample_bilinear2d.vec, new(2, 3, 4, 5), size, corners, scales)
        for size, scales in [(None, [2.0, 3.0]), ([4, 9], None), (None, [1.1, 0.7]), ([1, 5], None)]
        for corners in (False, True)
    ],
    "where": lambda new: [
        (torch.where, mask, new(2, 3, 4), other)
        for mask in (torch.ones(3, 4).tril().bool(), torch.ones(4).bool(), torch.zeros(()).bool())
        for other in (new(()), new(3, 1))
    ],
}


@functools.cache
def for_the_host():
    """Return calls that go wrong on the host, of kinds that OpInfo has none of in float32."""
    new, counts = torch.randn, torch.tensor([-1, 0, 3, 63, 64, 200])
    ops, int8 = torch.ops.quantized_decomposed, torch.int8
    found = [
        (aten._adaptive_avg_pool2d.default, new(1, 2, 150, 131), [2, 1]),
        (aten.addmm.default, new(3), new(2, 5000), new(5000, 3)),
        (aten._cdist_forward.default, new(3, 4).log(), new(2, 4), 0, None),
        (aten.mm.default, new(2, 0), new(0, 3)),
        (aten.bitwise_left_shift.Tensor, counts - 4, counts),
        (aten.bitwise_right_shift.Tensor, counts - 4, counts),
        (ops.choose_qparams.tensor, new(4, 5), -128, 127, 1e-3, int8),
        (ops.choose_qparams_per_token_asymmetric.default, new(4, 5), int8),
    ]
    counting = opinfo_calls.Call(aten.arange.start_step, (0.5, 9.2, 2.5), {"dtype": torch.int64})
    return [counting, *(opinfo_calls.Call(op, tuple(args), {}) for op, *args in found)]


def calls(op, dtype):
    """Yield calls that PyTorch answers and that have no empty operand, ours first."""
    for call in _in_float32(op):
        call = call.map(lambda x: x.to(dtype) if x.dtype == torch.float32 else x)
        if _is_answered(call):
            yield call


@functools.cache
def _in_float32(op):
    def new(*shape):
        return 3 * torch.randn(*shape)

    with seeded():
        found = list(opinfo_calls.from_samples(op, torch.float32))
        random.Random(0).shuffle(found)
        more = MORE.get(family_of(op), lambda new: ())(new)
        found[:0] = [c for f, *args in more for c in opinfo_calls.record(op, f, args, {})]
        found += opinfo_variants.with_numbers(found)
    distinct = {str(c): c for c in (_with_tensors(replace(call, op=op)) for call in found)}
    return list(distinct.values())


def _with_tensors(call):
    """An edge graph has a tensor for each parameter that takes one, and a number for the others."""
    dtype = call.tensors[0].dtype if call.tensors else None
    kinds = [str(parameter.type) for parameter in call.op._schema.arguments]
    args = list(call.args)
    for n, (arg, kind) in enumerate(zip(call.args, kinds, strict=False)):
        if isinstance(arg, int | float) and kind == "Tensor":
            args[n] = torch.tensor(arg, dtype=torch.float64).to(dtype)
        elif isinstance(arg, Tensor) and "Tensor" not in kind:
            args[n] = "not a number"
    return replace(call, args=tuple(args))


def _is_answered(call):
    try:
        return call.run()[0].numel() and all(x.numel() for x in call.tensors)
    except Exception:
        return False


def awkward(call):
    """Yield the call with infinities and NaN, with large values, and with wholly masked rows."""
    first = call.tensors[0] if call.tensors else torch.tensor(0)
    special = opinfo_variants.with_special_values(call)
    if "batch_norm" in str(call.op):  # With infinite weights, PyTorch's own kernels disagree.
        special = replace(call, args=(special.args[0], *call.args[1:]))
    yield "special values", special
    if not first.is_floating_point():
        return
    limits = torch.finfo(first.dtype)
    if opinfo_variants.is_pointwise(call.op):
        yield "every magnitude", call.map(_every_magnitude)
        return

    def changed(values):
        return call.map(lambda x: values.to(x.dtype) if x is first else x)

    yield "large values", changed(first.double() * 100)
    yield "far from zero", changed(first.double() + 0.2 / limits.eps**0.5)
    # PyTorch adds float16 in float32. In the others, whether a partial sum overflows depends on
    # the order of the terms, so these stay just small enough for any order.
    most = limits.max * (0.9 if first.dtype == torch.float16 else 0.01 / first.numel())
    if first.dtype != torch.float16 and re.search("norm|var", str(call.op)):
        most **= 0.5
    yield "huge values", changed(first.double() / (first.abs().max() + 1) * most)
    if "softmax" in str(call.op) or "logsumexp" in str(call.op):
        yield "all masked", changed(torch.full_like(first, -INF))
        keep = torch.rand(first.shape) < 0.4
        yield "masked", changed(torch.where(keep, first, -INF))
        yield "masked twice", changed(torch.full_like(first, limits.min).where(keep, -INF))


def _every_magnitude(x):
    """Return a batch of the tensor's shape, with values from the least subnormal up."""
    if not x.is_floating_point() or not x.dim():
        return x
    limits, shape = torch.finfo(x.dtype), (16, *[1] * (6 - x.dim()), *x.shape)
    ends = math.log2(limits.tiny) + math.log2(limits.eps), math.log2(limits.max) - 0.01
    wide, usual = (torch.empty(shape, dtype=torch.float64).uniform_(*e) for e in (ends, (-12, 7)))
    sizes = torch.where(torch.rand(shape) < 0.5, wide, usual).exp2()
    return (sizes * torch.randn(shape).sign()).to(x.dtype)
