"""The rewrites that cannot hurt, whoever runs the result. They come before the search."""

from collections.abc import Collection

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import editing, graphs, meta, programs, traits, watching
from etbackend._ir.meta import Refusals, is_rewritable
from etbackend.legalization import idiom_matching, tables
from etbackend.legalization.answers import Blocked, Solution
from etbackend.legalization.budget import Budget, Weight, facts_of
from etbackend.legalization.calls import Call
from etbackend.legalization.cancel import cancel, worklist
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
    records = _drop_idle(program, refusals)
    if target.rewriting.is_enabled:
        records += tables.fold_tables(program, refusals, budget)
    editing.sweep(program.graph_module)
    records += _absorb_into_layers(refusals, searches, budget, own)
    if records:
        work = worklist(program, target, budget.store)
        work.folds_weights = False
        cancel(work, target)
    programs.drop_unread_tensors(program)
    programs.restore_invariants(program)
    log(program, target, records)
    watching.show("fit_to_target.simplify", {target.name: program.graph_module})


def log(program: ExportedProgram, target: Target, records: list[meta.Rewrite]) -> None:
    """Add to a target's log, for `explain`. An operator of which a part is left has not gone."""
    left = set(map(graphs.users_call, graphs.operators(program.graph_module)))
    new = [each for each in records if each.into or (each.operator, each.node) not in left]
    logs = meta.rewrites(program.graph_module)
    meta.set_rewrites(program.graph_module, logs | {target.name: logs.get(target.name, []) + new})


def _drop_idle(program: ExportedProgram, refusals: Refusals) -> list[meta.Rewrite]:
    """Remove the refused copies that do nothing."""
    editor, records = editing.Editor(program.graph_module), []
    for node in graphs.operators(program.graph_module):
        is_in_the_way = is_rewritable(refusals.get(node)) and traits.is_idle(node)
        if is_in_the_way and editing.can_bypass(node, node.all_input_nodes[0]):
            records.append(graphs.rewrite_of(node, "removed, since it changes nothing"))
            editor.swap(node, node.all_input_nodes[0])
            node.graph.erase_node(node)
    editor.finish()
    return records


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
    writer.finish()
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
