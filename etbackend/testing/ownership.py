"""Judges a lowered program from outside, without asking etbackend's own validator."""

import operator
from collections.abc import Iterator, Mapping, Set
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import exir, pytree


def delegates(program: ExportedProgram) -> list[ExportedProgram]:
    calls = [n for n in _host_nodes(program.graph_module) if n.target is executorch_call_delegate]
    return [_attribute(call.args[0]).original_module for call in calls]


def host_operators(program: ExportedProgram) -> tuple[str, ...]:
    plumbing = (executorch_call_delegate, operator.getitem)
    nodes = (node for node in _host_nodes(program.graph_module) if node.op == "call_function")
    return tuple(sorted({_name(node) for node in nodes if node.target not in plumbing}))


def unowned(lowered: ExportedProgram) -> Iterator[str]:
    """Find the tensor attributes that only delegates read, but that stayed outside them."""
    for node in _host_nodes(lowered.graph_module):
        is_tensor = node.op == "get_attr" and isinstance(_attribute(node), Tensor)
        if is_tensor and all(user.target is executorch_call_delegate for user in node.users):
            yield f"get_attr {node.target} is left unowned"


def passed_in(
    lowered: ExportedProgram, source: ExportedProgram, into_branches: bool
) -> Iterator[str]:
    """Find the read-only tensors that a delegate gets at run time, and could have owned."""
    excused = _cannot_be_copied(source)
    for node, name, value in _read_only(lowered):
        readers = _readers(node, into_branches)
        fed = any(reader.target is executorch_call_delegate for reader in readers)
        if fed and _raw_bytes(value) not in excused:
            yield f"{name} is passed to a delegate instead of being owned by it"


def needless(lowered: ExportedProgram, excluded: Set[str]) -> Iterator[str]:
    """Find the delegates that compute nothing, and the excluded operators inside any."""
    for delegate in delegates(lowered):
        if all(map(_changes_nothing, delegate.graph.nodes)):
            yield "a delegate changes nothing"
        for name in sorted(excluded & set(map(_name, delegate.graph.nodes))):
            yield f"{name} was delegated, though it is excluded"


def repeats(pte: bytes, source: ExportedProgram, on_host: Set[bytes]) -> Iterator[str]:
    """A tensor may be stored once for all delegates, and once more if the host reads it."""
    for data, name in _distinctive_tensors(source).items():
        if (count := pte.count(data)) > (2 if data in on_host else 1):
            yield f"{name} is stored {count} times. Keep weights out of the blob with Graph.store()"


def host_tensors(lowered: ExportedProgram) -> set[bytes]:
    """Return the read-only tensors that the host reads, in control-flow branches too."""
    held = [_attribute(n) for n in _host_nodes(lowered.graph_module) if n.op == "get_attr"]
    held += [value for node, _, value in _read_only(lowered) if node.users]
    return {_raw_bytes(value) for value in held if isinstance(value, Tensor)}


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def _attribute(node: Any) -> Any:
    return operator.attrgetter(node.target)(node.graph.owning_module)


def _host_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Yield the nodes outside delegates, those in control-flow branches included."""
    for node in module.graph.nodes:
        yield node
        if node.op == "get_attr" and isinstance(branch := _attribute(node), fx.GraphModule):
            yield from _host_nodes(branch)


def _readers(node: fx.Node, into_branches: bool) -> Iterator[fx.Node]:
    for user in node.users:
        args: Any = user.args
        if into_branches and user.target is torch.ops.higher_order.cond and node in args[3]:
            for branch in args[1:3]:
                inputs = _attribute(branch).graph.find_nodes(op="placeholder")
                yield from _readers(inputs[args[3].index(node)], into_branches)
        else:
            yield user


def _read_only(program: ExportedProgram) -> Iterator[tuple[fx.Node, str, Tensor]]:
    """Yield the placeholder, name and value of each stored tensor that is never written."""
    signature = program.graph_signature
    values: Mapping[str, Any] = {**program.state_dict, **program.constants}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        if spec.target and spec.target not in signature.buffers_to_mutate.values():
            yield node, spec.target, values[spec.target]


def _raw_bytes(tensor: Tensor) -> bytes:
    flat = tensor.detach().flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def _changes_nothing(node: Any) -> bool:
    name = _name(node)
    if name == "aten.view_copy.default":
        return str(node.meta["val"].shape) == str(node.args[0].meta["val"].shape)
    return node.op != "call_function" or "clone" in name or "alias" in name


def _distinctive_tensors(source: ExportedProgram) -> dict[bytes, str]:
    """Return the stored tensors whose bytes cannot turn up in a file by chance."""
    return {
        _raw_bytes(value): name
        for _, name, value in _read_only(source)
        if value.is_floating_point() and value.nbytes >= 16 and len(value.unique()) > 3
    }


def _cannot_be_copied(source: ExportedProgram) -> set[bytes]:
    """Return the tensors that ExecuTorch fails to copy per partition, which the host may keep."""
    names = {node.name for node in source.graph.nodes}
    excused = set()
    for node, _, value in _read_only(source):
        lists = [arg for user in node.users for arg in user.args if isinstance(arg, list | tuple)]
        in_list = any(leaf is node for leaf in pytree.tree_leaves(lists))
        missed = in_list and len(node.users) > 1 and not exir.COPIES_INTO_LISTS
        if missed or f"{node.name}_copy_0" in names:
            excused.add(_raw_bytes(value))
    return excused
