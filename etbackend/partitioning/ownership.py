"""Decides who owns each stored tensor, once the operators are in partitions."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, meta, programs
from etbackend._ir.meta import Owner


def assign_owners(
    program: ExportedProgram,
    tags: Mapping[fx.Node, str],
    *,
    keep_shared_on_host: bool,
    ownable_state: Collection[fx.Node],
) -> dict[fx.Node, Owner]:
    """Return the owner of every stored tensor.

    Args:
        tags: The partition of each delegated operator and `getitem`.
        ownable_state: The mutated buffers that the backend is able to keep.
    """
    stored, updates = programs.stored(program), programs.updates(program)
    names = {node.name for node in program.graph.nodes}
    places: dict[str, set[str | None]] = defaultdict(set)
    for node, entry in stored.items():
        places[entry.name].update(tags.get(reader) for reader in node.users)

    def decide(node: fx.Node, entry: programs.Stored) -> Owner:
        if meta.SHARED_STATE in node.meta:
            return Owner(reason="it is state that several methods share")
        if entry.is_trained:
            return Owner(reason="an optimizer changes it")
        if entry.mutated and node not in ownable_state:
            return Owner(reason="it is state")
        if entry.mutated:
            return _state_owner(node, updates[entry.name], updates.values(), tags)
        readers = [tags.get(reader) for reader in node.users]
        if not any(readers):
            return Owner()
        if keep_shared_on_host and len(places[entry.name]) > 1:
            return Owner(reason="it is shared, and keep_shared_on_host is set")
        needs_executorchs_copy = len(set(readers)) > 1 and node.graph is program.graph
        if needs_executorchs_copy and (reason := programs.why_uncopyable(node, names)):
            return Owner(reason=f"it is shared, and {reason}; etbackend.lower() has no such limit")
        return Owner(tag=next(filter(None, readers)))  # The other readers get copies.

    return {node: decide(node, entry) for node, entry in stored.items()}


def _state_owner(
    old: fx.Node, new: fx.Node, updates: Collection[fx.Node], tags: Mapping[fx.Node, str]
) -> Owner:
    if graphs.results(new.graph).count(new) > 1:
        return Owner(reason="it is state whose new value is also returned")
    involved = (*old.users, new, *(user for user in new.users if user.op != "output"))
    places = {tags.get(node) for node in involved}
    if len(places) > 1 or None in places or not old.users:
        return Owner(reason="it is state that is not read and written by one partition alone")
    members = {node for node, tag in tags.items() if tag == tags[new]}
    # A delegate with no result is dead code to ExecuTorch.
    if all(node in updates for node in members if not members.issuperset(node.users)):
        return Owner(reason="it is state in a partition that has no other result")
    return Owner(tag=tags[new])
