"""Computes a dynamic size that a rewrite needs, from the earliest values that have it."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx

from etbackend._ir import graphs
from etbackend.rewrites.rule import require
from etbackend.rewrites.tools import DYNAMIC

_OPERATORS = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}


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
