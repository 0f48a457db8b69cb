"""Computes ahead of time the masks and tables that follow from static shapes alone."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.node import map_arg

from etbackend._compat import exir
from etbackend._ir import ahead, graphs, meta, programs, tensors
from etbackend.backend.views import is_pure
from etbackend.legalization import costs
from etbackend.legalization.constants import Constant, Constants
from etbackend.legalization.target import Refusals, is_open

_BY_SHAPE = "full_like"  # It reads only the shape of its operand.
_BROADCASTS = ("expand_copy", "repeat", "full", _BY_SHAPE)


def fold_tables(
    program: ExportedProgram, refusals: Refusals, constants: Constants
) -> list[meta.Rewrite]:
    """Replace each constant expression that has a refused part, as far as the allowance goes."""
    stored = programs.stored(program)
    recipes, needs_help = _constant_nodes(program, refusals)
    values: dict[int, Any] = {recipes[n]: e.tensor for n, e in stored.items() if n in recipes}

    def compute(node: fx.Node) -> Tensor:
        for each in [n for n in _ancestors(node) if recipes[n] not in values]:
            values[recipes[each]] = _run(each, lambda arg: values[recipes[arg]])
        return values[recipes[node]]

    gone, folded = set(), {}
    for node in reversed([node for node in recipes if node not in stored]):
        readers = [user for user in node.users if user not in gone]
        key, size = (id(program), recipes[node]), costs.nbytes(node)
        is_wanted = readers and node in needs_help and _is_worth_storing(node, readers)
        if is_wanted and (size <= ahead.SMALL or constants.afford({key: size})):
            name = f"{graphs.users_call(node)[1]}_table"
            folded[node] = constants.make(Constant(key, functools.partial(compute, node), name))
        if node in folded or not readers:
            gone.add(node)
    held: dict[object, fx.Node] = {}
    for node, (name, tensor) in reversed(folded.items()):
        if (node.graph, name) not in held:
            held[node.graph, name] = graphs.add_attribute(node, name, tensor)
            held[node.graph, name].meta[meta.TABLE] = True
        node.replace_all_uses_with(held[node.graph, name])
    return [graphs.rewrite_of(node, "computed ahead of time") for node in refusals if node in gone]


def _constant_nodes(
    program: ExportedProgram, refusals: Refusals
) -> tuple[dict[fx.Node, int], set[fx.Node]]:
    """Number the constant nodes, equal ones alike. Also return those that have a refused part."""
    stored, early = programs.stored(program), ahead.nodes(program)
    numbers: dict[Hashable, int] = {}
    recipes: dict[fx.Node, int] = {}
    needs_help: set[fx.Node] = set()
    for node in graphs.host_nodes(program.graph_module):
        read, is_excluded = _operands(node), node in refusals and not is_open(refusals[node])
        if node in stored and node in early:
            recipes[node] = numbers.setdefault(tensors.identity(stored[node].tensor), len(numbers))
        elif all(arg in recipes for arg in read) and not is_excluded and is_pure(node):
            args = map_arg((node.args, node.kwargs), lambda arg: ("of", recipes.get(arg)))
            key = node.target, repr((args, node.meta["val"]))
            recipes[node] = numbers.setdefault(key, len(numbers))
            if node in refusals or not needs_help.isdisjoint(read):
                needs_help.add(node)
    return recipes, needs_help


def _is_worth_storing(node: fx.Node, readers: list[fx.Node]) -> bool:
    """A large one is not if it only repeats itself, or if it only goes into a mask."""
    if not isinstance(node.meta["val"], Tensor) or any(user.op == "output" for user in readers):
        return False
    makes_masks = all(getattr(u.meta.get("val"), "dtype", None) == torch.bool for u in readers)
    is_index = node.meta["val"].dtype in (torch.int64, torch.int32)
    is_wasteful = makes_masks or (graphs.family(node) in _BROADCASTS and not is_index)
    return costs.nbytes(node) <= ahead.SMALL or not is_wasteful


def _operands(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes[graphs.family(node) == _BY_SHAPE :]


def _ancestors(node: fx.Node) -> list[fx.Node]:
    found, pending = {node}, [node]
    while pending:
        new = set(_operands(pending.pop())) - found
        found |= new
        pending += new
    return sorted(found)


def _run(node: fx.Node, value: Any) -> Any:
    val = node.meta["val"]
    if graphs.family(node) == _BY_SHAPE:
        return torch.full(val.shape, node.args[1], dtype=val.dtype)  # type: ignore[arg-type]
    if "empty" in graphs.family(node):  # So that the file's bytes do not vary.
        return torch.zeros(val.shape, dtype=val.dtype)
    args, kwargs = map_arg((node.args, node.kwargs), value)
    with torch.no_grad():
        return exir.unwrap(node.target)(*args, **kwargs)
