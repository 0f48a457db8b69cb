"""Value numbering for ATen programs, which still have their views and in-place operators."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from etbackend._ir import graphs, mutation, programs, tensors


class Numbering:
    """Gives two values one number if the same operators compute them from the same inputs."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def results(self, program: ExportedProgram, start: fx.Node) -> list[Any]:
        """Return the numbers of the outputs, and of the inputs that are written after `start`.

        At `start`, the inputs and the state count as new. What was computed from their earlier
        values, or drawn at random before it, equals nothing that is computed after it.
        """
        specs, base = programs.inputs(program), mutation.bases(program.graph)
        names: dict[fx.Node, Hashable] = {}
        for node, spec in specs.items():
            names[node] = spec.target or node.name
            if spec.kind == InputKind.CONSTANT_TENSOR:  # Those of literals are counted up.
                value = program.constants[str(spec.target)]
                names[node] = tensors.digest(value), value.dtype, value.shape
        changing = {
            *(mutation.written(program.graph) & specs.keys()),
            *programs.user_inputs(program),
        }
        numbers = {node: self._number(name) for node, name in names.items()}
        last_write = dict.fromkeys(changing, self._number("earlier"))
        is_earlier = True

        def read(node: fx.Node) -> tuple[int, int | None]:
            return numbers[node], last_write.get(base[node])

        for node in program.graph.nodes:
            if node is start:
                is_earlier = False
                last_write = {each: n for each, n in last_write.items() if each not in changing}
            elif node.op == "get_attr":
                numbers[node] = self._number(tuple(_code(graphs.attribute(node))))
            elif node.op == "call_function":
                is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
                operands = repr(fx.node.map_arg((node.args, node.kwargs), read))
                number = self._number((node.target, operands, is_earlier and is_random))
                if mutation.is_in_place(node):
                    last_write[base[node]], number = number, numbers[node.all_input_nodes[0]]
                numbers[node] = number
        state = {names[node]: number for node, number in last_write.items() if node in specs}
        return [fx.node.map_arg(graphs.results(program.graph), read), state]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _code(module: fx.GraphModule) -> Iterator[str]:
    """Yield the operators of a body of control flow, with no name in them."""
    places = {node: place for place, node in enumerate(graphs.host_nodes(module))}
    for node in places:
        target = node.target if node.op == "call_function" else node.op
        yield repr((target, fx.node.map_arg((node.args, node.kwargs), places.__getitem__)))
