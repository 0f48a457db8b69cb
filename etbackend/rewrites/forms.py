"""Rules that give an operator its values in another form: another rank, or another width.

Each wraps the operator in conversions, which `forms.rank` and `forms.width` cancel against
those of its neighbours.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from etbackend._compat import OpOverload, pytree
from etbackend._ir import traits
from etbackend.rewrites.reductions import REDUCTIONS, Reduction
from etbackend.rewrites.rule import ANY, Arguments, general, require
from etbackend.rewrites.tools import around, axis, resized, with_rank

_ALONG_AN_AXIS = ["_softmax.default", "_log_softmax.default", "cumsum.default", "cat.default"]
_ALONG_AN_AXIS += ["slice_copy.Tensor", "index_select.default"]
_RESHAPED = (*_ALONG_AN_AXIS, *REDUCTIONS, "permute_copy.default", "expand_copy.default")
_ACCUMULATING = """native_layer_norm.default native_group_norm.default sum.dim_IntList mean.dim
    _native_batch_norm_legit.no_stats var.correction var.dim _softmax.default _log_softmax.default
    _safe_softmax.default gelu.default erf.default tanh.default div.Tensor"""

Fit = Callable[[Sequence[int]], list[int]]
"""Gives a shape the rank that is wanted, by adding axes of size 1 in front."""


def is_elementwise(op: OpOverload) -> bool:
    return traits.has(op, traits.Trait.POINTWISE) and op.namespace != "quantized_decomposed"


@general(*_RESHAPED, "native_layer_norm.default", dtypes=ANY, adapts=True)
def in_fewest_dimensions(op: OpOverload, args: Arguments) -> Any:
    """The same, with all the axes merged that can be."""
    return _reshaped(op, args, lambda shape: list(shape) or [1])


@general(*_RESHAPED, "native_layer_norm.default", dtypes=ANY, adapts=True)
def in_four_dimensions(op: OpOverload, args: Arguments) -> Any:
    """The same, with axes merged or added until there are four."""
    return _reshaped(op, args, lambda shape: with_rank(shape, 4))


@general(dtypes=ANY, adapts=True)
def broadcast_first(op: OpOverload, args: Arguments) -> Tensor:
    """The same, with every operand expanded to the result's shape."""
    operands = {name: x for name, x in args.items() if isinstance(x, Tensor)}
    require(len({x.dtype for x in operands.values()} - {torch.bool}) == 1)
    shape = torch.broadcast_shapes(*(x.shape for x in operands.values()))
    return op(**args | {name: x.expand(shape) for name, x in operands.items()})


FOR_ELEMENTWISE = (in_fewest_dimensions, in_four_dimensions, broadcast_first)


@general(*_ACCUMULATING.split(), dtypes=(torch.float16, torch.bfloat16))
def in_float32(op: OpOverload, args: Arguments) -> Any:
    """The same in float32, between casts."""
    require(args.get("dtype") is None)
    dtype = next(iter(args.values())).dtype
    results = op(**pytree.tree_map_only(Tensor, Tensor.float, args))
    return pytree.tree_map(lambda result: result.to(dtype), results)


@general("embedding.default", "index_select.default", "index.Tensor", dtypes=ANY, adapts=True)
def with_int32_indices(op: OpOverload, args: Arguments) -> Tensor:
    """The same, with int32 indices."""
    name = "index" if "index" in args else "indices"
    require(max(next(iter(args.values())).shape, default=1) < 2**31)
    return op(**args | {name: pytree.tree_map_only(Tensor, _narrow, args[name])})


@general(dtypes=ANY)
def in_int32(op: OpOverload, args: Arguments) -> Any:
    """The same in int32, if the operands and the result provably fit."""
    wanted = op(**args)
    narrow = pytree.tree_map_only(Tensor, _narrow, args)
    if "dtype" in args and wanted.dtype == torch.int64:
        narrow["dtype"] = torch.int32
    return pytree.tree_map(lambda got, want: _narrow(got).to(want.dtype), op(**narrow), wanted)


def _narrow(x: Tensor) -> Tensor:
    return x.int() if x.dtype == torch.int64 else x


def _reshaped(op: OpOverload, args: Arguments, fit: Fit) -> Any:
    name = str(op).removeprefix("aten.")
    if name in _ALONG_AN_AXIS:
        return _along_an_axis(op, args, fit)
    if name in REDUCTIONS:
        return _reduction(op, args, fit)
    special = {
        "permute_copy.default": _permute,
        "expand_copy.default": _expand,
        "native_layer_norm.default": _layer_norm,
    }
    return special.get(name, _elementwise)(op, args, fit)


def _runs(shape: Sequence[int], label: Callable[[int], Hashable]) -> list[list[int]]:
    """Return the runs of neighbouring axes that have one label, without the axes of size 1."""
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    return [list(run) for _, run in itertools.groupby(dims, label)]


def _sizes(shape: Sequence[int], runs: Sequence[Sequence[int]]) -> list[int]:
    return [math.prod(shape[dim] for dim in run) for run in runs]


def _elementwise(op: OpOverload, args: Arguments, fit: Fit) -> Tensor:
    operands = {name: x for name, x in args.items() if isinstance(x, Tensor)}
    # A tensor with no dimensions counts for less in deciding the type of a computation.
    require(len({x.dtype for x in operands.values()} - {torch.bool}) <= 1)
    shape = torch.broadcast_shapes(*(x.shape for x in operands.values()))
    own = {name: with_rank(x.shape, len(shape)) for name, x in operands.items()}
    runs = _runs(shape, lambda dim: tuple(bool(sizes[dim] == 1) for sizes in own.values()))
    args |= {name: x.reshape(fit(_sizes(own[name], runs))) for name, x in operands.items()}
    args |= {name: None for name in ("dim_order", "memory_format") if name in args}
    require(isinstance(result := op(**args), Tensor))
    return result.reshape(shape)


def _along_an_axis(op: OpOverload, args: Arguments, fit: Fit) -> Tensor:
    name, operands = next(iter(args.items()))
    first = pytree.tree_leaves(operands)[0]
    require(all(x.numel() for x in pytree.tree_leaves(operands)))
    dim = axis(first, args["dim"])
    kept = 2 if around(first, dim)[2] == 1 else 3
    flat = pytree.tree_map(lambda x: x.reshape(fit(around(x, dim)[:kept])), operands)
    place = len(fit([1] * kept)) - kept + 1
    result = op(**args | {name: flat, "dim": place})
    return result.reshape(resized(first.shape, dim, result.shape[place]))


def _reduction(op: OpOverload, args: Arguments, fit: Fit) -> Tensor:
    reduction = Reduction(args)
    runs = _runs(reduction.x.shape, reduction.dims.__contains__)
    x = reduction.x.reshape(fit(_sizes(reduction.x.shape, runs)))
    dims = [n for n, run in enumerate(runs, x.dim() - len(runs)) if run[0] in reduction.dims]
    require(dims)
    return reduction.shaped(op(**args | {"self": x, "dim": dims, "keepdim": True}))


def _permute(op: OpOverload, args: Arguments, fit: Fit) -> Tensor:
    x = args["self"]
    dims = [dim % x.dim() for dim in args["dims"]]
    before = [dim for dim in range(x.dim()) if x.shape[dim] != 1]
    after = [dim for dim in dims if dim in before]
    runs = _runs(x.shape, lambda dim: after.index(dim) - before.index(dim))
    flat = x.reshape(fit(_sizes(x.shape, runs)))
    added = flat.dim() - len(runs)
    order = sorted(range(len(runs)), key=lambda n: after.index(runs[n][0]))
    moved = flat.permute(*range(added), *(added + n for n in order))
    return moved.reshape([x.shape[dim] for dim in dims])


def _expand(op: OpOverload, args: Arguments, fit: Fit) -> Tensor:
    x, shape = args["self"], op(**args).shape
    sizes = with_rank(x.shape, len(shape))
    for dim, count in enumerate(shape):
        if sizes[dim] == 1 and count != 1:
            outer, inner = math.prod(sizes[:dim]), math.prod(sizes[dim + 1 :])
            x = x.reshape(fit([outer, 1, inner])).expand(fit([outer, count, inner]))
            sizes[dim] = count
    return x.reshape(shape)


def _layer_norm(op: OpOverload, args: Arguments, fit: Fit) -> Tensor:
    x, shape, weight, bias, eps = args.values()
    width = math.prod(shape)
    weight, bias = (each if each is None else each.flatten() for each in (weight, bias))
    rows = x.reshape(fit([math.prod(x.shape[: -len(shape)]), width]))
    return op(rows, [width], weight, bias, eps)[0].reshape(x.shape)
