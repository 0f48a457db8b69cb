"""Decides who owns each stored tensor, once the operators have their tags."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from etbackend import _graphs, _programs
from etbackend._compat import exir, pytree
from etbackend._programs import Stored


@dataclass(frozen=True)
class Owner:
    """A partition's tag, or else why the tensor stays with the host."""

    tag: str | None = None
    reason: str = ""


def register_strays(program: ExportedProgram) -> None:
    """Make buffers of plain tensors, and of mutated parameters, which ExecuTorch never updates."""
    updates = _programs.updates(program)
    for node, spec in _programs.inputs(program).items():
        # ExecuTorch loses a copy from a buffer into state, but not one from a plain tensor.
        if spec.kind == InputKind.CONSTANT_TENSOR and node not in updates.values():
            spec.kind, spec.persistent = InputKind.BUFFER, False
        elif spec.kind == InputKind.PARAMETER and spec.target in updates:
            spec.kind, spec.persistent = InputKind.BUFFER, True
        # State that was computed from a parameter requires grad, and then cannot be written back.
        if spec.target in updates and node.meta["val"].requires_grad:
            node.meta["val"] = node.meta["val"].detach()
    for result in program.graph_signature.output_specs:
        if result.kind == OutputKind.PARAMETER_MUTATION:
            result.kind = OutputKind.BUFFER_MUTATION
    for name, value in program.constants.items():
        if isinstance(value, Tensor) and value.requires_grad:
            program.constants[name] = value.detach()


def plan(
    program: ExportedProgram,
    tags: Mapping[fx.Node, str],
    *,
    keep_shared_on_host: bool,
    may_own: Collection[fx.Node] | bool,
) -> dict[fx.Node, Owner]:
    """Return the owner of every stored tensor.

    Args:
        tags: The partition of each delegated operator and `getitem`.
        may_own: The mutated buffers that the backend is able to keep, or True for all of them.
    """
    stored = _programs.stored(program)
    places: dict[str, set[str | None]] = defaultdict(set)
    for node, entry in stored.items():
        places[entry.name].update(tags.get(reader) for reader in node.users)
    names = {node.name for node in program.graph.nodes}
    updates = _programs.updates(program)

    def decide(node: fx.Node, entry: Stored) -> Owner:
        if entry.is_state:
            allowed = may_own if isinstance(may_own, bool) else node in may_own
            return _state_owner(entry, updates, tags, allowed)
        readers = [tags.get(reader) for reader in node.users]
        if not any(readers):
            return Owner()
        if keep_shared_on_host and len(places[entry.name]) > 1:
            return Owner(reason="it is shared, and keep_shared_on_host is set")
        if len(set(readers)) > 1 and (reason := cannot_copy(node, names)):
            return Owner(reason=f"it is shared, and {reason}; etbackend.lower() has no such limit")
        return Owner(tag=next(filter(None, readers)))  # ExecuTorch copies it for the others.

    return {node: decide(node, entry) for node, entry in stored.items()}


def cannot_copy(node: fx.Node, names: Collection[str]) -> str | None:
    """Return why ExecuTorch would fail to give each partition its own copy of a tensor."""
    if node.op == "get_attr":
        return "ExecuTorch cannot copy a tensor that a pass left as an attribute"
    if any(f"{node.name}_copy_{index}" in names for index in range(len(node.users) - 1)):
        return "another tensor has the name that ExecuTorch would give its copy"
    for reader in () if exir.COPIES_INTO_LISTS else sorted(node.users)[1:]:
        nested = [a for a in (*reader.args, *reader.kwargs.values()) if isinstance(a, list | tuple)]
        if any(leaf is node for leaf in pytree.tree_leaves(nested)):
            return f"ExecuTorch {exir.VERSION} cannot copy a tensor that is in a list or returned"
    return None


def _state_owner(
    entry: Stored, updates: Mapping[str, fx.Node], tags: Mapping[fx.Node, str], allowed: bool
) -> Owner:
    if _graphs.SHARED_STATE in entry.node.meta:
        return Owner(reason="it is state that several methods share")
    if not allowed:
        return Owner(reason="it is state")
    new = updates[entry.name]
    if _programs.results(new.graph).count(new) > 1:
        return Owner(reason="it is state whose new value is also returned")
    involved = (*entry.node.users, new, *(user for user in new.users if user.op != "output"))
    places = {tags.get(node) for node in involved}
    if len(places) > 1 or None in places or not entry.node.users:
        return Owner(reason="it is state that is not read and written by one partition alone")
    # A delegate with no result is dead code to ExecuTorch.
    if all(result in updates.values() for result in _leaving(tags[new], tags)):
        return Owner(reason="it is state in a partition that has no other result")
    return Owner(tag=tags[new])


def _leaving(tag: str, tags: Mapping[fx.Node, str]) -> Iterator[fx.Node]:
    for node, own in tags.items():
        if own == tag and any(tags.get(user) != tag for user in node.users):
            yield node


def write(program: ExportedProgram, owners: Mapping[fx.Node, Owner], partitioner: str) -> None:
    """Record a plan in the nodes' metadata."""
    for node, entry in _programs.stored(program).items():
        owner = owners[node]
        for key in (_graphs.TAG, _graphs.MEANT_FOR):
            node.meta.pop(key, None)
        if owner.tag:
            node.meta.update({_graphs.TAG: owner.tag, _graphs.MEANT_FOR: partitioner})
        elif owner.reason:
            node.meta[_graphs.HOST_REASON] = owner.reason
        if entry.is_state:
            node.meta[_graphs.KEEP_INITIAL_VALUE] = True
