"""The rewrites that cannot hurt, whoever runs the result. They come before the search."""

from collections.abc import Collection

import torch
from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import graphs, meta
from etbackend.backend.operators import bind
from etbackend.legalization import editing, matching
from etbackend.legalization.calls import Call
from etbackend.legalization.constants import Constants, Weight, facts_of
from etbackend.legalization.search import Blocked, Search, Solution
from etbackend.legalization.target import Refusals, is_open
from etbackend.legalization.writing import Writer
from etbackend.rewrites import idioms


def drop_idle(program: ExportedProgram, refusals: Refusals) -> list[meta.Rewrite]:
    """Remove the refused copies that do nothing, and expansions that their readers would do."""
    editor, records = editing.Editor(program.graph_module), []
    for node in graphs.operators(program.graph_module):
        if not is_open(refusals.get(node)) or not node.all_input_nodes:
            continue
        op, source = exir.unwrap(node.target), node.all_input_nodes[0]
        is_idle = editing.is_idle(op, bind(op, node.args, node.kwargs), node.meta["val"])
        if is_idle and not any(editing.needs_copy(user, node, source) for user in node.users):
            records.append(graphs.rewrite_of(node, "removed, since it changes nothing"))
            editor.swap(node, source)
            node.graph.erase_node(node)
        elif graphs.family(node) == "expand_copy" and _readers_broadcast(node, refusals):
            records.append(graphs.rewrite_of(node, "removed, since its readers broadcast"))
            editor.swap(node, source)
            node.graph.erase_node(node)
    editor.finish()
    return records


def _readers_broadcast(expand: fx.Node, refusals: Refusals) -> bool:
    """Whether each reader is elementwise, and has another operand of the full shape."""
    val, source = expand.meta["val"], expand.all_input_nodes[0].meta["val"]

    def broadcasts(reader: fx.Node) -> bool:
        others = [each.meta["val"] for each in reader.all_input_nodes if each is not expand]
        is_elementwise = torch.Tag.pointwise in getattr(exir.unwrap(reader.target), "tags", ())
        kinds = {(str(x.shape), x.dtype) for x in others if isinstance(x, torch.Tensor)}
        return is_elementwise and (str(val.shape), val.dtype) in kinds

    return source.dim() > 0 and all(map(broadcasts, expand.users))


def absorb(
    program: ExportedProgram,
    refusals: Refusals,
    search: Search,
    constants: Constants,
    own: Collection[Weight],
) -> list[meta.Rewrite]:
    """Merge a refused pad or batch norm into its convolution, so that patterns can see past it."""
    facts, writer = facts_of(program, own, 0), Writer(program, constants)
    refusals, records = dict(refusals), []
    for node in graphs.operators(program.graph_module):
        for match in matching.matches(node, idioms.ABSORBED):
            convolution, other = sorted(
                match.nodes, key=lambda n: graphs.family(n) != "convolution"
            )
            is_excluded = convolution in refusals and not is_open(refusals[convolution])
            readers = [user for user in match.nodes[1].users if user.users]
            if is_excluded or not is_open(refusals.get(other)) or len(readers) > 1:
                continue
            call, rule = Call.of(node, facts, match.arguments), match.idiom.rule
            body = search.body(call, rule)
            if isinstance(body, Blocked):
                continue
            if convolution in refusals or isinstance(
                search.solve(call, convolution, rule), Solution
            ):
                records.append(graphs.rewrite_of(other, "folded into its convolution"))
                node.meta = convolution.meta | {"val": node.meta["val"]}
                (merged,) = writer.replace(node, call.operands, Solution(rule, body)).parts
                merged.meta = convolution.meta | {"val": merged.meta["val"]}
                if convolution in refusals:
                    refusals[merged] = refusals[convolution]
    writer.finish()
    return records
