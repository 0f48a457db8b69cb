"""The places at which a partition may be cut, and the smaller graphs between them."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from etbackend._ir import quantization
from etbackend.backend.base import Backend
from etbackend.backend.declarations import reason_in
from etbackend.backend.graph import Graph, Node, Value
from etbackend.errors import EtBackendError

Step = tuple[Node, ...]
"""Nodes that are never parted: one, with what converts its operands and its results."""


class Pieces:
    """A partition's steps in an order in which they can run. Any stretch of them is a partition."""

    def __init__(self, whole: Graph, steps: Sequence[Step] | None = None) -> None:
        self.whole, self.steps = whole, _steps(whole) if steps is None else steps
        self._reads = [[x for node in step for x in node.inputs] for step in self.steps]
        self._makes = [[y for node in step for y in node.outputs] for step in self.steps]
        self.places: dict[Value, list[int]] = defaultdict(list)
        """For each value, the step that makes it, if one does, and then those that read it."""
        for place, (reads, makes) in enumerate(zip(self._reads, self._makes, strict=True)):
            for value in dict.fromkeys([*reads, *makes]):
                self.places[value].append(place)

    def __len__(self) -> int:
        return len(self.steps)

    def graph(self, start: int, end: int) -> Graph:
        """Return what the steps from `start` up to `end` would be as a partition of their own."""
        whole = self.whole
        made = dict.fromkeys(itertools.chain(*self._makes[start:end]))
        read = dict.fromkeys(itertools.chain(*self._reads[start:end]))
        returned = {*whole.outputs, *whole.state.values()}
        leaving = [y for y in made if y in returned or self.places[y][-1] >= end]
        state = {
            old: new
            for old, new in whole.state.items()
            if all(start <= place < end for place in (*self.places[old], *self.places[new]))
        }
        if set(leaving) <= set(state.values()):  # The host keeps the state of such a partition.
            state = {}
        return replace(
            whole,
            nodes=tuple(itertools.chain(*self.steps[start:end])),
            inputs=tuple(x for x in read if not (x.is_constant or x in made or x in state)),
            outputs=tuple(y for y in leaving if y not in state.values()),
            constants=tuple(x for x in read if x.is_constant),
            state=state,
        )

    def only_at(self, cuts: Sequence[int]) -> "Pieces":
        """Return the same with the steps between these places, from 0 to the last, joined."""
        ranges = itertools.pairwise(cuts)
        return Pieces(self.whole, [sum(self.steps[start:end], ()) for start, end in ranges])

    def depth_first(self) -> "Pieces":
        """Return the order in which one branch is finished before the next is begun."""
        makers = {value: place for place, makes in enumerate(self._makes) for value in makes}
        order: dict[int, None] = {}
        stack = list(range(len(self)))
        stack += [makers[y] for y in reversed(self.whole.outputs) if y in makers]
        while stack:
            needed = (makers[x] for x in self._reads[stack[-1]] if x in makers)
            waiting = [place for place in needed if place not in order and place != stack[-1]]
            if waiting:
                stack.append(waiting[0])
            else:
                order[stack.pop()] = None
        return Pieces(self.whole, [self.steps[place] for place in order])


def why_too_large(backend: Backend, graph: Graph) -> str | None:
    asked = f"{backend.id}.partition_fits()"
    try:
        answer = backend.partition_fits(graph)
    except Exception as error:
        error.add_note(f"In {asked}, where a constant has its `nbytes` but no `data`.")
        raise
    if type(answer) in (int, float):
        raise EtBackendError(
            f"{asked} returned {answer}. Return True, False or Unsupported(reason)."
        )
    return reason_in(answer, asked)


def _steps(graph: Graph) -> list[Step]:
    """A dequantize or a weight's transpose joins its first reader, and a quantize its producer."""
    place = {node: number for number, node in enumerate(graph.nodes)}
    makers = {value: node for node in graph.nodes for value in node.outputs}
    readers = defaultdict(list)
    weights, early = set(graph.constants), dict[Node, None]()
    for node in graph.nodes:
        inputs = node.inputs
        for value in inputs:
            readers[value].append(node)
        is_dequantize = not node.parts and quantization.is_dequantize(node.fx)
        is_weight = (is_dequantize or len(inputs) == 1) and weights.issuperset(inputs)
        if is_weight:
            weights.update(node.outputs)
        if is_weight or is_dequantize:
            early[node] = None
        elif _is_plain_quantize(node) and (maker := makers.get(inputs[0])) and maker not in early:
            place[node] = place[maker]
    for node in reversed(early):
        wanted = (place[reader] for value in node.outputs for reader in readers[value])
        place[node] = min(wanted, default=place[node])
    in_order = sorted(graph.nodes, key=place.__getitem__)
    return [tuple(step) for _, step in itertools.groupby(in_order, place.__getitem__)]


def _is_plain_quantize(node: Node) -> bool:
    is_quantize = not node.parts and quantization.is_quantize(node.fx)
    return is_quantize and all(value.is_constant for value in node.inputs[1:])
