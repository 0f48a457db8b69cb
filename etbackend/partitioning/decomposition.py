"""Decomposing one operator that was kept whole, exactly as `to_edge` would have."""

import collections
from collections.abc import Iterable
from typing import Any

import torch
from executorch.exir import to_edge
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram
from torch.fx.node import map_arg

from etbackend import _compat, _graphs, _programs
from etbackend._compat import exir, pytree
from etbackend.backend.operators import canonical, spellings
from etbackend.errors import EtBackendError, summary


def parts(node: fx.Node) -> set[str]:
    """Return the names of the operators that `node` decomposes into."""
    with _compat.FakeTensorMode():
        args, kwargs = map_arg((node.args, node.kwargs), lambda arg: _example(arg.meta["val"]))
        with _Decomposing() as recorder:
            exir.unwrap(node.target)(*args, **kwargs)
    return recorder.names


class _Decomposing(_compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if decompose := exir.decompositions().get(func):
            with self:
                result = decompose(*args, **kwargs or {})
            if result is not NotImplemented:
                return result
        self.names.update(spellings(func))
        return func(*args, **kwargs or {})


class Decomposer:
    """Exports each distinct call once, as a model of its own, and reuses the result."""

    def __init__(self) -> None:
        self._programs: dict[str, ExportedProgram] = {}

    def replace(self, program: ExportedProgram, nodes: Iterable[fx.Node]) -> None:
        """Replace each of `nodes`, in `program` or its control flow, by its parts."""
        for node in nodes:
            results = self._inline(node, self._export(node))
            if isinstance(node.meta["val"], Tensor):
                node.replace_all_uses_with(results[0])
            for item in list(node.users):
                item.replace_all_uses_with(results[item.args[1]])  # type: ignore[index]
                node.graph.erase_node(item)
            node.graph.erase_node(node)
        _programs.name_results(program)

    def _inline(self, node: fx.Node, parts: ExportedProgram) -> list[fx.Node]:
        held, graph = _programs.stored(parts), node.graph
        inputs = collections.deque(node.all_input_nodes)
        copies: dict[fx.Node, fx.Node] = {}
        for part in parts.graph.nodes:
            if part in held:
                tensor = held[part].tensor
                copies[part] = _graphs.add_attribute(node, f"{node.name}_scalar", tensor)
            elif part.op == "placeholder":
                copies[part] = inputs.popleft()
            elif part.users:
                args, kwargs = map_arg((part.args, part.kwargs), copies.__getitem__)
                with graph.inserting_before(node):
                    copies[part] = copy = graph.call_function(part.target, args, kwargs)
                args, kwargs = map_arg((args, kwargs), lambda arg: arg.meta["val"])
                with exir.faking(graph):
                    copy.meta.update(node.meta, val=part.target(*args, **kwargs))
                copy.meta.pop("tensor_meta", None)
        return [copies[result] for result in _programs.results(parts.graph)]

    def _export(self, node: fx.Node) -> ExportedProgram:
        key = call_key(node)
        if key not in self._programs:
            vals = [arg.meta["val"] for arg in node.all_input_nodes]
            examples, dynamic = tuple(map(_example, vals)), tuple(map(_dynamic, vals))
            try:
                program = torch.export.export(_Call(node), (examples,), dynamic_shapes=(dynamic,))
                edge = to_edge(program, compile_config=exir.unchecked())
            except Exception as error:
                raise EtBackendError(
                    f"Cannot decompose {canonical(node.target)} at {_graphs.source_line(node)} "
                    f"({summary(error)}). Leave it out of the partitioner's `preserve`."
                ) from error
            self._programs[key] = edge.exported_program()
        return self._programs[key]


class _Call(torch.nn.Module):
    def __init__(self, node: fx.Node) -> None:
        super().__init__()

        def call(inputs: tuple[Any, ...]) -> Any:
            given = dict(zip(node.all_input_nodes, inputs, strict=True))
            args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
            return exir.unwrap(node.target)(*args, **kwargs)

        self.call = call

    def forward(self, inputs: tuple[Any, ...]) -> Any:
        return self.call(inputs)


def call_key(node: fx.Node) -> str:
    """Return a text that is equal for calls that decompose alike."""

    def describe(arg: fx.Node) -> Any:
        val, position = arg.meta["val"], node.all_input_nodes.index(arg)
        if not isinstance(val, Tensor):
            return position, str(val)
        return position, val.dtype, str(val.shape), str(val.stride())

    return repr((canonical(node.target), map_arg((node.args, node.kwargs), describe)))


def _example(val: Any) -> Any:
    if isinstance(val, Tensor):
        shape, strides = pytree.tree_map(_example, (list(val.shape), list(val.stride())))
        return torch.empty_strided(shape, strides, dtype=val.dtype)
    if isinstance(val, torch.SymInt):
        return 2 if val.node.hint is None else int(val.node.hint)
    return val


def _dynamic(val: Any) -> Any:
    if isinstance(val, Tensor):
        return [_dynamic(size) or Dim.STATIC for size in val.shape]
    return Dim.DYNAMIC if isinstance(val, torch.SymInt) and not str(val).isdigit() else None
