"""Probes: small real programs, each of single calls that have nothing to do with each other."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymIntArgument,
    TensorArgument,
)

from etbackend._compat import exir
from etbackend._ir import decomposition, graphs, meta, traits


@dataclass(frozen=True, eq=False)
class Question:
    """Whether a partitioner takes a call. Its node may be in a model's graph, or in a rule's."""

    node: fx.Node
    is_constant: Callable[[fx.Node], bool]

    def transposes_a_weight(self, operand: fx.Node) -> bool:
        """Such an operand is shown with the call, since the two may be taken only together."""
        is_transpose = traits.has(operand, traits.Trait.TRANSPOSE)
        return is_transpose and self.is_constant(operand.all_input_nodes[0])

    @functools.cached_property
    def key(self) -> object:
        """Equal for questions that get the same answer. A partitioner may go by the module."""
        node = self.node
        roles = [(self.is_constant(x), self.transposes_a_weight(x)) for x in node.all_input_nodes]
        read = [item.args[1] for item in node.users if graphs.is_getitem(item)]
        return decomposition.call_key(node), tuple(roles), tuple(read), graphs.module_path(node)


class Company(NamedTuple):
    """Operators to put after each result, for a partitioner that drops small partitions."""

    op: Any = None
    operands: int = 1
    length: int = 0


class Probe:
    """A program that puts some questions. Their constants are its parameters.

    Args:
        with_data: Give those ones, for a compiler. `to_backend` shows a partitioner only fakes.
    """

    def __init__(self, questions: Sequence[Question], company: Company, with_data: bool) -> None:
        self._graph, self._company, self._with_data = fx.Graph(), company, with_data
        self._weights: dict[str, Tensor] = {}
        copies = [self._operands(question, are_constant=True) for question in questions]
        for question, known in zip(questions, copies, strict=True):
            known |= self._operands(question, are_constant=False)
        calls = [
            self._call(each.node, known) for each, known in zip(questions, copies, strict=True)
        ]
        results = [self._accompanied(each) for call in calls for each in list(call.users) or [call]]
        self._graph.output(tuple(results))
        self.program = self._as_program(results)
        places = {node: place for place, node in enumerate(self._graph.nodes)}
        self.places = [places[call] for call in calls]
        """For each question, where its call is among the program's nodes."""

    def _operands(self, question: Question, are_constant: bool) -> dict[fx.Node, fx.Node]:
        copies = {}
        for operand in question.node.all_input_nodes:
            if question.transposes_a_weight(operand):
                operand = operand.all_input_nodes[0]
            if question.is_constant(operand) != are_constant:
                continue
            node = copies[operand] = self._graph.placeholder(f"operand_{len(self._graph.nodes)}")
            node.meta["val"] = val = graphs.val(operand)
            if are_constant:
                data = torch.ones(val.shape, dtype=val.dtype) if self._with_data else val.detach()
                self._weights[node.name] = nn.Parameter(data, requires_grad=False)
        return copies

    def _call(self, call: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
        transposes = [operand for operand in call.all_input_nodes if operand not in copies]
        for node in (*transposes, call, *filter(graphs.is_getitem, call.users)):
            copies[node] = self._graph.node_copy(node, copies.__getitem__)
            copies[node].meta.pop(meta.TAG, None)
            graphs.stand_alone(copies[node])
        return copies[call]

    def _accompanied(self, node: fx.Node) -> fx.Node:
        val, (op, operands, length) = node.meta["val"], self._company
        for _ in range(length if val.is_floating_point() else 0):
            graphs.inherit_place(after := self._graph.call_function(op, (node,) * operands), node)
            after.meta["val"], node = val, after
        return node

    def _as_program(self, results: Sequence[fx.Node]) -> ExportedProgram:
        inputs = []
        for node in self._graph.find_nodes(op="placeholder"):
            if node.name in self._weights:
                inputs.append(InputSpec(InputKind.PARAMETER, TensorArgument(node.name), node.name))
            else:
                argument = (
                    TensorArgument if isinstance(node.meta["val"], Tensor) else SymIntArgument
                )
                inputs.append(InputSpec(InputKind.USER_INPUT, argument(node.name), None))
        outputs = [
            OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None) for n in results
        ]
        return exir.edge_program(self._graph, ExportGraphSignature(inputs, outputs), self._weights)
