"""The sample's Python runtime: it runs a graph read from a blob, one operator at a time."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from etbackend import EtBackendError
from etbackend.backend import Graph, Node, Value
from etbackend.sample.operators import CORE, WHOLE


@functools.cache
def _kernels() -> Mapping[str, Callable[..., Any]]:
    kernels = {name: functools.reduce(getattr, name.split("."), torch.ops) for name in CORE | WHOLE}
    return {**kernels, "aten.as_strided_copy.default": _as_strided}  # type: ignore[dict-item]


def _as_strided(self: Tensor, **window: Any) -> Tensor:
    """Its strides refer to a row-major tensor that starts its own storage."""
    return torch.as_strided_copy(self.clone(memory_format=torch.contiguous_format), **window)


class Interpreter:
    """One loaded delegate, with the state that it owns."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes = [part for node in graph.nodes for part in node.parts or (node,)]
        for node in self._nodes:
            if node.op not in _kernels():
                raise EtBackendError(
                    f"The blob names {node.op!r}, which is not one of the sample backend's "
                    "operators. It is damaged, or from a newer etbackend."
                )
        self._held = {value: value.data for value in (*graph.constants, *graph.state)}
        last_reader = {value: node for node in self._nodes for value in node.inputs}
        self._dead_after: dict[Node, list[Value]] = {node: [] for node in self._nodes}
        for value in last_reader.keys() - {*graph.outputs, *graph.state.values()}:
            self._dead_after[last_reader[value]].append(value)

    def __call__(self, *inputs: Any) -> list[Tensor]:
        graph = self._graph
        if len(inputs) != len(graph.inputs):
            raise EtBackendError("The blob does not belong to this program. Export it again.")
        values: dict[Value, Any] = {**self._held, **dict(zip(graph.inputs, inputs, strict=True))}

        def resolve(argument: Any) -> Any:
            if isinstance(argument, list):
                return [resolve(item) for item in argument]
            return values[argument] if isinstance(argument, Value) else argument

        for node in self._nodes:
            try:
                result = _kernels()[node.op](**{k: resolve(v) for k, v in node.args.items()})
                results = [result] if isinstance(result, Tensor) else result
                values.update(zip(node.outputs, results, strict=True))
            except Exception as error:
                raise EtBackendError(
                    f"{node.op} failed at {node.label!r}: {error}. Check the program's inputs."
                ) from error
            for value in self._dead_after[node]:
                del values[value]
        # An update may be a view of an input, whose memory the runtime reuses.
        self._held.update({old: values[new].clone() for old, new in graph.state.items()})
        return [values[output] for output in graph.outputs]
