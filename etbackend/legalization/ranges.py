"""Proves that int64 values fit in int32, by following the range of each through the graph."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import OpOverload, exir, fakes, pytree
from etbackend._ir import binding, graphs, meta, programs, traits
from etbackend._ir.traits import Trait
from etbackend.forms.width import changes_width

Range = tuple[float, float]
_CLAMP = exir.edge_ops.aten.clamp.default
_ANY: Range = (-math.inf, math.inf)
_MOST = 2**30  # With room for a rule to negate a value.
_KEEPING_ALL = (Trait.MOVEMENT & ~Trait.SLICE) | Trait.JOIN | Trait.COPY
_PICKING = Trait.SLICE | Trait.LOOKUP | Trait.PAD | Trait.CAST
_CHOOSING = ("where", "maximum", "minimum", "amax", "amin", "relu")
_FILLING = ("full", "scalar_tensor", "arange")
_NOT_VALUES = {"index", "indices", "condition", "size", "dim", "dims", "pad", "repeats", "step"}
_PLACES = {"argmax": 0, "argmin": 0, "max": 1, "min": 1, "topk": 1, "sort": 1, "nonzero": 0}
_LOOKUPS = {"embedding": "indices", "index_select": "index", "gather": "index"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "neg", "abs", "clamp", "remainder", "fmod", "sum", "cumsum")


def fitting_int32(program: ExportedProgram) -> set[fx.Node]:
    """Return the operators on int64 that would give the same results in int32."""
    nodes = list(graphs.host_nodes(program.graph_module))
    ranges, found = _ranges(program, _as_indices(nodes)), set()
    for node in nodes:
        family = graphs.family(node)
        computes = family in _COMPARISONS + _ARITHMETIC
        if computes or _gives_its_arguments(node) or family in ("argmax", "argmin"):
            wide = [ranges[each] for each in (node, *node.all_input_nodes) if each in ranges]
            operands = node.args[1:] if computes else ()
            numbers = [(n, n) for n in operands if isinstance(n, int)]
            if wide and all(map(_fits, wide + numbers)):
                found.add(node)
    return found


def saturate_narrowings(program: ExportedProgram) -> None:
    """Clamp what a rewrite casts to int32 only because it is an index.

    One that is out of range then stays so, as an error for the lookup, and does not wrap round.
    """
    casts = filter(changes_width, graphs.operators(program.graph_module))
    narrowing = [n for n in casts if meta.REWRITTEN.is_on(n) and n.meta["val"].dtype == torch.int32]
    ranges = _ranges(program, {}) if narrowing else {}
    for cast in narrowing:
        if not _fits(ranges[source := cast.all_input_nodes[0]]):
            clamp = graphs.add_call(cast, _CLAMP, source, -_MOST, _MOST)
            clamp.meta = cast.meta | {"val": clamp.meta["val"]}
            cast.replace_input_with(source, clamp)
    if narrowing:
        programs.restore_invariants(program)


def _ranges(program: ExportedProgram, as_indices: Mapping[fx.Node, int]) -> dict[fx.Node, Range]:
    stored, ranges = programs.stored(program), dict[fx.Node, Range]()
    for node in filter(_is_long, graphs.host_nodes(program.graph_module)):
        if (entry := stored.get(node)) and not entry.is_state:
            ends = entry.tensor.aminmax() if entry.tensor.numel() else (0, 0)
            ranges[node] = int(ends[0]), int(ends[1])
        else:
            ranges[node] = _range(node, ranges)
        if node in as_indices and not _fits(ranges[node]):
            ranges[node] = 0, as_indices[node]
    return ranges


def _as_indices(nodes: list[fx.Node]) -> dict[fx.Node, int]:
    """Return a bound for each tensor that is wholly used as an index. PyTorch takes no other."""
    bounds: dict[fx.Node, int] = {}
    for node in reversed(nodes):
        family = graphs.family(node)
        if family in _LOOKUPS:
            table, index = node.args[0], binding.arguments(node)[_LOOKUPS[family]]
            bounds[index] = max(fakes.largest_shape(table.meta["val"]), default=1)  # type: ignore[union-attr]
        elif node in bounds and traits.has(node, _KEEPING_ALL):
            bounds |= dict.fromkeys(node.all_input_nodes, bounds[node])
    return {node: bound for node, bound in bounds.items() if _is_long(node)}


def _range(node: fx.Node, ranges: Mapping[fx.Node, Range]) -> Range:
    def of(value: Any) -> Range:
        if not isinstance(value, fx.Node):
            return value, value
        return ranges.get(value) or _by_type(value.meta["val"])

    producer = graphs.producer(node)
    if not isinstance(exir.unwrap(producer.target), OpOverload):
        return _ANY
    family, args = graphs.family(producer), binding.arguments(producer)
    if _PLACES.get(family) == (node.args[1] if graphs.is_getitem(node) else 0):
        return 0, _count(args["self"])
    if graphs.is_getitem(node):
        return ranges.get(producer, _ANY)
    if _gives_its_arguments(producer):
        given = [value for name, value in args.items() if name not in _NOT_VALUES]
        values = [x for x in pytree.tree_leaves(given) if isinstance(x, fx.Node | int | float)]
        # A slice's ends are no values, but a range's are.
        values = values[:1] if family in ("slice_copy", "embedding") else values
        return _hull([0, *(end for value in values for end in of(value))])
    return _of_arithmetic(family, args, of) if family in _ARITHMETIC else _ANY


def _gives_its_arguments(node: fx.Node) -> bool:
    """Whether each element of its result is 0, or lies among the values that it was given."""
    return traits.has(node, _KEEPING_ALL | _PICKING) or graphs.family(node) in _CHOOSING + _FILLING


def _of_arithmetic(family: str, args: Mapping[str, Any], of: Any) -> Range:
    low, high = of(args["self"])
    if family == "clamp":
        least = (-math.inf,) * 2 if args["min"] is None else of(args["min"])
        most = (math.inf,) * 2 if args["max"] is None else of(args["max"])
        return min(max(low, least[0]), most[0]), min(max(high, least[1]), most[1])
    if family in ("remainder", "fmod"):
        return _hull(sign * end for sign in (1, -1) for end in of(args["other"]))
    if family in ("neg", "abs"):
        return _hull((low, high, -low, -high))
    if family in ("sum", "cumsum"):
        return _hull((0, low * _count(args["self"]), high * _count(args["self"])))
    others = of(args["other"])
    if not _fits((low, high)) or not _fits(others) or args.get("alpha", 1) != 1:
        return _ANY
    results = {"add": lambda a, b: a + b, "sub": lambda a, b: a - b, "mul": lambda a, b: a * b}
    return _hull(results[family](a, b) for a in (low, high) for b in others)


def _by_type(val: Any) -> Range:
    if isinstance(val, torch.SymInt):
        return fakes.bounds(val)
    if not isinstance(val, Tensor) or val.is_floating_point() or val.is_complex():
        return _ANY
    if val.dtype == torch.bool:
        return 0, 1
    return torch.iinfo(val.dtype).min, torch.iinfo(val.dtype).max


def _hull(ends: Iterable[float]) -> Range:
    ends = list(ends)
    return min(ends), max(ends)


def _fits(ends: Range) -> bool:
    return ends[0] >= -_MOST and ends[1] <= _MOST


def _count(node: fx.Node) -> int:
    return max(1, math.prod(fakes.largest_shape(node.meta["val"])))


def _is_long(node: fx.Node) -> bool:
    vals = pytree.tree_leaves(node.meta.get("val"))
    return bool(vals) and all(getattr(val, "dtype", None) == torch.int64 for val in vals)
