"""Probes: small real programs, made of a rule's operators or of one call of the model's."""

import operator
from collections.abc import Callable, Collection, Sequence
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
from etbackend._ir import graphs, meta


class Company(NamedTuple):
    """Operators to put after each result, for a partitioner that drops small partitions."""

    op: Any = None
    operands: int = 1
    length: int = 0


class Probe(NamedTuple):
    program: ExportedProgram
    places: dict[fx.Node, int]
    """For each of the given operators, its place among the program's nodes."""


def make_probe(
    operators: Sequence[fx.Node],
    is_constant: Callable[[fx.Node], bool],
    company: Company,
    with_data: bool = False,
) -> Probe:
    """Return a program of these operators, whose constant operands are its parameters.

    Args:
        with_data: Give the parameters ones, for a compiler. `to_backend` shows a partitioner fakes.
    """
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    read = dict.fromkeys(arg for node in operators for arg in node.all_input_nodes)
    operands = [arg for arg in read if graphs.producer(arg) not in operators]
    inputs, weights = [], {}
    for number, operand in enumerate(sorted(operands, key=is_constant, reverse=True)):
        node = copies[operand] = graph.placeholder(f"operand_{number}")
        node.meta["val"] = val = graphs.val(operand)
        if is_constant(operand):
            data = torch.ones(val.shape, dtype=val.dtype) if with_data else val.detach()
            weights[node.name] = nn.Parameter(data, requires_grad=False)
            inputs.append(InputSpec(InputKind.PARAMETER, _argument(node), node.name))
        else:
            inputs.append(InputSpec(InputKind.USER_INPUT, _argument(node), None))
    from_data = {copies[operand] for operand in operands if not is_constant(operand)}
    results = []
    first: dict[str, fx.Node] = {}
    for original in operators:
        call = repr((original.target, fx.map_arg((original.args, original.kwargs), copies.get)))
        if first.setdefault(call, original) is not original and graphs.tensor_results(original) == [
            original
        ]:
            copies[original] = copies[first[call]]  # As equal views will be shared in the model.
            continue
        for node in _copy_call(graph, original, copies):
            if not from_data.isdisjoint(copies[original].all_input_nodes):
                from_data.add(node)
            results.append(node)
    leaving = {copies[node] for node in copies if _leaves(node, operators)}
    ends = [_accompany(node, company) if node in from_data else node for node in results]
    outputs = [
        end for node, end in zip(results, ends, strict=True) if end is not node or node in leaving
    ]
    graph.output(tuple(outputs))
    specs = [OutputSpec(OutputKind.USER_OUTPUT, _argument(node), None) for node in outputs]
    places = {node: place for place, node in enumerate(graph.nodes)}
    program = exir.edge_program(graph, ExportGraphSignature(inputs, specs), weights)
    return Probe(program, {node: places[copies[node]] for node in operators})


def _copy_call(graph: fx.Graph, call: fx.Node, copies: dict[fx.Node, fx.Node]) -> list[fx.Node]:
    """Copy a call with the `getitem` nodes that unpack it, and return its results."""
    copies[call] = graph.node_copy(call, copies.__getitem__)
    copies[call].meta.pop(meta.TAG, None)
    items = [user for user in call.users if user.target is operator.getitem]
    for item in items:
        copies[item] = graph.node_copy(item, copies.__getitem__)
    return [copies[each] for each in items or [call]]


def _leaves(node: fx.Node, operators: Collection[fx.Node]) -> bool:
    return not node.users or any(user not in operators for user in node.users)


def _accompany(node: fx.Node, company: Company) -> fx.Node:
    val = node.meta["val"]
    for _ in range(company.length if isinstance(val, Tensor) and val.is_floating_point() else 0):
        place = {key: node.meta[key] for key in meta.PLACE if key in node.meta}
        node = node.graph.call_function(company.op, (node,) * company.operands)
        node.meta = place | {"val": val}
    return node


def _argument(node: fx.Node) -> Any:
    is_tensor = isinstance(node.meta["val"], Tensor)
    return TensorArgument(node.name) if is_tensor else SymIntArgument(node.name)
