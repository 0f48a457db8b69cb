"""Decomposing one call, of an operator or of a Python function, as `to_edge` would have."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from executorch.exir import to_edge
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram
from torch.fx.node import map_arg

from etbackend import _compat
from etbackend._compat import OpOverload, exir, fakes
from etbackend._ir import graphs, programs
from etbackend._ir.tensors import example
from etbackend.errors import EtBackendError, summary

# Export takes no negative number as a dynamic input, so one is passed with this added.
_OFFSET = 2**31


def parts(node: fx.Node) -> set[OpOverload]:
    """Return the operators that `node` decomposes into."""
    with _compat.FakeTensorMode():
        args, kwargs = map_arg((node.args, node.kwargs), lambda arg: example(arg.meta["val"]))
        with _Decomposing() as recorder:
            exir.unwrap(node.target)(*args, **kwargs)
    return recorder.ops


class _Decomposing(_compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: set[OpOverload] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if decompose := exir.decompositions().get(func):
            with self:
                result = decompose(*args, **kwargs or {})
            if result is not NotImplemented:
                return result
        self.ops.add(func)
        return func(*args, **kwargs or {})


def decompose(nodes: Iterable[fx.Node]) -> None:
    """Replace each node by its parts. Each distinct call is exported once, as a model."""
    exported: dict[str, ExportedProgram] = {}
    for node in nodes:
        if (key := call_key(node)) not in exported:
            exported[key] = _export(node)
        graphs.replace_results(node, _inline(node, exported[key]))


def _inline(node: fx.Node, parts: ExportedProgram) -> list[fx.Node]:
    inputs = [
        graphs.add_call(node, operator.add, arg, _OFFSET) if _needs_offset(arg) else arg
        for arg in node.all_input_nodes
    ]
    copies = dict(zip(programs.user_inputs(parts), inputs, strict=True))
    for part, entry in programs.stored(parts).items():
        copies[part] = graphs.add_attribute(node, f"{node.name}_scalar", entry.tensor)
    for part in parts.graph.nodes:
        if part.op == "call_function" and part.users:
            args, kwargs = map_arg((part.args, part.kwargs), copies.__getitem__)
            copies[part] = graphs.add_call(node, part.target, *args, **kwargs)
    return [copies[result] for result in graphs.results(parts.graph)]


def _export(node: fx.Node) -> ExportedProgram:
    vals = [
        arg.meta["val"] + _OFFSET if _needs_offset(arg) else arg.meta["val"]
        for arg in node.all_input_nodes
    ]
    examples, dynamic = tuple(map(example, vals)), tuple(map(_dynamic, vals))
    try:
        shapes = (dynamic,) if vals else None
        program = torch.export.export(_Call(node), (examples,), dynamic_shapes=shapes)
        return to_edge(program, compile_config=exir.unchecked()).exported_program()
    except Exception as error:
        raise EtBackendError(
            f"Cannot decompose {graphs.op_name(node)} at {graphs.source_line(node)} "
            f"({summary(error)}). Leave it out of the partitioner's `preserve`, or avoid it."
        ) from error


class _Call(torch.nn.Module):
    def __init__(self, node: fx.Node) -> None:
        super().__init__()

        def call(inputs: tuple[Any, ...]) -> Any:
            given = {
                arg: value - _OFFSET if _needs_offset(arg) else value
                for arg, value in zip(node.all_input_nodes, inputs, strict=True)
            }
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

    return repr((graphs.op_name(node), map_arg((node.args, node.kwargs), describe)))


def _needs_offset(arg: fx.Node) -> bool:
    return isinstance(arg.meta["val"], torch.SymInt) and fakes.may_be_negative(arg.meta["val"])


def _dynamic(val: Any) -> Any:
    if isinstance(val, Tensor):
        return [_dynamic(size) or Dim.STATIC for size in val.shape]
    return Dim.DYNAMIC if isinstance(val, torch.SymInt) and not str(val).isdigit() else None
