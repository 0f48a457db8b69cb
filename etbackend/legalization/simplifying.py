"""The rewrites that cannot hurt, whoever runs the result. They come before the search."""

from collections.abc import Collection

from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import graphs, meta
from etbackend.backend.operators import bind_node
from etbackend.legalization import editing, matching
from etbackend.legalization.answers import Blocked, Solution
from etbackend.legalization.calls import Call
from etbackend.legalization.constants import Constants, Weight, facts_of
from etbackend.legalization.searches import Searches
from etbackend.legalization.target import Refusals, Target, is_open
from etbackend.legalization.writing import Writer
from etbackend.rewrites import idioms


def drop_idle(program: ExportedProgram, refusals: Refusals) -> list[meta.Rewrite]:
    """Remove the refused copies that do nothing."""
    editor, records = editing.Editor(program.graph_module), []
    for node in graphs.operators(program.graph_module):
        if not is_open(refusals.get(node)) or not node.all_input_nodes:
            continue
        op, source = exir.unwrap(node.target), node.all_input_nodes[0]
        is_idle = editing.is_idle(op, bind_node(node), node.meta["val"])
        if is_idle and editing.can_bypass(node, source):
            records.append(graphs.rewrite_of(node, "removed, since it changes nothing"))
            editor.swap(node, source)
            node.graph.erase_node(node)
    editor.finish()
    return records


def absorb(
    program: ExportedProgram,
    refusals: Refusals,
    searches: Searches,
    constants: Constants,
    own: Collection[Weight],
    target: Target,
) -> list[meta.Rewrite]:
    """Merge a refused pad or batch norm into its layer, so that patterns can see past it.

    A batch norm that the backend takes is merged too, if it would need transposes or rounding.
    """
    facts, writer = facts_of(program, own, 0), Writer(program, constants)
    refusals, records = dict(refusals), []
    for node in graphs.operators(program.graph_module):
        for match in matching.matches(node, idioms.ABSORBED):
            last, first = match.nodes
            layer, other = (last, first) if graphs.family(last) == "convolution" else (first, last)
            kind = graphs.family(layer)
            is_refused = layer in refusals
            is_excluded = is_refused and not is_open(refusals[layer])
            is_moved = target.layout is not None and kind == "convolution"
            is_in_the_way = other is last and (is_moved or meta.is_to_be_quantized(first))
            is_wanted = is_open(refusals.get(other)) or (is_in_the_way and other not in refusals)
            is_excluded |= bool(meta.why_in_float(other)) and not meta.why_in_float(layer)
            if is_excluded or not is_wanted or len(first.users) > 1:
                continue
            call, rule = Call.of(node, facts, match.arguments), match.idiom.rule
            search = searches.at(layer)
            body = search.body(call, rule)
            if isinstance(body, Blocked):
                continue
            if not is_refused:
                answer = search.solve(call, layer, rule)
                if isinstance(answer, Blocked) or (answer.parts and not target.is_on):
                    continue  # The backend takes the layer only as it is.
            records.append(graphs.rewrite_of(other, f"folded into its {kind}"))
            (merged,) = writer.replace(node, call.operands, Solution(rule, body)).parts
            merged.meta = layer.meta | {"val": merged.meta["val"]}
            meta.merge_handles(merged, [other])
            if is_refused:
                refusals[merged] = refusals[layer]
    writer.finish()
    return records
