"""Readies shared tensors: state that several methods use, and weights read in several places."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import fx
from torch.export import ExportedProgram

from etbackend import _compat, _graphs, _programs
from etbackend._compat import OpOverload, exir
from etbackend.backend.views import describe
from etbackend.partitioning import ownership, state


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
    """Put a copy between a result and the buffer or input that it merely aliases."""
    output, results = program.graph.output_node(), _programs.results(program.graph)
    clone = exir.edge_ops.dim_order_ops._clone_dim_order.default
    for index, _ in list(state.unsafe_results(program)):
        val = results[index].meta["val"]
        options = {"dim_order": list(describe("", val).dim_order)}
        with program.graph.inserting_before(output):
            results[index] = program.graph.call_function(clone, (results[index],), options)
        with exir.faking(program.graph):
            results[index].meta["val"] = val.clone()
    output.args = (tuple(results),)
    _programs.name_results(program)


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
