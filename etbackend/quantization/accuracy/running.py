"""Runs a module node by node, in float or rounded as the chip will round it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from etbackend._ir import costs, graphs, meta, traits
from etbackend.quantization import observers, twins, weight_scales
from etbackend.quantization.groups import Operand
from etbackend.quantization.joint import Joint
from etbackend.quantization.masks import hiding
from etbackend.quantization.places import Weight
from etbackend.quantization.scales import Scales, Tensors

_LARGE = 2**27  # Bytes of weights, beyond which no version of them is held whole in float.


class Sample(NamedTuple):
    method: str
    inputs: Sequence[Any]
    state: Tensors
    """As the calls before it have left it."""
    kept: int = 0
    """If not 0, the masks are made to keep only so many scores of each row."""


class Net:
    """The methods' graph, with what every run needs to know of it."""

    def __init__(self, joint: Joint) -> None:
        module, graph = joint.module, joint.module.graph
        self.nodes: list[fx.Node] = list(graph.nodes)
        self.inputs = graph.find_nodes(op="placeholder")
        self.steps = [node for node in self.nodes if node.op == "call_function"]
        self.output, self.ends = graph.output_node(), joint.ends()
        self.methods = {
            name: [node for node in self.steps if node.meta[meta.METHOD] == name]
            for name in self.ends
        }
        """The steps of each."""
        self.twins = twins.sets_of(self.steps)
        self.writes = {node for node in self.steps if graphs.family(node) == "copy_"}
        written = {node.args[0] for node in self.writes}
        stored = {node: x.detach() for node, x in graphs.tensor_attributes(module).items()}
        self.state = {node: x for node, x in stored.items() if node in written}
        self.tensors = {node: x for node, x in stored.items() if node not in written}
        self.is_large = sum(x.nbytes for x in self.tensors.values()) > _LARGE
        self.last_read: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in self.steps:
            self.last_read[max(node.users, default=node)].append(node)

    def is_own(self, node: object) -> bool:
        """Whether it is a constant with one reader and its twins, so it can change for them."""
        if not isinstance(node, fx.Node) or node not in self.tensors:
            return False
        return len(twins.sets_of(node.users)) == 1


class _Values(dict[fx.Node, Any]):
    stored: Tensors

    def __missing__(self, node: fx.Node) -> Tensor:
        return self.stored[node]


class Run:
    """One call in float. It changes no tensor: new state is left in `state`."""

    def __init__(self, net: Net, stored: Tensors, sample: Sample) -> None:
        self.net, self.state, self._kept = net, dict(sample.state), sample.kept
        self.method = sample.method
        self.values = _Values(sample.state)
        self.values.stored = stored
        self.values.update(zip(net.ends[self.method].inputs, sample.inputs, strict=True))

    def read(self, value: fx.Node, reader: fx.Node) -> Any:
        return self.values[value]

    def compute(self, node: fx.Node) -> Any:
        given: Any = fx.map_arg((node.args, node.kwargs), lambda x: self.read(x, node))
        args, kwargs = given
        if node in self.net.writes:
            if node.args[0] in self.state:
                self.state[node.all_input_nodes[0]] = args[1].detach()
            return args[1]
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        if self._kept and meta.KEPT in node.meta:
            return hiding(result, node.meta[meta.KEPT], self._kept)
        return result

    def keep(self, node: fx.Node, result: Any) -> None:
        self.values[node] = result

    def release(self, node: fx.Node) -> None:
        for each in self.net.last_read[node]:
            del self.values[each]

    def steps(self) -> Iterator[fx.Node]:
        """Yield each node once it has run, while its operands can still be read."""
        for node in self.net.methods[self.method]:
            self.keep(node, self.compute(node))
            yield node
            self.release(node)

    def results(self) -> list[Any]:
        return list(fx.map_arg(self.net.ends[self.method].results, self.values.__getitem__))


def in_step(runs: Sequence[Run], nodes: Iterable[fx.Node]) -> Iterator[dict[Run, fx.Node]]:
    """For each of these nodes and its twins, stop the runs where they have just computed it.

    So only one layer's tensors are held at a time. The result is yet to be rounded.
    """

    def pausing(run: Run) -> Iterator[fx.Node]:
        for node in run.net.methods[run.method]:
            run.values[node] = run.compute(node)
            yield node
            run.keep(node, run.values[node])
            run.release(node)

    paths, reached = {run: pausing(run) for run in runs}, dict[Run, fx.Node]()
    for alike in twins.sets_of(nodes).values():
        by_method, stopped = {node.meta[meta.METHOD]: node for node in alike}, {}
        for run in runs:
            node = by_method.get(run.method)
            if node and (run not in reached or reached[run] < node):
                stopped[run] = reached[run] = next(each for each in paths[run] if each is node)
        if stopped:
            yield stopped


class Rounding:
    """What the chip does to each result and each operand.

    Args:
        tied: The host's lookups that share a table's integers with a layer on the chip.
    """

    def __init__(self, scales: Scales, tied: Collection[fx.Node]) -> None:
        places = scales.places
        self.results: dict[fx.Node, Callable[[Tensor], Tensor]] = {}
        self.operands: dict[Operand, Callable[[Tensor], Tensor]] = {}
        of_place = places.groups.of_place
        for place, group in of_place.items():
            if isinstance(place, tuple):
                if of_place.get(place[0]) is not group:
                    self.operands[place] = scales.activations[group].rounded
            elif not places.plan[graphs.producer(place)].scheme.shares_scale or _computes(place):
                self.results[place] = scales.activations[group].rounded
        for place, integers in places.dynamic.items():
            self.operands[place] = functools.partial(observers.rounded_on_each_call, integers)
        rounded = dict(_rounded_weights(scales))
        self.weights: Mapping[Operand, Callable[[], Tensor]] = {
            (weight.node, reader): rounded[weight]
            for (_, layer), weight in places.weights.items()
            for reader in (layer, *(user for user in weight.node.users if user in tied))
        }
        self.tensors = scales.tensors


def _rounded_weights(scales: Scales) -> Iterator[tuple[Weight, Callable[[], Tensor]]]:
    """The largest are held as floats, as far as there is room, and the others as integers."""
    room = max(_LARGE, *(costs.nbytes(key.node) for key in scales.weights), 0)
    for key in sorted(scales.weights, key=lambda key: -costs.nbytes(key.node)):
        form = scales.weights[key]
        integers = weight_scales.integers(scales.tensors[key.node], form)
        real = functools.partial(weight_scales.real, integers, form)
        if costs.nbytes(key.node) <= room:
            room -= costs.nbytes(key.node)
            yield key, real().detach
        else:
            yield key, real


class RoundedRun(Run):
    def __init__(self, net: Net, rounding: Rounding, sample: Sample) -> None:
        super().__init__(net, rounding.tensors, sample)
        self._rounding = rounding

    def read(self, value: fx.Node, reader: fx.Node) -> Any:
        if (weight := self._rounding.weights.get((value, reader))) is not None:
            return weight()
        round_ = self._rounding.operands.get((value, reader))
        return round_(self.values[value]) if round_ else self.values[value]

    def keep(self, node: fx.Node, result: Any) -> None:
        round_ = self._rounding.results.get(node)
        self.values[node] = round_(result) if round_ else result


def _computes(node: fx.Node) -> bool:
    """Whether it may give a number that its operand does not have."""
    return not traits.has(graphs.producer(node), traits.Trait.MOVEMENT)
