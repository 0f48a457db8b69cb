"""Which operators a partitioner takes, and the reason for each one that it does not."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import fx

from etbackend import _graphs
from etbackend._compat import OpOverload
from etbackend.backend.base import Backend, rules
from etbackend.backend.graph import Node
from etbackend.backend.operators import can_stay_whole, canonical, is_decomposed, overload
from etbackend.backend.views import Views, obstacle
from etbackend.errors import EtBackendError, EtBackendWarning
from etbackend.partitioning.decomposition import call_key, parts

_NOT_IN_OPS = "it is not among the partitioner's `ops`"
_NOT_NAMED = (_NOT_IN_OPS, "the backend does not declare it")
_CANNOT_RUN = {"while_loop", "while_loop_stack_output", "associative_scan", "flex_attention"}


@dataclass(frozen=True)
class Policy:
    """What a partitioner was told, with every operator under its canonical name."""

    backend: Backend | None
    ops: frozenset[str] | None
    exclude: frozenset[str]
    preserve: frozenset[str]

    def kept_whole(self) -> list[OpOverload]:
        candidates = map(overload, sorted(self.preserve - self.exclude))
        return list(filter(can_stay_whole, candidates))


@dataclass(frozen=True)
class Verdicts:
    """The answer for each operator of one graph."""

    taken: Mapping[fx.Node, Node]
    """Every part of a pattern maps to the one node that stands for them all."""
    refused: Mapping[fx.Node, str]


class Judge:
    """Applies a policy and a `supports` hook to the graphs of one program."""

    def __init__(self, policy: Policy, views: Views, hook: Callable[[Node], str | None]) -> None:
        self._policy, self._views, self._hook = policy, views, hook
        self._parts: dict[str, set[str]] = {}
        self._whole = set(map(str, policy.kept_whole()))
        self._composites = {name for name in policy.exclude if is_decomposed(overload(name))}

    def graph(self, graph: fx.Graph, only: frozenset[str] | None = None) -> Verdicts:
        """Judge the operators of `graph`: all of them, or those named in `only`."""
        backend = self._policy.backend
        operators = [node for node in graph.nodes if _graphs.is_operator(node)]
        taken: dict[fx.Node, Node] = {}
        in_refused_pattern: dict[fx.Node, str] = {}
        if backend:
            for unit, reason in rules(backend).matches(backend, operators, self._views, self._part):
                for part in unit.parts:
                    if reason is None:
                        taken[part.fx] = unit
                    else:
                        in_refused_pattern[part.fx] = f"its pattern was refused: {reason}"
        refused = {}
        for node in operators:
            if node in taken or (only is not None and canonical(node.target) not in only):
                continue
            if reason := obstacle(node) or self._single(self._views.node(node)):
                refused[node] = in_refused_pattern.get(node, reason)
            else:
                taken[node] = self._views.node(node)
        return Verdicts(taken, refused)

    def _part(self, node: Node) -> str | None:
        return self._not_admitted(node) or self._hook(node)

    def _single(self, node: Node) -> str | None:
        backend, reason = self._policy.backend, self._not_admitted(node)
        if reason is None and backend:
            declared = rules(backend)
            if self._policy.ops is None or node.op in declared.operators:
                reason = declared.refusal(backend, node)
        return reason or self._hook(node)

    def _not_admitted(self, node: Node) -> str | None:
        policy = self._policy
        if node.op in policy.exclude:
            return "it is excluded"
        if self._composites and (origin := self._composites.intersection(origins(node.fx))):
            return f"it is part of {min(origin)}, which is excluded"
        if policy.ops is not None and node.op not in policy.ops:
            return _NOT_IN_OPS
        if policy.exclude and node.op in self._whole:
            if (key := call_key(node.fx)) not in self._parts:
                self._parts[key] = parts(node.fx)
            if inside := self._parts[key] & policy.exclude:
                return f"it contains {min(inside)}, which is excluded"
        return None


def origins(node: fx.Node) -> Iterator[str]:
    """Yield the operators from which `node` was decomposed or renamed."""
    sources = list(node.meta.get("from_node") or ())
    while sources:
        source = sources.pop()
        yield str(source.target)
        sources += source.from_node


def refuse_what_cannot_run(module: fx.GraphModule) -> None:
    for node in filter(_graphs.is_operator, _graphs.host_nodes(module)):
        if (name := canonical(node.target)) in _CANNOT_RUN:
            raise EtBackendError(
                f"ExecuTorch cannot run {name}, used at {_graphs.source_line(node)}. Write it "
                "with torch.cond, map or scan, or as a Python loop of a fixed length."
            )


def warn_of_decomposed(policy: Policy, verdicts: Sequence[Verdicts], could_keep: bool) -> None:
    """Warn about each operator that the author named and that arrived in pieces.

    `could_keep` says that the route asked which operators to keep whole.
    """
    named = policy.ops
    if named is None:
        named = rules(policy.backend).operators if policy.backend else frozenset()
    lost: dict[str, set[str]] = {}
    for node, reason in (item for graph in verdicts for item in graph.refused.items()):
        name = canonical(node.target)
        wanted = named if reason in _NOT_NAMED else ()
        unwanted = () if could_keep or name in policy.exclude else policy.exclude
        for origin in origins(node):
            if (origin in wanted or origin in unwanted) and is_decomposed(overload(origin)):
                lost.setdefault(origin, set()).add(name)
    for origin, pieces in lost.items():
        keepable = can_stay_whole(overload(origin))
        if not (could_keep and keepable and origin in policy.preserve):
            _warn(origin, pieces, keepable and origin not in policy.exclude)


def _warn(origin: str, pieces: Iterable[str], can_keep: bool) -> None:
    remedy = "Name those operators instead"
    if can_keep:
        remedy += f", or pass EdgeCompileConfig(preserve_ops=[torch.ops.{origin}]) to to_edge"
    warnings.warn(
        f"{origin} was decomposed before the partitioner saw it, and its parts stay on the host: "
        f"{', '.join(sorted(pieces))}. {remedy}, or lower with etbackend.lower().",
        EtBackendWarning,
        stacklevel=2,
    )
