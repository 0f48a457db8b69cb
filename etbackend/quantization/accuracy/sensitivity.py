"""How much of each tensor's rounding error reaches the model's answers.

A small error e of a tensor changes the answers by J e. The gradient g of their product with random
signs has E[g²] = the squares of J's columns, so one backward pass weighs every element of every
tensor at once, and an error that is random too costs sum(g² e²). That only ranks what to try. The
judge decides.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from etbackend import _progress
from etbackend._compat import pytree
from etbackend._ir import graphs, meta
from etbackend.quantization import twins, weight_scales
from etbackend.quantization.accuracy import tokens
from etbackend.quantization.accuracy.judge import Judge
from etbackend.quantization.accuracy.running import Run, Sample
from etbackend.quantization.groups import Operand
from etbackend.quantization.places import Places
from etbackend.quantization.scales import Scales, Tensors

_SHIFT, _BINS = 20, 4096  # A bin is a float's sign, its exponent and three more of its bits.
MIDDLES = (torch.arange(_BINS) << _SHIFT | 1 << _SHIFT - 1).int().view(torch.float32).double()
"""Of the bins. That of the zeros counts as 0, and so do the infinities."""
MIDDLES = MIDDLES.where(MIDDLES.isfinite() & (MIDDLES.abs() > 1e-37), 0)
_EVERYWHERE = 0.1  # Of the mean weight, which every element has besides its own.


@dataclass
class Channels:
    low: Tensor
    high: Tensor
    weight: Tensor


class ElementWeights(Mapping[fx.Node, Tensor]):
    """The weight of each element of the constants.

    Args:
        is_factored: Whether to keep only a matrix's sums by row and by column, whose product it
            is if the layer's inputs and its gradients are independent.
    """

    def __init__(self, is_factored: bool) -> None:
        self._is_factored, self._sums = is_factored, dict[fx.Node, list[Tensor]]()

    def add(self, node: fx.Node, gradient: Tensor) -> None:
        roots = [gradient]
        if self._is_factored and gradient.dim() == 2:
            roots = [torch.linalg.vector_norm(gradient, dim=dim) for dim in (1, 0)]
        parts = [each.square().nan_to_num_(0, 0) for each in roots]
        for part, earlier in zip(parts, self._sums.get(node, ()), strict=False):
            part += earlier
        self._sums[node] = parts

    def __getitem__(self, node: fx.Node) -> Tensor:
        first, *columns = self._sums[node]
        return first.outer((columns[0] / first.sum()).nan_to_num(0)) if columns else first

    def __contains__(self, node: object) -> bool:
        return node in self._sums

    def __iter__(self) -> Iterator[fx.Node]:
        return iter(self._sums)

    def __len__(self) -> int:
        return len(self._sums)


class Sensitivity:
    """Those weights, summed over some samples.

    Args:
        samples: Each with the energies that its noise is measured against.
        odd: More of them, which say nothing of the channels' usual sizes.
        axes: The tensors to know channel by channel.
    """

    def __init__(
        self,
        judge: Judge,
        places: Places,
        stored: Tensors,
        samples: Sequence[tuple[Sample, Tensor]],
        odd: Sequence[tuple[Sample, Tensor]],
        axes: Mapping[fx.Node, int],
    ) -> None:
        self.histograms: dict[Operand, Tensor] = {}
        """For each reading of an activation, its elements' weights by their value, sparsely."""
        self.constants = ElementWeights(judge.net.is_large)
        self.channels: dict[fx.Node, Channels] = {}
        self._judge, self._axes, self._stored = judge, axes, stored
        self._watched = _readings(places) | {(x, judge.net.output) for x in judge.points.names}
        generator = torch.Generator().manual_seed(0)
        count = len(samples) + len(odd)
        for number, (sample, signals) in enumerate([*samples, *odd]):
            _progress.report(f"weighing sample {number + 1} of {count}")
            self._axes = axes if number < len(samples) else {}
            # What lies before an operator that has no gradient is left without weights.
            with torch.enable_grad(), contextlib.suppress(RuntimeError):
                self._probe(sample, (signals * count).rsqrt().nan_to_num(0, 0), generator)

    def noise(self, scales: Scales) -> dict[Operand, float]:
        """Return what the rounding of each operand adds to the ratio of noise to signal."""
        found, places = {}, scales.places
        for (value, reader), histogram in self.histograms.items():
            groups = {places.groups.of_place.get(each) for each in (value, (value, reader))}
            step = max((scales.activations[each].scale for each in groups if each), default=0)
            errors = MIDDLES.square().clamp(max=step**2 / 12)
            found[value, reader] = float(histogram.to_dense().double() @ errors)
        for value, weights in self.constants.items():
            # The weights are summed over its twins already.
            for place in ((value, readers[0]) for readers in twins.sets_of(value.users).values()):
                if weight := places.weights.get(place):
                    form = scales.weights[weight]
                    squares = weight_scales.grouped(weights, form).sum(-1) * form.scale**2
                    found[place] = float(squares.sum()) / 12
                elif group := places.groups.of_place.get(place):
                    x = scales.tensors[value]
                    errors = (scales.activations[group].rounded(x) - x).nan_to_num(0, 0, 0)
                    found[place] = float((weights * errors.square()).sum())
        return found

    def _probe(self, sample: Sample, factors: Tensor, generator: torch.Generator) -> None:
        judge, run = self._judge, _Watching(self._judge.net, self._stored, sample)
        run.watch = self._watch

        def steps() -> Any:
            for node in run.steps():
                if node in self._axes and run.values[node].numel():
                    self._note_range(node, run.values[node].detach())
                yield node

        answer, total = judge.answer(run, steps()), torch.zeros(())
        counts = list(map(judge.points.count, judge.points.names))
        *by_point, of_logits = factors.float().split([*counts, len(judge.points.logits)])
        for node, own in zip(judge.points.names, by_point, strict=True):
            if node not in answer.values:
                continue
            x = self._watch((node, judge.net.output), answer.values[node])
            signs = torch.randint(2, x.shape, generator=generator) * 2 - 1
            factor = own[answer.parts[node]] if node in answer.parts else own[0]
            total = total + (x * signs * factor).where(x.isfinite(), 0).sum()
            if node in judge.points.logits:
                counted = tokens.as_it_counts(x, x) * signs.flip(-1)
                total = total + counted.sum() * of_logits[judge.points.logits.index(node)]
        total.backward()

    def _watch(self, place: Operand, x: Any) -> Any:
        if place in self._watched:
            x = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            if x.is_leaf:  # Or there would be a gradient of every weight at once.
                x.register_post_accumulate_grad_hook(lambda leaf: setattr(leaf, "grad", None))
            x.register_hook(functools.partial(self._note_gradient, place, x.detach()))
        return x

    def _note_gradient(self, place: Operand, x: Tensor, gradient: Tensor | None) -> None:
        if gradient is None or not x.numel() or x.dtype != torch.float32:
            return
        if (value := place[0]) in self._stored:
            self.constants.add(value, gradient)
            return
        weights = gradient.square().nan_to_num_(0, 0)
        if value in self._axes:
            self.channels[value].weight += _by_channel(weights, self._axes[value]).sum(1)
        bins = (x.flatten().view(torch.int32) >> _SHIFT).bitwise_and_(_BINS - 1)
        weights += _EVERYWHERE * weights.mean()
        histogram = bins.bincount(weights.flatten(), _BINS).to_sparse()
        self.histograms[place] = (
            self.histograms[place] + histogram if place in self.histograms else histogram
        )

    def _note_range(self, node: fx.Node, x: Tensor) -> None:
        rows = _by_channel(x, self._axes[node])
        known = self.channels.setdefault(node, Channels(*torch.zeros(3, len(rows))))
        known.low, known.high = known.low.minimum(rows.amin(1)), known.high.maximum(rows.amax(1))


class _Watching(Run):
    watch: Any

    def read(self, value: fx.Node, reader: fx.Node) -> Any:
        x = self.watch((value, reader), self.values[value])
        if graphs.family(reader) or graphs.is_getitem(reader):
            return x
        return pytree.tree_map_only(Tensor, Tensor.detach, x)  # Control flow would be compiled.


def _readings(places: Places) -> set[Operand]:
    """Return the operands that are rounded. One that is only moved counts where it arrives."""
    found = set(places.weights)
    for place in places.groups.of_place:
        found.update([place] if isinstance(place, tuple) else ((place, u) for u in place.users))

    def only_passes(value: fx.Node, reader: fx.Node) -> bool:
        shares_scale = reader in places.plan and places.plan[reader].scheme.shares_scale
        return reader.op == "output" or (shares_scale and len(reader.all_input_nodes) == 1)

    return {each for each in found if not only_passes(*each) and meta.MASK not in each[0].meta}


def _by_channel(x: Tensor, axis: int) -> Tensor:
    return x.movedim(axis, 0).reshape(x.shape[axis], -1)
