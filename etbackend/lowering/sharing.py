"""Readies shared tensors: state that several methods use, and weights read in several places."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import fx
from torch.export import ExportedProgram

from etbackend import _compat, _graphs, _programs
from etbackend._compat import OpOverload
from etbackend.errors import OwnershipError
from etbackend.partitioning import copies, ownership, state, validation


def unify_names(programs: Mapping[str, ExportedProgram]) -> None:
    """Give one tensor one name in every method, and different tensors different names.

    ExecuTorch matches the state of different methods by name alone.
    """
    chosen: dict[object, str] = {}
    used: set[str] = set()
    for method, program in programs.items():
        names: dict[str, str] = {}
        claimed: set[object] = set()
        entries = [e for e in _programs.stored(program).values() if e.node.op == "placeholder"]
        for entry in sorted(entries, key=lambda entry: not entry.node.users):
            key: object = _programs.identity(entry.tensor)
            if key in claimed:  # A second name for it within one method stays a second name.
                key = (key, entry.name)
            claimed.add(key)
            if key not in chosen:
                name = entry.name
                while name in used:
                    name = f"{method}.{name}"
                used.add(chosen.setdefault(key, name))
            names[entry.name] = chosen[key]
        _programs.rename(program, names)


def refuse_aliased_state(programs: Iterable[ExportedProgram]) -> None:
    """Look at all the methods, in ATen, while their tensors still share memory."""
    entries = []
    for program in programs:
        written = _written(program.graph)
        entries += [replace(e, mutated=n in written) for n, e in _programs.stored(program).items()]
    if faults := list(dict.fromkeys(validation.aliased_state(entries))):
        raise OwnershipError(faults)


def _written(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes that an in-place operator changes, directly or through views."""
    base: dict[fx.Node, fx.Node] = {}
    written = set()
    for node in graph.nodes:
        if node.args and isinstance(first := node.args[0], fx.Node):
            is_aten = isinstance(node.target, OpOverload)
            alias = _compat.schema(node.target).arguments[0].alias_info if is_aten else None
            if alias or _graphs.is_getitem(node):
                base[node] = base.get(first, first)
            if alias and alias.is_write:
                written.add(base[node])
    return written


def mark_shared_state(programs: Mapping[str, ExportedProgram]) -> None:
    """Mark the buffers that one method changes and another uses, so that no delegate takes them."""
    mutated = {name for program in programs.values() for name in _programs.updates(program)}
    users: dict[str, dict[str, fx.Node]] = defaultdict(dict)
    for method, program in programs.items():
        for node, entry in _programs.stored(program).items():
            if entry.name in mutated and (node.users or entry.mutated):
                users[entry.name][method] = node
    for nodes in users.values():
        for node in nodes.values() if len(nodes) > 1 else ():
            node.meta[_graphs.SHARED_STATE] = True


def separate_updates(program: ExportedProgram) -> None:
    """Keep two buffers from ending on one node, which the signature cannot express."""
    copy_, clone = torch.ops.aten.copy_.default, torch.ops.aten.clone.default
    for write in program.graph.find_nodes(op="call_function", target=copy_):
        source = write.args[1]
        if not isinstance(source, fx.Node):
            continue
        returns = _compat.schema(op).returns if isinstance(op := source.target, OpOverload) else ()
        is_fresh = returns and not returns[0].alias_info
        if not is_fresh or sum(user.target is copy_ for user in source.users) > 1:
            with program.graph.inserting_before(write):
                fresh = program.graph.call_function(clone, (source,))
            fresh.meta.update(write.meta, val=source.meta["val"])
            write.update_arg(1, fresh)
    program.graph_module.recompile()


def copy_unsafe_results(program: ExportedProgram) -> None:
    """Copy each result that merely aliases a stored tensor or an input, or has the wrong layout."""
    unsafe = dict(state.unsafe_results(program))
    targets = {spec.target or node.name: node for node, spec in _programs.inputs(program).items()}
    specs = program.graph_signature.output_specs
    for index, (spec, result) in enumerate(
        zip(specs, _programs.results(program.graph), strict=True)
    ):
        if spec.target or index in unsafe:
            order = copies.dim_order(targets.get(spec.target, result))
            if index in unsafe or order != copies.dim_order(result):
                _copy_result(program.graph, index, order)
    _programs.name_results(program)
    for body in list(_graphs.bodies(program.graph_module))[1:]:
        for index, result in enumerate(_programs.results(body.graph)):
            if getattr(result, "op", None) == "get_attr":  # Control flow cannot return one.
                _copy_result(body.graph, index, copies.dim_order(result))


def _copy_result(graph: fx.Graph, index: int, order: list[int]) -> None:
    results = _programs.results(graph)
    results[index] = copies.insert(results[index], order, before=graph.output_node())
    graph.output_node().args = (tuple(results),)


def split_uncopyable(program: ExportedProgram) -> None:
    """Give each reader its own placeholder where ExecuTorch would fail to do so itself."""
    names, specs = {node.name for node in program.graph.nodes}, _programs.inputs(program)
    for node, entry in _programs.stored(program).items():
        if node in specs and not entry.is_state and ownership.cannot_copy(node, names):
            for reader in list(node.users)[1:]:
                copy = _programs.add_input(program, entry.name, specs[node], first=node)
                copy.meta.update(node.meta)
                reader.replace_input_with(node, copy)
    _programs.name_results(program)


def move_into_branches(program: ExportedProgram) -> bool:
    """Make each weight that a `cond` passes in an attribute of the branches that read it.

    Returns whether there was any.
    """
    moved = False
    weights = {node: e for node, e in _programs.stored(program).items() if not e.is_state}
    for body in _graphs.bodies(program.graph_module):
        for cond in body.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
            operands = list(cond.args[3])
            for branch in dict.fromkeys(map(_graphs.attribute, cond.args[1:3])):
                inputs = branch.graph.find_nodes(op="placeholder")
                start = next(node for node in branch.graph.nodes if node.op != "placeholder")
                for inner, operand in zip(inputs, operands, strict=True):
                    if entry := weights.get(operand):
                        if inner.users:
                            held = _graphs.add_attribute(start, entry.name, entry.tensor)
                            inner.replace_all_uses_with(held)
                            weights[held] = entry
                        branch.graph.erase_node(inner)
            cond.update_arg(3, type(cond.args[3])(op for op in operands if op not in weights))
            moved = moved or any(operand in weights for operand in operands)
    return moved
