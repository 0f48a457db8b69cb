"""Takes the host's work out of attention, by doing on the mask what `to_edge` does on the scores.

A mask is much smaller than the scores, all layers share it, and the host has it before the first
delegate runs. A product is taken to be finite, so a result differs from PyTorch's only where every
score of a row overflows.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import binding, constants, editing, graphs, meta, prelude, traits
from etbackend._ir.constants import Constant
from etbackend._ir.traits import Trait
from etbackend.legalization import idiom_matching
from etbackend.rewrites import idioms
from etbackend.rewrites.rule import WIDE

_aten = exir.edge_ops.aten
_MULTIPLYING = Trait.PRODUCT | Trait.CONVOLUTION


def use_plain_softmax(program: ExportedProgram, refusals: meta.Refusals) -> list[meta.Rewrite]:
    """Remove the search for wholly masked rows from each `_safe_softmax` with a refused part."""
    known, early, records = constants.stored_in(program), prelude.before_products(program), []
    for node in graphs.host_nodes(program.graph_module):
        if found := constants.of_node(node, known):
            known[node] = found
    bound, values = _bounds(known), dict[str, Any]()
    for node in graphs.operators(program.graph_module):
        match = next(idiom_matching.matches(node, [idioms.safe_softmax]), None)
        if not match or not any(meta.is_rewritable(refusals.get(each)) for each in match.nodes):
            continue
        scores, softmax = match.arguments["x"], node.all_input_nodes[-1]
        val = scores.meta["val"]
        is_last = match.arguments["dim"] in (-1, val.dim() - 1)
        if not is_last or val.dtype not in WIDE or bound(match.arguments.get("zeros", 0)):
            continue
        largest = torch.finfo(val.dtype).max
        mask = _mask_of(scores)
        if mask and not bound(scores.args[0]) < largest / 2:
            mask = None
        constant = known[mask].evaluate(values) if mask in known else None
        if constant is not None and not constant.any():
            scores.replace_all_uses_with(scores.all_input_nodes[0])
        elif _may_have_a_dead_row(constant) and not bound(scores) <= largest:
            has_other_readers = not set(match.nodes).issuperset({*scores.users, *softmax.users})
            if mask not in early or has_other_readers:
                continue
            _zero_dead_rows(node, scores, mask)
        node.replace_all_uses_with(softmax)
        records.append(graphs.rewrite_of(node, "")._replace(into=(graphs.op_name(softmax),)))
    editing.sweep(program.graph_module)
    return records


def _bounds(known: Mapping[fx.Node, Constant]) -> Callable[[Any], float]:
    """Return what gives the largest size of an argument's elements, where a product's is 1."""

    @functools.cache
    def bound(arg: Any) -> float:
        if not isinstance(arg, fx.Node):
            return abs(arg) if isinstance(arg, int | float) else math.inf
        if not isinstance(val := arg.meta.get("val"), Tensor):
            return math.inf
        if arg in known and known[arg].node:
            tensor = known[arg].evaluate({}).double()
            return float(tensor.abs().nan_to_num(math.inf, math.inf).max()) if val.numel() else 0
        if val.dtype == torch.bool or traits.has(arg, _MULTIPLYING):
            return 1
        family, args = graphs.family(arg), list[Any](arg.args)
        if traits.has(arg, Trait.MOVEMENT | Trait.COPY | Trait.LOOKUP) or family == "scalar_tensor":
            return bound(args[0])
        if family in ("where", "full", "full_like"):
            return max(map(bound, args[1:]))
        if family in ("add", "sub"):
            return bound(args[0]) + bound(args[1]) * bound(binding.arguments(arg)["alpha"])
        return bound(args[0]) * bound(args[1]) if family == "mul" else math.inf

    return bound


def _mask_of(scores: fx.Node) -> fx.Node | None:
    """Return what was added to a tensor of their own shape to make the scores."""
    if scores.target is not _aten.add.Tensor or scores.kwargs or len(scores.all_input_nodes) != 2:
        return None
    first, mask, result = map(graphs.val, (*scores.all_input_nodes, scores))
    fits = mask.dtype == result.dtype and mask.dim() and str(first.shape) == str(result.shape)
    return scores.all_input_nodes[1] if fits else None


def _may_have_a_dead_row(mask: Tensor | None) -> bool:
    return mask is None or bool(mask.isneginf().all(-1).any())


def _zero_dead_rows(weights: fx.Node, scores: fx.Node, mask: fx.Node) -> None:
    """Unmask each wholly masked row, and multiply what comes of it by zero."""

    def add(before: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        graphs.inherit_place(node := graphs.add_call(before, op, *args, **kwargs), weights)
        return node

    dtype = mask.meta["val"].dtype
    zero, one = (add(scores, torch.ops.aten.scalar_tensor.default, x, dtype=dtype) for x in (0, 1))
    top = add(scores, _aten.amax.default, mask, [-1], True)
    is_dead = add(scores, _aten.eq.Scalar, top, -math.inf)
    scores.replace_input_with(mask, add(scores, _aten.where.self, is_dead, zero, mask))
    kept = add(scores, _aten.where.self, is_dead, zero, one)
    result = _weighted_values(weights) or weights
    graphs.inherit_place(graphs.pass_through(result, _aten.mul.Tensor, kept), weights)


def _weighted_values(weights: fx.Node) -> fx.Node | None:
    """Return the product of the weights and the values, if it has the rows of the weights."""
    rows, node = weights.meta["val"].shape[:-1], weights
    for op in (graphs.VIEW, _aten.bmm.default, graphs.VIEW):
        reader = graphs.only_reader(node)
        while reader and reader.target is not op and traits.is_idle(reader):
            node, reader = reader, graphs.only_reader(reader)
        if not reader or reader.target is not op or node in reader.args[1:]:
            return None
        node = reader
        if str(node.meta["val"].shape[-2:-1]) != str(rows[-1:]):
            return None
    return node if str(node.meta["val"].shape[:-1]) == str(rows) else None
