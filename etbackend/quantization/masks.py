"""Applies a softmax's mask in integers.

The host makes three tensors of the mask, and the chip computes

    softmax(scores * counts + offset) * weighs

`counts` and `weighs` are 0 or 1. `offset` is minus infinity for a masked score, and so is the
least integer. All this has the scale of the scores, so that nothing is rounded, and that range
reaches just so far below them that a masked score takes no weight from the others.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import fakes
from etbackend._ir import binding, decomposition, editing, graphs, meta
from etbackend._ir.spans import NO_WEIGHT, Span
from etbackend.backend.operators import resolve
from etbackend.backend.schemes import TABLE
from etbackend.legalization import idiom_matching
from etbackend.legalization.driver import within_reach
from etbackend.quantization.mask_finding import ABSORBING, Builder, Finder, Terms, aten
from etbackend.quantization.mask_sources import Source, Sources
from etbackend.quantization.unfit import SOFTMAXES
from etbackend.rewrites import idioms
from etbackend.target import Target, integer_rules

_REASON = "it prepares a mask, which the host does in float"
_WITHOUT_DATA = 48.0  # The depth that scores are taken to make up, where there is no calibration.


@dataclass
class _Mask:
    """What calibration has shown of one offset, in all the layers that have it."""

    depth: float = 0.0
    """The most by which it lowered a score that still had weight. That is a bias, and no mask."""
    has_kept_only_one: bool = False
    last: Tensor | None = None


class Masks:
    """The masks of one program. Call `find_masks`, `observe` any data, and then `apply_masks`."""

    _sources: Sources

    def __init__(self, target: Target) -> None:
        declared = integer_rules(target)
        assert declared is not None
        self._target, self._declared, self._build = target, declared, Builder()
        self._found: dict[fx.Node, Terms] = {}
        self._masks: dict[fx.Node | None, _Mask] = {}
        self._lowest: dict[fx.Node | None, float] = {}  # Of each softmax's scores.
        self._has_data = False
        self.unsafe: set[fx.Node] = set()
        """What the softmaxes read that have a mask, and that the chip cannot have."""
        self.suspects: set[fx.Node] = set()
        """What a layer's result meets on its way, that depends on the call and on no layer."""

    def open_attention(self, program: ExportedProgram) -> None:
        """Decompose each whole attention that the chip refuses, or would get a float mask in."""
        wanted = filter(meta.TO_QUANTIZE.is_on, program.graph.nodes)
        nodes = [node for node in wanted if graphs.family(node) == "scaled_dot_product_attention"]
        refusals = self._target.refusals(program) if nodes else {}

        def has_float_mask(node: fx.Node) -> bool:
            is_integer = self._declared.takes_integers(graphs.op_name(node))
            return is_integer and graphs.is_float(binding.arguments(node)["attn_mask"])

        decomposition.decompose(n for n in nodes if n in refusals or has_float_mask(n))

    def find_masks(self, program: ExportedProgram) -> None:
        self._sources = sources = Sources(program)
        late = (node for node, source in sources.items() if source is Source.LAYER)
        met = {arg for node in late for arg in node.all_input_nodes if sources.varies(arg)}
        self.suspects = set(filter(sources.varies, sources.since_the_last_layer(met)))
        finder = Finder(sources, self._build)
        softmaxes = [node for node in program.graph.nodes if "softmax" in graphs.family(node)]
        found = {node: finder.terms(node.all_input_nodes[0]) for node in softmaxes}
        if not (found := {node: terms for node, terms in found.items() if terms.has_mask}):
            return
        is_taken = within_reach(program, self._target)
        for node, terms in found.items():
            if self._may_be_in_integers(node) and is_taken(node):
                self._found[node] = terms
                self._masks[terms.offset], self._lowest[terms.scores] = _Mask(), 0.0
            else:
                self.unsafe |= {node.all_input_nodes[0], *filter(None, terms[1:])}

    def observe(self, node: fx.Node, value: Any) -> Any:
        """Return the value as it will be: a row that is wholly masked has zeros, and not NaN."""
        self._has_data = True
        if node in self._lowest and value.numel():
            self._lowest[node] = min(self._lowest[node], float(value.min()))
        if node in self._masks:
            self._masks[node].last = value
        if node in self._found and value.numel():
            mask, dim = self._masks[self._found[node].offset], binding.arguments(node)["dim"]
            assert mask.last is not None
            offset = mask.last.expand(value.shape)
            top = offset.amax(dim, keepdim=True)
            lowered = (top - offset).nan_to_num(math.inf, math.inf)
            has_weight = value > 2**-17
            mask.depth = max(mask.depth, float(lowered.where(has_weight, 0).max()))
            kept = (lowered < mask.depth + NO_WEIGHT).sum(dim)
            mask.has_kept_only_one |= bool(kept.eq(1).any())
            return value.where(top > -math.inf, 0)
        return value

    def apply_masks(self, program: ExportedProgram) -> None:
        for softmax, terms in self._found.items():
            self._apply(softmax, terms)
        editing.sweep(program.graph_module)
        made = self._build.on_host.intersection(program.graph.nodes)
        for node in filter(graphs.is_operator, self._sources.since_the_last_layer(made)):
            if node in made or any(map(graphs.is_float, (node, *node.all_input_nodes))):
                meta.leave_in_float(node, _REASON)
                node.meta[meta.MASK] = True

    def _may_be_in_integers(self, softmax: fx.Node) -> bool:
        """On a chip with no such operator in integers, it is in float, and so may its mask be."""
        powers = resolve((*SOFTMAXES, "exp", "sigmoid", TABLE))
        is_wanted = graphs.family(softmax) in SOFTMAXES and meta.TO_QUANTIZE.is_on(softmax)
        is_float32 = softmax.all_input_nodes[0].meta["val"].dtype == torch.float32
        return is_wanted and is_float32 and any(map(self._declared.takes_integers, powers))

    def _apply(self, softmax: fx.Node, terms: Terms) -> None:
        build, shape = self._build, fakes.largest_shape(softmax.meta["val"])
        dim = binding.arguments(softmax)["dim"] % max(len(shape), 1)
        counts, masked, weighs = self._prepare(softmax, terms, dim)
        span = Span(masked_terms=math.prod(shape[dim : dim + 1]))
        if terms.scores:
            counted = build.chip(softmax, aten.mul.Tensor, terms.scores, counts)
            masked = build.chip(softmax, aten.add.Tensor, counted, masked)
            counted.meta |= {meta.MASKING: True, meta.SPAN: span}
            masked.meta[meta.MASKING] = True
        masked.meta[meta.SPAN] = span
        guards = (idiom_matching.matches(user, [idioms.safe_softmax]) for user in softmax.users)
        guarded = [match.nodes[0] for each in guards for match in each]
        readers = list(softmax.users)
        softmax.update_arg(0, masked)
        weights = build.chip(softmax, aten.mul.Tensor, softmax, weighs)
        softmax.append(weights)
        weights.meta[meta.MASKING] = True
        if self._varies(terms):  # It may come to keep only one score.
            softmax.meta |= {meta.SPAN: Span(high=1), meta.MASK_VARIES: True}
        for reader in readers:
            reader.replace_input_with(softmax, weights)
        for guard in guarded:  # It gave a wholly masked row its zeros, as `weighs` now does.
            guard.replace_all_uses_with(weights)

    def _prepare(self, softmax: fx.Node, terms: Terms, dim: int) -> tuple[fx.Node, ...]:
        """Return `counts`, `offset` and `weighs`."""
        build, mask, offset = self._build, self._masks[terms.offset], terms.offset
        assert offset is not None

        def host(op: Any, *args: Any) -> fx.Node:
            return build.host(softmax, op, *args)

        while offset.meta["val"].dim() < softmax.meta["val"].dim():
            offset = host(aten.unsqueeze_copy.default, offset, 0)
        top = host(aten.amax.default, offset, [dim], True)
        lowered = host(aten.sub.Tensor, offset, top)  # NaN in a row that is all minus infinity.
        kept = host(aten.gt.Scalar, lowered, -self._depth(terms.offset) - NO_WEIGHT)
        if self._has_data and self._varies(terms) and not mask.has_kept_only_one:
            kept.meta[meta.KEPT] = dim
        is_alive = host(aten.gt.Scalar, top, -math.inf)
        ends = build.number(softmax, -math.inf), build.number(softmax, 0.0)
        floor = host(aten.where.self, is_alive, *ends)
        counts = build.both(softmax, kept, host(aten.gt.Scalar, offset, ABSORBING))
        return (
            build.as_floats(softmax, build.both(softmax, terms.gate, counts)),
            host(aten.where.self, kept, lowered, floor),
            build.as_floats(softmax, kept),
        )

    def _depth(self, offset: fx.Node | None) -> float:
        """Return how far down an offset is still added: as far as the scores' range can hold it."""
        if not self._has_data:
            return _WITHOUT_DATA
        lowest = (
            self._lowest[each.scores] for each in self._found.values() if each.offset is offset
        )
        return max(self._masks[offset].depth, -max(lowest))

    def _varies(self, terms: Terms) -> bool:
        """Whether a mask depends on the call."""
        earlier = self._sources.since_the_last_layer({each for each in terms[1:] if each})
        return any(map(self._sources.varies, earlier))


def hiding(kept: Tensor, dim: int, count: int) -> Tensor:
    """Return a mask, or a softmax's result, as if only `count` scores of each row were kept.

    Attention then averages less, and so has larger results. Calibration must see those, even if
    none of its samples is padded.
    """
    few = kept * ((kept > 0).cumsum(dim) <= count)
    return few if few.dtype == torch.bool else torch.nn.functional.normalize(few, 1, dim, eps=1e-38)
