"""The sample's Python runtime: it runs a graph read from a blob, one operator at a time."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from etbackend import EtBackendError
from etbackend.backend import Graph, Node, Value
from etbackend.runtime import event
from etbackend.sample import packed_kernels
from etbackend.sample.operators import CORE, WHOLE

MEMORY_LIMIT = 8 << 30
"""For a delegate's state, and for one operator's results. ETBACKEND_MEMORY_LIMIT overrides it."""


@functools.cache
def _kernels() -> Mapping[str, Callable[..., Any]]:
    kernels = {name: functools.reduce(getattr, name.split("."), torch.ops) for name in CORE | WHOLE}
    own = {"aten.as_strided_copy.default": _as_strided, "aten.view_copy.default": _view}
    return {**kernels, **own, **packed_kernels.KERNELS}  # type: ignore[dict-item]


def _view(self: Tensor, size: list[int]) -> Tensor:
    """PyTorch's meta kernel refuses a layout that has no such view."""
    return self.reshape(size)


def _as_strided(self: Tensor, **window: Any) -> Tensor:
    """Its strides refer to a row-major tensor that starts its own storage."""
    return torch.as_strided_copy(self.clone(memory_format=torch.contiguous_format), **window)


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


def _call(node: Node, arguments: Mapping[str, Any]) -> list[Tensor]:
    result = _kernels()[node.op](**arguments)
    return [result] if isinstance(result, Tensor) else list(result)


def _rehearse(node: Node, arguments: Mapping[str, Any]) -> int:
    """Return the size of a node's results, without computing them, if they fit their values."""
    hollow = {k: "meta" if k == "device" else _without_data(v) for k, v in arguments.items()}
    results = _call(node, hollow)
    # The meta kernels differ from the real ones only in the later results, which are small.
    shape, largest = results[0].shape, node.output.max_shape
    if len(shape) != len(largest) or any(map(int.__gt__, shape, largest)):
        raise EtBackendError(f"its result would be {list(shape)}, and the blob says {node.output}")
    return sum(result.nbytes for result in results)


class Interpreter:
    """One loaded delegate, with the state that it owns."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes = [part for node in graph.nodes for part in node.operators]
        for node in self._nodes:
            if node.op not in _kernels():
                raise EtBackendError(
                    f"The blob names {node.op!r}, which is not one of the sample backend's "
                    "operators. It is damaged, or from a newer etbackend."
                )
        self._held = {value: value.data for value in (*graph.constants, *graph.state)}
        _check_memory(sum(value.nbytes for value in graph.state))
        self._has_run = False
        last_reader = {value: node for node in self._nodes for value in node.inputs}
        self._read = {*last_reader, *graph.outputs, *graph.state.values()}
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

        def run(node: Node) -> None:
            arguments = {name: resolve(argument) for name, argument in node.args.items()}
            try:
                if not self._has_run:  # A damaged argument could ask for any amount of memory.
                    _check_memory(_rehearse(node, arguments))
                values.update(zip(node.outputs, _call(node, arguments), strict=True))
            except Exception as error:
                raise EtBackendError(
                    f"{node.op} failed at {node.label!r}: {error}. Check the program's inputs."
                ) from error
            for value in self._dead_after[node]:
                del values[value]

        for node in graph.nodes:
            with event(node.label or node.op) as timed:
                for part in node.operators:
                    run(part)
            timed.log(*(values[output] for output in node.outputs if output in self._read))
        self._has_run = True
        # An update may be a view of an input, whose memory the runtime reuses.
        self._held.update({old: values[new].clone() for old, new in graph.state.items()})
        return [values[output] for output in graph.outputs]
