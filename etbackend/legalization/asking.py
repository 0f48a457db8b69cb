"""Puts operators that are in no graph yet to a backend's own checks."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx

from etbackend._compat import fakes
from etbackend._ir import graphs, meta
from etbackend._ir.programs import Stored
from etbackend.backend.views import Views
from etbackend.errors import EtBackendError, summary
from etbackend.legalization.tracing import Body
from etbackend.rewrites.rule import FLOATS
from etbackend.target import Target


class Asker:
    """Remembers each answer, until one turns out to depend on the place."""

    def __init__(self, target: Target, mode: Any, in_integers: bool) -> None:
        self._target, self._mode, self._in_integers = target, mode, in_integers
        self._origin: Mapping[str, Any] = {}
        self._refusals: dict[Body, meta.Refusals] = {}
        self._ranks: dict[tuple[torch.dtype, int], bool] = {}

    def move_to(self, origin: fx.Node) -> None:
        """Ask from now on as if the operators stood where this node does."""
        self._origin = {key: origin.meta[key] for key in origin.meta.keys() - meta.RESULT}

    def foresee(self, bodies: Iterable[Body]) -> None:
        new = (body for body in bodies if body not in self._refusals)
        self._target.foresee((body.graph, self._placed(body)) for body in new)

    def refusals(self, body: Body) -> meta.Refusals:
        if body not in self._refusals:
            self._refusals[body] = self._ask(body)
        return self._refusals[body]

    def changes_its_mind(self, body: Body) -> bool:
        """Ask again, since a check may go by the module. If it does, forget every answer."""
        has_changed = self._ask(body) != self._refusals.get(body)
        if has_changed:
            self._refusals, self._ranks = {}, {}
        return has_changed

    def holds(self, dtype: torch.dtype, rank: int) -> bool:
        """Whether the backend can view a tensor of this type and rank."""
        if (dtype, rank) not in self._ranks:
            graph = fx.Graph()
            x = graph.placeholder("x")
            view = graph.call_function(graphs.VIEW, (x, [1] * rank))
            graph.output(view)
            like = torch.empty([1] * rank, dtype=dtype)
            x.meta["val"] = view.meta["val"] = fakes.fake_empty(self._mode, like)
            self._ranks[dtype, rank] = not self._ask(Body(graph, (x,), (view,), {}, {}))
        return self._ranks[dtype, rank]

    def has_views(self, dtype: torch.dtype) -> bool:
        return any(self.holds(dtype, rank) for rank in (4, 3, 2))

    def lacks(self, dtype: torch.dtype) -> bool:
        """Whether it can view floats and not this type, which it then seems not to have."""
        return not self.has_views(dtype) and any(map(self.has_views, FLOATS))

    def _placed(self, body: Body) -> Views:
        """Give its operators their origin, and return what knows its constants."""
        for node in filter(graphs.is_operator, body.graph.nodes):
            node.meta = {**self._origin, "val": node.meta["val"]}
            if self._in_integers:
                meta.TO_QUANTIZE.put(node, meta.TO_QUANTIZE.of(node))
        constants = (node for node, fact in body.facts.items() if fact.is_constant)
        return Views({node: Stored(node, node.name, node.meta["val"]) for node in constants})

    def _ask(self, body: Body) -> meta.Refusals:
        operators, views = list(filter(graphs.is_operator, body.graph.nodes)), self._placed(body)
        try:
            verdicts = self._target.judge(body.graph, views)
        except EtBackendError:
            raise
        except Exception as error:  # A check need not foresee a node that no model has.
            reason, first = f"its check failed ({summary(error)})", operators[0]
            refusal = meta.Refusal("", meta.Kind.HOST_ONLY, reason, graphs.op_name(first), "")
            return {first: refusal}
        refused = ((node, verdicts.get(node)) for node in operators)
        return {node: verdict for node, verdict in refused if isinstance(verdict, meta.Refusal)}
