"""Runs a graph that was read from a blob, one operator at a time."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from etbackend.backend import Graph, Node, Value
from etbackend.backend.schemes import TABLE
from etbackend.errors import EtBackendError
from etbackend.runtime import event
from etbackend.simulation import computing
from etbackend.simulation.computing import Kernel

MEMORY_LIMIT = 8 << 30
"""For a delegate's state, and for one operator's results. ETBACKEND_MEMORY_LIMIT overrides it."""


def _check_memory(needed: int) -> None:
    limit = os.environ.get("ETBACKEND_MEMORY_LIMIT") or str(MEMORY_LIMIT)
    if not limit.isdecimal():
        raise EtBackendError(f"ETBACKEND_MEMORY_LIMIT must be a number of bytes, not {limit!r}.")
    if needed > int(limit):
        raise EtBackendError(
            f"The delegate needs {needed} bytes or more, and its limit is {limit}. If the model is "
            "really that large, raise ETBACKEND_MEMORY_LIMIT."
        )


def _without_data(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_without_data, argument))
    return torch.empty_like(argument, device="meta") if isinstance(argument, Tensor) else argument


def _call(kernel: Kernel, arguments: Mapping[str, Any]) -> list[Tensor]:
    result = kernel(**arguments)
    return [result] if isinstance(result, Tensor) else list(result)


def _rehearse(node: Node, kernel: Kernel, arguments: Mapping[str, Any]) -> int:
    """Return the size of a node's results, without computing them, if they fit their values."""
    hollow = {k: "meta" if k == "device" else _without_data(v) for k, v in arguments.items()}
    results = _call(kernel, hollow)
    # The meta kernels differ from the real ones only in the later results, which are small.
    shape, largest = results[0].shape, node.output.max_shape
    if node.channels_last:
        shape = results[0].movedim(1, -1).shape
    if len(shape) != len(largest) or any(map(int.__gt__, shape, largest)):
        raise EtBackendError(f"its result would be {list(shape)}, and the blob says {node.output}")
    return sum(result.nbytes for result in results)


class Interpreter:
    """One loaded delegate, with the state that it owns. Call it with the delegate's inputs.

    Args:
        operators: The canonical names of those that it may run on PyTorch's kernels. A blob that
            names any other is refused.
        kernels: Functions for further operators, which take their arguments by name.
        interpolates_tables: As for `Simulator`.
    """

    def __init__(
        self,
        graph: Graph,
        operators: Collection[str],
        kernels: Mapping[str, Kernel] | None = None,
        *,
        interpolates_tables: bool = False,
    ) -> None:
        self._graph, kernels = graph, kernels or {}
        nodes = [part for node in graph.nodes for part in node.operators]
        if unknown := [n.op for n in nodes if n.op not in operators and n.op not in kernels]:
            raise EtBackendError(
                f"The blob names {unknown[0]!r}, which is not one of the backend's operators. It "
                "is damaged, or from another version of the backend."
            )
        self._kernels = {node: kernels.get(node.op) or computing.kernel_of(node) for node in nodes}
        tables = [node for node in nodes if node.op == TABLE and interpolates_tables]
        self._lookups = {node: computing.interpolating(node) for node in tables}
        self._held = {value: value.data for value in (*graph.constants, *graph.state)}
        _check_memory(sum(value.nbytes for value in graph.state))
        self._has_run = False
        last_reader = {value: node for node in nodes for value in node.inputs}
        self._read = {*last_reader, *graph.outputs, *graph.state.values()}
        self._dead_after: dict[Node, list[Value]] = {node: [] for node in nodes}
        for value in last_reader.keys() - {*graph.outputs, *graph.state.values()}:
            self._dead_after[last_reader[value]].append(value)

    def __call__(self, *inputs: Any) -> list[Tensor]:
        graph = self._graph
        if len(inputs) != len(graph.inputs):
            raise EtBackendError("The blob does not belong to this program. Export it again.")
        values: dict[Value, Any] = {**self._held, **dict(zip(graph.inputs, inputs, strict=True))}
        for node in graph.nodes:
            with event(node.label or node.op) as timed:
                for part in node.operators:
                    self._run(part, values)
            timed.log(*(values[output] for output in node.outputs if output in self._read))
        self._has_run = True
        # An update may be a view of an input, whose memory the runtime reuses.
        self._held.update({old: values[new].clone() for old, new in graph.state.items()})
        return [values[output] for output in graph.outputs]

    def _run(self, node: Node, values: dict[Value, Any]) -> None:
        try:
            values.update(zip(node.outputs, self._results(node, values), strict=True))
        except Exception as error:
            raise EtBackendError(
                f"{node.op} failed at {node.label!r}: {error}. Check the program's inputs."
            ) from error
        for value in self._dead_after[node]:
            del values[value]

    def _results(self, node: Node, values: Mapping[Value, Any]) -> list[Tensor]:
        if look_up := self._lookups.get(node):
            return [look_up(values[node.inputs[0]])]
        kernel, arguments = self._kernels[node], computing.arguments_of(node, values)
        if not self._has_run:  # A damaged argument could ask for any amount of memory.
            _check_memory(_rehearse(node, kernel, arguments))
        return computing.as_held(node, _call(kernel, arguments))
