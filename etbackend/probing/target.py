"""Anybody's partitioner as a target."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from executorch.exir.backend.partitioner import Partitioner
from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import OpOverload, exir, fakes
from etbackend._ir import decomposition, graphs, meta, programs, quantization, traits
from etbackend._ir.meta import Kind, Refusal
from etbackend.backend.operators import can_stay_whole, overload
from etbackend.backend.views import Views
from etbackend.forms.form import Form
from etbackend.host import speed
from etbackend.probing.black_box import BlackBox
from etbackend.probing.probes import Company, make_probe
from etbackend.target import Outline, Rewriting, Target

_aten = exir.edge_ops.aten
_COMPANIONS = [(_aten.add.Tensor, 2), (_aten.mul.Tensor, 2), (_aten.relu.default, 1)]
_COMPANY_LENGTHS = (0, 1, 2, 4, 8, 16)


class ProbedTarget(Target):
    """It knows only which nodes the partitioner tags, in a whole program and in probes.

    Args:
        whole: The operators that the partitioner wants undecomposed.
        compiles: Whether a probe also has to compile. That is slow, so it follows a failure.
    """

    def __init__(
        self, partitioner: Partitioner, whole: Collection[OpOverload], compiles: bool = False
    ) -> None:
        self.name, self._box = type(partitioner).__name__, BlackBox(partitioner)
        self.rewriting = Rewriting(whole=frozenset(map(str, whole)), is_weighed=True)
        self._compiles = compiles
        self._company: Company | None = None
        self._plans: dict[object, list[str | None]] = {}
        self._alone: dict[object, bool] = {}

    def judge(
        self, graph: fx.Graph, views: Views, preferred: Form | None = None
    ) -> dict[fx.Node, Refusal]:
        operators = list(filter(graphs.is_operator, graph.nodes))
        taken = self._taken(operators, lambda node: views.value(node).is_constant)
        return {node: self._refusal(node, Kind.AUTHOR) for node in operators if node not in taken}

    def plan(self, program: ExportedProgram, is_final: bool = False) -> Outline:
        nodes = list(graphs.host_nodes(program.graph_module))
        key = repr([(node.name, node.target, node.args, node.kwargs) for node in nodes])
        if key not in self._plans:
            self._plans[key] = self._box.tags(programs.copy_program(program))
        partitions, refusals, stored = defaultdict(list), {}, programs.stored(program)
        for node, tag in zip(nodes, self._plans[key], strict=True):
            if tag is not None and node.op == "call_function":
                partitions[tag].append(node)
            elif graphs.is_operator(node):
                refusals[node] = self._refusal(node, self._why_refused(node, stored))
        return Outline(list(partitions.values()), refusals)

    def refusals(self, program: ExportedProgram) -> dict[fx.Node, Refusal]:
        refused = self.plan(program).refusals.items()
        return {node: refusal for node, refusal in refused if refusal.kind != Kind.NEIGHBOURS}

    def cost(self, node: fx.Node) -> float:
        return speed.in_a_delegate(node)

    def host_cost(self, node: fx.Node) -> float:
        return speed.on_the_host(node)

    def declares(self, op: str) -> bool:
        return op.startswith(("aten.", "dim_order_ops.")) and self._may_be_shown(overload(op))

    def _may_be_shown(self, op: Any) -> bool:
        """What `to_edge` decomposes may get past a partitioner, and surprise its compiler."""
        is_decomposed = isinstance(op, OpOverload) and can_stay_whole(op)
        return (
            not is_decomposed
            or str(op) in self.rewriting.whole
            or str(op).endswith("_copy.default")
        )

    def _refusal(self, node: fx.Node, kind: Kind) -> Refusal:
        name = graphs.op_name(node)
        if kind == Kind.AUTHOR and not self._may_be_shown(exir.unwrap(node.target)):
            kind = Kind.UNDECLARED
        return Refusal(self.name, kind, f"{self.name} did not take it", name, node.name)

    def _why_refused(self, node: fx.Node, stored: Collection[fx.Node]) -> Kind:
        if traits.obstacle(node):
            return Kind.HOST_ONLY
        if quantization.is_conversion(node):
            return Kind.BOUNDARY
        constant = tuple(arg in stored for arg in node.all_input_nodes)
        if (key := (decomposition.call_key(node), constant)) not in self._alone:
            self._alone[key] = bool(self._taken([node], stored.__contains__))
        return Kind.NEIGHBOURS if self._alone[key] else Kind.AUTHOR

    def _taken(
        self, operators: Sequence[fx.Node], is_constant: Callable[[fx.Node], bool]
    ) -> set[fx.Node]:
        shown = [node for node in operators if self._may_be_shown(exir.unwrap(node.target))]
        if not shown:
            return set()
        self._company = self._company or self._least_company(shown[0])
        taken = self._probe(shown, is_constant, self._company)
        if self._compiles and taken:
            inside = [node for node in shown if node in taken]
            if not self._box.compiles(make_probe(inside, is_constant, self._company, True).program):
                return set()
        return taken

    def _probe(
        self, operators: Sequence[fx.Node], is_constant: Callable[[fx.Node], bool], company: Company
    ) -> set[fx.Node]:
        program, places = make_probe(operators, is_constant, company)
        tags = self._box.tags(program)
        return {node for node, place in places.items() if tags[place] is not None}

    def _least_company(self, like: fx.Node) -> Company:
        """Find how many operators must follow one for it to be tagged. A view may need more."""
        val = fakes.fake_empty(fakes.fake_mode(like.graph), torch.empty(1, 2, 4, 8))
        graph = fx.Graph()
        x = graph.placeholder("x")
        found = []
        for is_view, length, (op, operands) in itertools.product(
            (True, False), _COMPANY_LENGTHS, _COMPANIONS
        ):
            call = (graphs.VIEW, (x, [1, 2, 4, 8])) if is_view else (op, (x,) * operands)
            node = graph.call_function(*call)
            x.meta["val"] = node.meta["val"] = val
            if self._probe([node], lambda _: False, company := Company(op, operands, length)):
                return company
        return Company()
