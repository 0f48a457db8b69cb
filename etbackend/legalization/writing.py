"""Writes solutions into a graph."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.node import map_arg

from etbackend._compat import exir
from etbackend._ir import graphs, meta, programs, traits
from etbackend._ir.constants import Constant, Store
from etbackend._ir.editing import Editor
from etbackend._ir.spans import Span
from etbackend.forms import rank
from etbackend.legalization.answers import Solution
from etbackend.legalization.calls import Fact, Role
from etbackend.rewrites.rule import require
from etbackend.rewrites.tools import DYNAMIC, SPAN

_OPERATORS = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}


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
    """Nodes must be replaced in the order of the graph. Then call `editor.finish`."""

    def __init__(self, program: ExportedProgram, store: Store) -> None:
        self._store, self._stored = store, programs.stored(program)
        self.editor = Editor(program.graph_module)
        self._now: dict[fx.Node, fx.Node] = {}
        self._shared: dict[object, fx.Node] = {}
        self._sizes = functools.cache(Sizes)

    def replace(
        self, node: fx.Node, operands: Mapping[fx.Node, Fact], solution: Solution
    ) -> Written:
        is_within_a_step = solution.rule.in_integers and meta.TO_QUANTIZE.is_on(node)
        note = "" if is_within_a_step and not meta.FAINT.is_on(node) else solution.rule.limit
        written = Written(graphs.rewrite_of(node, note))
        given = [self._operand(self._now.get(each, each), fact) for each, fact in operands.items()]
        results = self._inline(solution, given, node, written)
        for old in graphs.tensor_results(node):
            if old.users:
                result = results[old.args[1] if graphs.is_getitem(old) else 0]  # type: ignore[index]
                self._now[old] = self._hold(result, node, written)
                self._note_arrangement(self._now[old], written)
                _note_span(self._now[old], old.meta.get(meta.SPAN), node, written)
                self.editor.swap(old, self._now[old])
        return written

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
            if graphs.is_operator(node):
                _note_span(values[node], getattr(node.meta["val"], SPAN, None), node, written)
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
        meta.REWRITTEN.put(node)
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


def _note_span(result: Any, span: Span | None, like: fx.Node, written: Written) -> None:
    """It goes on the part that computes the result, since a view after that may be cancelled."""
    if span and isinstance(result, fx.Node):
        while traits.has(result, traits.Trait.MOVEMENT) and result in written.parts:
            result = result.all_input_nodes[0]
        if not span.times_operand or result.target is like.target:  # Another has another operand.
            result.meta[meta.SPAN] = span


class Sizes:
    """The sizes of one graph. To read one from a delegate's own result would cut it in two."""

    def __init__(self, graph: fx.Graph) -> None:
        self._first: dict[Any, tuple[fx.Node, int | None]] = {}
        self._made: dict[Any, fx.Node] = {}
        for node in graph.nodes:
            val = node.meta.get("val")
            for dim, size in enumerate(val.shape) if isinstance(val, Tensor) else [(None, val)]:
                if isinstance(size, torch.SymInt):
                    self._first.setdefault(size.node.expr, (node, dim))

    def node(self, expression: Any, before: fx.Node) -> fx.Node | int:
        """Calls must come in the order of the graph."""
        if expression.is_Integer:
            return int(expression)
        if expression not in self._made:
            self._made[expression] = self._make(expression, before)
        return self._made[expression]

    def _make(self, expression: Any, before: fx.Node) -> fx.Node:
        source, dim = self._first.get(expression, (None, None))
        combine, terms = _OPERATORS.get(type(expression).__name__), expression.args
        if expression.is_Pow and terms[1].is_Integer and terms[1] > 0:
            combine, terms = operator.mul, [terms[0]] * int(terms[1])
        if combine and (source is None or source.op != "placeholder"):
            values: Any = [self.node(term, before) for term in terms]
            return functools.reduce(functools.partial(graphs.add_call, before, combine), values)
        require(source is not None and source < before, DYNAMIC)
        assert source is not None
        if dim is None:
            return source
        return graphs.add_call(before, torch.ops.aten.sym_size.int, source, dim)
