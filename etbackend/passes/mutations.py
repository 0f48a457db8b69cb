"""The passes that keep a mutated tensor's values right, within a call and from one to the next."""

from collections.abc import Sequence

import torch
from torch import fx
from torch.export import ExportedProgram

from etbackend import _compat
from etbackend._ir import graphs, meta, mutation, programs, tensors
from etbackend.backend.views import dim_order
from etbackend.passes.runner import Method

_SMALL = 4096  # Bytes: a counter or a hidden state, but not a cache.


def separate_updates(program: ExportedProgram) -> None:
    """Keep two buffers from ending on one node, which the signature cannot express."""
    copy_, clone = torch.ops.aten.copy_.default, torch.ops.aten.clone.default
    for write in program.graph.find_nodes(op="call_function", target=copy_):
        source = write.args[1]
        if not isinstance(source, fx.Node):
            continue
        op = source.target
        returns = _compat.schema(op).returns if isinstance(op, _compat.OpOverload) else ()
        is_fresh = returns and not returns[0].alias_info
        if not is_fresh or sum(user.target is copy_ for user in source.users) > 1:
            with program.graph.inserting_before(write):
                fresh = program.graph.call_function(clone, (source,))
            fresh.meta["val"] = source.meta["val"]
            write.update_arg(1, fresh)


def mark_shared_state(methods: Sequence[Method]) -> None:
    """Mark the buffers that one method changes and another uses, so that no delegate takes them."""
    stored = {method.name: programs.stored(method.program).values() for method in methods}
    used = {method: {e.name: e for e in entries if e.is_used} for method, entries in stored.items()}
    shared = mutation.shared_state(used, {m.name: programs.updates(m.program) for m in methods})
    for entries in used.values():
        for name in entries.keys() & shared.keys():
            entries[name].node.meta[meta.SHARED_STATE] = True


def copy_unsafe_results(program: ExportedProgram) -> None:
    """Copy each result that merely aliases a stored tensor or an input, or has the wrong layout."""
    unsafe = dict(mutation.unsafe_results(program))
    targets = {spec.target or node.name: node for node, spec in programs.inputs(program).items()}
    for index, (spec, result) in enumerate(programs.outputs(program)):
        if spec.target or index in unsafe:  # An optimizer also wants a gradient laid out alike.
            like = targets[spec.target] if spec.target else result
            order = dim_order(like.meta["val"])
            if index in unsafe or order != dim_order(result.meta["val"]):
                _copy_result(program.graph, index, order)
    for body in list(graphs.bodies(program.graph_module))[1:]:
        for index, result in enumerate(graphs.results(body.graph)):
            if getattr(result, "op", None) == "get_attr":  # Control flow cannot return one.
                _copy_result(body.graph, index, dim_order(result.meta["val"]))


def _copy_result(graph: fx.Graph, index: int, order: tuple[int, ...]) -> None:
    results = graphs.results(graph)
    results[index] = graphs.add_copy(graph.output_node(), results[index], order)
    graph.output_node().args = (tuple(results),)


def protect_old_values(program: ExportedProgram) -> None:
    """Give a mutating custom operator a copy, if the tensor's old value is needed after it.

    ExecuTorch makes the operator in-place whoever else reads the tensor, even if it is a constant.
    """
    targets = {spec.target for spec in program.graph_signature.output_specs}
    inputs = programs.inputs(program).items()
    changeable = {node for node, spec in inputs if (spec.target or node.name) in targets}
    for node in list(graphs.host_nodes(program.graph_module)):
        for tensor in mutation.overwritten(node):
            owner = mutation.memory_owner(tensor)
            is_fixed = owner.op != "call_function" and owner not in changeable
            if is_fixed or any(reader > node for reader in mutation.readers(tensor)):
                _change_a_copy(node, tensor)


def _change_a_copy(node: fx.Node, tensor: fx.Node) -> None:
    node.replace_input_with(tensor, graphs.add_copy(node, tensor, dim_order(tensor.meta["val"])))


def keep_initial_values(program: ExportedProgram) -> None:
    """Have the file carry each state's initial value, unless zeroed memory is to stand for it.

    That is so for large zeros, and for those that methods share: loading one method would reset
    what another has written. A user's own request to keep a value holds.
    """
    for node, entry in programs.stored(program).items():
        if entry.is_state and node.meta.get(meta.KEEP_INITIAL_VALUE) is not True:
            is_cheap = entry.tensor.nbytes <= _SMALL and meta.SHARED_STATE not in node.meta
            keep = is_cheap or not tensors.is_blank(entry.tensor)
            node.meta[meta.KEEP_INITIAL_VALUE] = meta.KEPT_BY_US if keep else False
