"""The rewrites that cannot hurt, whoever runs the result. They come before the search."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend import _compat
from etbackend._ir import (
    constants,
    costs,
    editing,
    graphs,
    meta,
    prelude,
    programs,
    quantization,
    traits,
    watching,
)
from etbackend._ir.constants import Constant
from etbackend._ir.meta import Refusals, is_rewritable
from etbackend._ir.traits import Trait
from etbackend.legalization import attention, dynamic_scores, folding, idiom_matching, sharing
from etbackend.legalization.answers import Blocked, Solution
from etbackend.legalization.budget import Budget, Weight, facts_of
from etbackend.legalization.calls import Call
from etbackend.legalization.cancel import Canceller
from etbackend.legalization.search import Search
from etbackend.legalization.searches import Searches
from etbackend.legalization.writing import Writer
from etbackend.rewrites import idioms
from etbackend.rewrites.rule import Rule
from etbackend.target import Target


def simplify(searches: Searches, budget: Budget, own: Collection[Weight]) -> None:
    """Edit the searches' program in place. Only the weights in `own` may be replaced."""
    program, target = searches.program, searches.target
    refusals = target.refusals(program)
    records = _drop_idle(program, lambda node: is_rewritable(refusals.get(node)))
    if target.rewriting.is_enabled:
        records += _fold_tables(program, refusals, budget)
    editing.sweep(program.graph_module)
    if target.rewriting.is_weighed:
        records += _fold_weights(program, refusals, budget) if own else []
        records += attention.use_plain_softmax(program, refusals)
        records += dynamic_scores.keep_heads_in_the_batch(program, refusals)
        if records:
            _drop_idle(program, _is_in_float)
            sharing.share_equal_calls(program)
    records += _absorb_into_layers(refusals, searches, budget, own)
    if records:
        work = Canceller(program, target, budget.store)
        work.folds_weights = False
        work.cancel()
    end_step("simplify", program, target)
    log(program, target, records)


def end_step(step: str, program: ExportedProgram, target: Target) -> None:
    programs.drop_unread_tensors(program)
    programs.restore_invariants(program)
    watching.show(f"fit_to_target.{step}", {target.name: program.graph_module})


def log(program: ExportedProgram, target: Target, records: list[meta.Rewrite]) -> None:
    """Add to a target's log, for `explain`. An operator of which a part is left has not gone."""
    left = set(map(graphs.users_call, graphs.operators(program.graph_module)))
    new = [each for each in records if each.into or (each.operator, each.node) not in left]
    logs = meta.rewrites(program.graph_module)
    meta.set_rewrites(program.graph_module, logs | {target.name: logs.get(target.name, []) + new})


def _drop_idle(program: ExportedProgram, may_go: Callable[[fx.Node], bool]) -> list[meta.Rewrite]:
    """Remove copies that do nothing."""
    editor, records = editing.Editor(program.graph_module), []
    for node in graphs.operators(program.graph_module):
        is_in_the_way = may_go(node) and traits.is_idle(node)
        if is_in_the_way and editing.can_bypass(node, node.all_input_nodes[0]):
            records.append(graphs.rewrite_of(node, "removed, since it changes nothing"))
            editor.swap(node, node.all_input_nodes[0])
            node.graph.erase_node(node)
    editor.finish()
    return records


def _is_in_float(node: fx.Node) -> bool:
    """Without a copy between them, a dequantize and a quantize may compile to more than with it."""
    return not any(map(quantization.is_conversion, (*node.all_input_nodes, *node.users)))


def _absorb_into_layers(
    refusals: Refusals, searches: Searches, budget: Budget, own: Collection[Weight]
) -> list[meta.Rewrite]:
    """Merge a pad into the layer after it, and a batch norm into the one before it."""
    program, target = searches.program, searches.target
    facts, writer = facts_of(program, own, 0), Writer(program, budget.store)
    refusals, records = dict(refusals), []
    for node in graphs.operators(program.graph_module):
        for match in idiom_matching.matches(node, idioms.ABSORBED):
            second, first = match.nodes
            layer, other = (second, first) if traits.roles(second) else (first, second)
            if len(first.users) > 1 or _must_stay_apart(layer, other, refusals):
                continue
            if not _is_in_the_way(other, layer, refusals, target):
                continue
            call, search = Call.of(node, facts, match.arguments), searches.at(layer)
            body = search.body(call, rule := match.idiom.rule)
            if isinstance(body, Blocked):
                continue
            if layer not in refusals and not _is_still_taken(call, layer, rule, search, target):
                continue
            records.append(graphs.rewrite_of(other, f"folded into its {graphs.family(layer)}"))
            (merged,) = writer.replace(node, call.operands, Solution(rule, body)).parts
            merged.meta = layer.meta | {"val": merged.meta["val"]}
            meta.merge_handles(merged, [other])
            if layer in refusals:
                refusals[merged] = refusals[layer]
    writer.editor.finish()
    return records


def _must_stay_apart(layer: fx.Node, other: fx.Node, refusals: Refusals) -> bool:
    """Whether the user has ruled out the layer, or has left only the other operator in float."""
    is_excluded = layer in refusals and not is_rewritable(refusals[layer])
    return is_excluded or bool(meta.why_in_float(other) and not meta.why_in_float(layer))


def _is_in_the_way(other: fx.Node, layer: fx.Node, refusals: Refusals, target: Target) -> bool:
    """Whether it is refused, or is a batch norm that would need transposes or rounding."""
    if other in refusals:
        return is_rewritable(refusals[other])
    needs_a_form = any(form.requires(graphs.op_name(layer)) for form in target.forms)
    return other > layer and (needs_a_form or meta.TO_QUANTIZE.is_on(layer))


def _is_still_taken(call: Call, layer: fx.Node, rule: Rule, search: Search, target: Target) -> bool:
    """Whether the target takes the merged layer, as it is or after rewrites that it allows."""
    answer = search.solve(call, layer, rule)
    return isinstance(answer, Solution) and (target.rewriting.is_enabled or not answer.parts)


def _fold_tables(
    program: ExportedProgram, refusals: Refusals, budget: Budget
) -> list[meta.Rewrite]:
    """Replace each constant expression that has a refused part, as far as the allowance goes."""
    known, needs_help = _constant_nodes(program, refusals)
    gone, folded = set(), []
    for node in reversed([node for node in known if not known[node].node]):
        readers = [user for user in node.users if user not in gone]
        size = costs.nbytes(node)
        is_wanted = readers and node in needs_help and _is_worth_storing(node, readers)
        new: dict[object, int] = {known[node].recipe: size}
        if is_wanted and (size <= prelude.SMALL or budget.afford(new, is_table=True)):
            folded.append(node)
        if node in folded[-1:] or not readers:
            gone.add(node)
    values: dict[str, Any] = {}
    for node in reversed(folded):
        table = budget.store.hold(known[node], node, f"{graphs.users_call(node)[1]}_table", values)
        table.meta[meta.PRECOMPUTED] = True
        node.replace_all_uses_with(table)
    return [graphs.rewrite_of(node, "computed ahead of time") for node in refusals if node in gone]


def _fold_weights(
    program: ExportedProgram, refusals: Refusals, budget: Budget
) -> list[meta.Rewrite]:
    """Fold what the tables have made constant, such as resized position embeddings."""
    programs.restore_invariants(program)
    shared, stored = budget.held_outside(program), constants.stored_in(program)
    private = {node: each for node, each in stored.items() if shared.isdisjoint(each.sources)}
    kept = folding.leading_into_products(program)
    known = folding.constant_nodes(program, private, kept, counts_unread=False)
    records = {n: graphs.rewrite_of(n, "computed ahead of time") for n in known if n in refusals}
    folding.fold(known, budget.store)
    return [record for node, record in records.items() if _compat.is_erased(node)]


def _constant_nodes(
    program: ExportedProgram, refusals: Refusals
) -> tuple[dict[fx.Node, Constant], set[fx.Node]]:
    """Return the constant nodes that need no weight, and those of them that have a refused part."""
    early = prelude.nodes(program)
    known = {node: each for node, each in constants.stored_in(program).items() if node in early}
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
