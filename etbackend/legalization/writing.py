"""Writes solutions into a graph."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.node import map_arg

from etbackend._compat import exir
from etbackend._ir import graphs, meta, programs
from etbackend._ir.constants import Constant, Store
from etbackend._ir.editing import Editor
from etbackend.forms import rank
from etbackend.legalization.answers import Solution
from etbackend.legalization.calls import Fact, Role
from etbackend.legalization.sizes import Sizes


@dataclass(eq=False)
class Written:
    """What took the place of one node."""

    record: meta.Rewrite
    parts: list[fx.Node] = field(default_factory=list)
    on_host: set[fx.Node] = field(default_factory=set)
    """The parts that need not be delegated."""
    constants: list[Constant] = field(default_factory=list)

    def as_record(self) -> meta.Rewrite:
        if not self.parts:
            return self.record._replace(note="merged with its neighbours")
        return self.record._replace(into=tuple(map(graphs.op_name, self.parts)))


class Writer:
    """Nodes must be replaced in the order of the graph. Call `finish` after the last."""

    def __init__(self, program: ExportedProgram, store: Store) -> None:
        self._store, self._stored = store, programs.stored(program)
        self._editor = Editor(program.graph_module)
        self._now: dict[fx.Node, fx.Node] = {}
        self._shared: dict[object, fx.Node] = {}
        self._sizes = functools.cache(Sizes)

    def replace(
        self, node: fx.Node, operands: Mapping[fx.Node, Fact], solution: Solution
    ) -> Written:
        is_within_a_step = solution.rule.in_integers and meta.is_to_be_quantized(node)
        note = "" if is_within_a_step and not meta.is_faint(node) else solution.rule.limit
        written = Written(graphs.rewrite_of(node, note))
        given = [self._operand(self._now.get(each, each), fact) for each, fact in operands.items()]
        results = self._inline(solution, given, node, written)
        for old in graphs.tensor_results(node):
            if old.users:
                result = results[old.args[1] if graphs.is_getitem(old) else 0]  # type: ignore[index]
                self._now[old] = self._hold(result, node, written)
                self._note_arrangement(self._now[old], written)
                self._editor.swap(old, self._now[old])
        return written

    def finish(self) -> None:
        self._editor.finish()

    def _note_arrangement(self, result: fx.Node, written: Written) -> None:
        steps = [step for step in rank.reorderings_to(result) if step in written.parts]
        if steps and (last := graphs.producer(steps[0].all_input_nodes[0])) in written.parts:
            rank.note_arrangement(last, steps)

    def _operand(self, node: fx.Node, fact: Fact) -> fx.Node | Constant:
        if not fact.is_constant or fact.role is Role.INTEGERS:
            return node
        return Constant.stored(self._stored[node])

    def _inline(
        self, solution: Solution, given: Sequence[Any], origin: fx.Node, written: Written
    ) -> list[Any]:
        body = solution.body
        values: dict[fx.Node, Any] = dict(zip(body.inputs, given, strict=True))

        def value(node: fx.Node) -> Any:
            if node not in values:
                fact = body.facts[node]
                if fact.role is Role.INTEGERS:  # It is folded once its reader is there.
                    op, args, _ = body.recipes[node]
                    values[node] = graphs.add_call(origin, exir.edge(op), *map_arg(args, value))
                elif node in body.recipes:
                    op, args, kwargs = body.recipes[node]
                    args, kwargs = map_arg((args, kwargs), value)
                    values[node] = Constant.call(op, *args, **kwargs)
                elif fact.value is not None:
                    values[node] = Constant.literal(fact.value)
                else:
                    expression = node.meta["val"].node.expr
                    values[node] = self._sizes(origin.graph).node(expression, origin)
            return values[node]

        for node in body.graph.nodes:
            if inner := solution.parts.get(node):
                results = self._inline(inner, [*map(value, node.all_input_nodes)], origin, written)
                values[node] = results[0] if isinstance(node.meta["val"], Tensor) else results
            elif graphs.is_getitem(node) and graphs.producer(node) in solution.parts:
                values[node] = values[graphs.producer(node)][node.args[1]]
            elif node.op == "call_function":
                read = map_arg(
                    (node.args, node.kwargs), lambda n: self._hold(value(n), origin, written)
                )
                values[node] = self._add(node, read, origin, written, node in solution.on_host)
        return [result and value(result) for result in body.results]

    def _add(
        self, like: fx.Node, read: Any, origin: fx.Node, written: Written, on_host: bool
    ) -> fx.Node:
        """Add one part of a rewrite. Equal parts on the host, such as indices, are made once."""
        is_shared = on_host and like.target is not graphs.VIEW
        if is_shared and (key := (origin.graph, like.target, repr(read))) in self._shared:
            return self._shared[key]
        name = f"{written.record.node}_{graphs.family(like).strip('_') or 'result'}"
        with origin.graph.inserting_before(origin):
            node = origin.graph.create_node("call_function", like.target, read[0], read[1], name)
        inherited = {key: origin.meta[key] for key in origin.meta.keys() - meta.RESULT}
        node.meta = inherited | {"val": like.meta["val"]}
        meta.mark_rewritten(node)
        if graphs.is_operator(node):
            written.parts.append(node)
        if on_host or node.target is graphs.VIEW:
            written.on_host.add(node)
        if is_shared:
            self._shared[key] = node
        return node

    def _hold(self, value: Any, before: fx.Node, written: Written) -> Any:
        """Return the node for a value, which for a constant may be a new one."""
        if not isinstance(value, Constant):
            return value
        if value.node:
            return value.node
        written.constants.append(value)
        return self._store.hold(value, before, value.name("_folded"))
