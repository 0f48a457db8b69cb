"""A lowered program as one graph again, with each delegate's operators back in their place."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, meta, programs
from etbackend._ir.grouping import group
from etbackend.backend.views import describe
from etbackend.diagnostics.reasons import Why, why_on_host


@dataclass(eq=False)
class Step:
    """An operator, or with `node.op == "output"` the end of a graph."""

    node: fx.Node
    delegate: int | None
    reads: list[fx.Node]  # The nodes that first hold its inputs.
    why: Why | None  # For an operator on the host.

    @property
    def is_absorbed(self) -> bool:
        """Whether it is a quantize, a dequantize or a permute that its delegate never sees."""
        return self.delegate is not None and self.node.meta.get(meta.ABSORBED, False)

    @property
    def is_conversion(self) -> bool:
        """Whether the host runs it to give a delegate integers, or to read them."""
        return self.why is not None and meta.Kind.BOUNDARY in self.why.kinds


def nbytes(node: fx.Node) -> int:
    """Return the size of a node's result at its largest shape."""
    val = node.meta.get("val")
    return describe("", val).nbytes if isinstance(val, Tensor) else 0


class Flow:
    """The steps of one graph, in order."""

    def __init__(
        self, body: fx.GraphModule, numbers: Mapping[fx.Node, int], held: Collection[fx.Node]
    ):
        self._held = held
        self._same: dict[fx.Node, fx.Node] = {}
        self.steps = list(self._walk(body, numbers))
        by_node = {step.node: step for step in self.steps}
        self.maker = {v: by_node.get(graphs.producer(v)) for s in self.steps for v in s.reads}
        self._readers: dict[Step | None, list[Step]] = defaultdict(list)
        for step in self.steps:
            for value in step.reads:
                self._readers[self.maker[value]].append(step)

    def _walk(self, body: fx.GraphModule, numbers: Mapping[fx.Node, int]) -> Iterator[Step]:
        for node in body.graph.nodes:
            if node in numbers:
                inner = graphs.attribute(node.all_input_nodes[0]).original_module
                yield from self._inline(node, inner, numbers[node])
            elif graphs.is_operator(node) or node.op == "output":
                yield self._step(node, None, self._held)

    def _inline(self, call: fx.Node, inner: ExportedProgram, number: int) -> Iterator[Step]:
        for placeholder, given in zip(programs.user_inputs(inner), call.args[1:], strict=True):
            assert isinstance(given, fx.Node)
            self._same[placeholder] = self._same.get(given, given)
        owned = programs.stored(inner)
        for node in filter(graphs.is_operator, inner.graph.nodes):
            yield self._step(node, number, owned)
        returned = programs.user_outputs(inner)
        for item in call.users:
            self._same[item] = returned[item.args[1]]  # type: ignore[index]

    def _step(self, node: fx.Node, delegate: int | None, held: Collection[fx.Node]) -> Step:
        values = [arg for arg in node.all_input_nodes if arg not in held and arg.op != "get_attr"]
        why = why_on_host(node) if delegate is None and node.op != "output" else None
        return Step(node, delegate, [self._same.get(value, value) for value in values], why)

    def gaps(self, taken: Collection[Step]) -> list[list[Step]]:
        """Return the other operators, in the groups that run between the partitions of `taken`."""
        others = {step for step in self.steps if step.why and step not in taken}
        return group(self.steps, lambda step: self._readers[step], others, {})

    def cost(self, taken: Collection[Step], optional: Collection[Step]) -> tuple[int, int]:
        """Return the delegates, and the bytes that cross their edges, if `taken` were delegated.

        The `optional` steps join a partition, but do not make one by themselves.
        """
        optional = {*optional, *self._conversions_beside(taken)}
        groups = group(self.steps, lambda step: self._readers[step], {*taken, *optional}, {})
        groups = [steps for steps in groups if any(step in taken for step in steps)]
        place = {step: number for number, steps in enumerate(groups) for step in steps}
        crossings: set[tuple[fx.Node, int]] = set()
        for step in self.steps:
            for value in step.reads:
                ends = place.get(self.maker[value]), place.get(step)  # type: ignore[arg-type]
                if ends[0] != ends[1]:
                    crossings.update((value, end) for end in ends if end is not None)
        return len(groups), sum(nbytes(value) for value, _ in crossings)

    def _conversions_beside(self, taken: Collection[Step]) -> Iterator[Step]:
        """An operator that left the host would take in its dequantizes and its quantizes."""
        for step in (step for step in self.steps if step.why and step in taken):
            neighbours = (*map(self.maker.get, step.reads), *self._readers[step])
            yield from (other for other in neighbours if other and other.is_conversion)
