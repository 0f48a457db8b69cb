"""Computes ahead of time the masks and tables that follow from static shapes alone."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._ir import constants, costs, graphs, meta, prelude, programs, traits
from etbackend._ir.constants import Constant
from etbackend._ir.meta import Refusals
from etbackend._ir.traits import Trait
from etbackend.legalization.budget import Budget


def fold_tables(program: ExportedProgram, refusals: Refusals, budget: Budget) -> list[meta.Rewrite]:
    """Replace each constant expression that has a refused part, as far as the allowance goes."""
    known, needs_help = _constant_nodes(program, refusals)
    gone, folded = set(), []
    for node in reversed([node for node in known if not known[node].node]):
        readers = [user for user in node.users if user not in gone]
        size = costs.nbytes(node)
        is_wanted = readers and node in needs_help and _is_worth_storing(node, readers)
        if is_wanted and (size <= prelude.SMALL or budget.afford({known[node].recipe: size})):
            folded.append(node)
        if node in folded[-1:] or not readers:
            gone.add(node)
    values: dict[str, Any] = {}
    for node in reversed(folded):
        table = budget.store.hold(known[node], node, f"{graphs.users_call(node)[1]}_table", values)
        table.meta[meta.TABLE] = True
        node.replace_all_uses_with(table)
    return [graphs.rewrite_of(node, "computed ahead of time") for node in refusals if node in gone]


def _constant_nodes(
    program: ExportedProgram, refusals: Refusals
) -> tuple[dict[fx.Node, Constant], set[fx.Node]]:
    """Return the constant nodes that need no weight, and those of them that have a refused part."""
    stored, early = programs.stored(program), prelude.nodes(program)
    known = {node: Constant.stored(entry) for node, entry in stored.items() if node in early}
    needs_help: set[fx.Node] = set()
    for node in graphs.host_nodes(program.graph_module):
        is_excluded = node in refusals and not meta.is_rewritable(refusals[node])
        if not is_excluded and (found := constants.of_node(node, known)):
            known[node] = found
            if node in refusals or not needs_help.isdisjoint(node.all_input_nodes):
                needs_help.add(node)
    return known, needs_help


def _is_worth_storing(node: fx.Node, readers: list[fx.Node]) -> bool:
    """A large one is not if it only repeats itself, or if it only goes into a mask."""
    if not isinstance(node.meta["val"], Tensor) or any(user.op == "output" for user in readers):
        return False
    makes_masks = all(getattr(u.meta.get("val"), "dtype", None) == torch.bool for u in readers)
    is_index = node.meta["val"].dtype in (torch.int64, torch.int32)
    repeats = traits.has(node, Trait.BROADCAST) or graphs.family(node) in ("full", "full_like")
    return costs.nbytes(node) <= prelude.SMALL or not (makes_masks or (repeats and not is_index))
