"""Makes one `TABLE` of each chain of functions of one tensor, for a chip that declares it."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from etbackend._compat import exir
from etbackend._ir import binding, constants, editing, graphs, meta, programs, tables, traits
from etbackend.legalization import idiom_matching, simplifying
from etbackend.legalization.driver import within_reach
from etbackend.rewrites.idioms import Idiom
from etbackend.target import Target

Numbers = Mapping[fx.Node, Any]
"""The nodes that hold one constant number."""


def tabulate(program: ExportedProgram, target: Target, spared: Collection[Idiom] = ()) -> None:
    """One operator that the chip has stays as it is, and so do the parts of the `spared` idioms."""
    refusals, numbers = target.refusals(program), _numbers(program)
    nodes = list(program.graph.nodes)
    matches = (match for node in nodes for match in idiom_matching.matches(node, spared))
    free = {node for node in nodes if _is_a_step(node, refusals) and node not in numbers}
    free -= {node for match in matches for node in match.nodes}
    made: dict[fx.Node, list[fx.Node]] = {}
    for last in reversed(nodes):
        chain = _chain(last, free, numbers) if last in free and graphs.is_float(last) else []
        if chain[1:] and _is_fused(chain, target, refusals):
            chain = chain[1:]
        if chain[1:] or (chain and chain[0] in refusals and not _is_table(chain[0])):
            made[_add_table(chain, numbers)] = chain
            free -= set(chain)
    if not made:
        return
    is_taken = within_reach(program, target)
    records: list[meta.Rewrite] = []
    for table, chain in [(table, chain) for table, chain in made.items() if is_taken(table)]:
        chain[-1].replace_all_uses_with(table)
        meta.merge_handles(table, chain)
        own = (node for node in chain if not meta.REWRITTEN.is_on(node))
        records += (graphs.rewrite_of(node, "")._replace(into=(tables.NAME,)) for node in own)
    editing.sweep(program.graph_module)
    simplifying.log(program, target, list(dict.fromkeys(reversed(records))))


def _numbers(program: ExportedProgram) -> dict[fx.Node, Any]:
    """A parameter is none, since it may yet be trained."""
    specs, found = programs.inputs(program), {}
    known = constants.stored_in(program)
    for node in program.graph.nodes:
        is_learnt = node in specs and specs[node].kind == InputKind.PARAMETER
        val = node.meta.get("val")
        if graphs.family(node) == "full_like":
            found[node] = torch.tensor(node.args[1], dtype=val.dtype).item()
        elif isinstance(val, Tensor) and str(val.numel()) == "1" and not is_learnt:
            is_made = node.op == "call_function" and found.keys() >= set(node.all_input_nodes)
            if constant := constants.of_node(node, known) if is_made else known.get(node):
                known[node], found[node] = constant, constant.evaluate({}).item()
    return found


def _is_a_step(node: fx.Node, refusals: meta.Refusals) -> bool:
    if not traits.has(node, traits.Trait.POINTWISE) or not meta.TO_QUANTIZE.is_on(node):
        return False
    if meta.MASKING in node.meta or (node in refusals and not meta.is_rewritable(refusals[node])):
        return False
    if getattr(node.meta["val"], "dtype", None) not in (torch.float32, torch.bool):
        return False
    if traits.has(node, traits.Trait.COPY | traits.Trait.CAST):
        return _casts_booleans(node)
    others = (x for x in binding.arguments(node).values() if not tables.is_plain(x))
    is_plain = all(isinstance(x, fx.Node) and isinstance(x.meta["val"], Tensor) for x in others)
    return is_plain and (_is_table(node) or constants.is_deterministic(exir.unwrap(node.target)))


def _chain(last: fx.Node, free: Collection[fx.Node], numbers: Numbers) -> list[fx.Node]:
    """Return the most steps that lead from one tensor to `last`, and that nothing else reads."""
    inside, read, best = dict[fx.Node, None](), {last}, list[fx.Node]()
    while read and (node := max(read)) in free:
        is_read_elsewhere = node is not last and not _readers(node, numbers) <= inside.keys()
        if is_read_elsewhere or str(node.meta["val"].shape) != str(last.meta["val"].shape):
            break
        inside[node] = None
        read = (read - {node}) | (set(node.all_input_nodes) - numbers.keys())
        if len(read) == 1 and _is_like(max(read), last):
            best = list(reversed(inside))
    return best


def _readers(node: fx.Node, numbers: Numbers) -> set[fx.Node]:
    return {user for user in node.users if user not in numbers}


def _is_like(first: fx.Node, second: fx.Node) -> bool:
    one, other = first.meta["val"], second.meta["val"]
    return (one.dtype, str(one.shape)) == (other.dtype, str(other.shape))


def _is_fused(chain: list[fx.Node], target: Target, refusals: meta.Refusals) -> bool:
    """Whether its first step is an activation that a pattern may take with its layer, for free."""
    first, (source, *others) = chain[0], chain[0].all_input_nodes
    is_activation = not others and graphs.op_name(first) in target.rewriting.fused
    return (
        is_activation
        and len(source.users) == 1
        and first not in refusals
        and traits.roles(source) is not None
    )


def _add_table(chain: list[fx.Node], numbers: Numbers) -> fx.Node:
    (source,) = set(chain[0].all_input_nodes) - numbers.keys()
    places = {node: place for place, node in enumerate([source, *chain])}

    def described(given: Any) -> Any:
        if not isinstance(given, fx.Node):
            return given
        return tables.constant(numbers[given]) if given in numbers else tables.value(places[given])

    def step(node: fx.Node) -> tables.Step:
        if _casts_booleans(node):
            return "aten.mul.Tensor", {
                "self": described(node.args[0]),
                "other": tables.constant(1.0),
            }
        return graphs.op_name(node), {k: described(x) for k, x in binding.arguments(node).items()}

    steps = tables.encode(list(map(step, chain)))
    table = graphs.add_call(chain[-1], exir.edge(tables.OPERATOR), source, steps)
    table.meta = chain[-1].meta | {"val": table.meta["val"]}
    return table


def _casts_booleans(node: fx.Node) -> bool:
    is_cast = traits.has(node, traits.Trait.CAST) and graphs.is_float(node)
    return is_cast and node.all_input_nodes[0].meta["val"].dtype == torch.bool


def _is_table(node: fx.Node) -> bool:
    return graphs.op_name(node) == tables.NAME
