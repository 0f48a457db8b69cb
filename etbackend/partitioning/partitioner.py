"""`AutoTagPartitioner`: support, grouping, ownership and validation behind ExecuTorch's API."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import OpOverload, exir
from etbackend._ir import graphs, meta, programs
from etbackend.backend.base import Backend, instance, rules
from etbackend.backend.declarations import Unsupported
from etbackend.backend.graph import Graph, Node
from etbackend.backend.operators import Operator, can_stay_whole, overload, resolve
from etbackend.backend.views import Views
from etbackend.errors import EtBackendError, nearest
from etbackend.forms import forms_of
from etbackend.forms.units import Units
from etbackend.legalization.driver import has_authors_rule
from etbackend.partitioning import tagging, warning
from etbackend.partitioning.adapter import adapter
from etbackend.partitioning.plan import make_plan
from etbackend.partitioning.support import Policy, SupportChecker, Verdicts
from etbackend.partitioning.target import PolicyTarget
from etbackend.passes import decomposing, stages
from etbackend.passes.runner import Method, run
from etbackend.rewrites import authors, named_lossy_rules
from etbackend.target import Rewriting, Target, edits_graphs


class AutoTagPartitioner(Partitioner):
    """Delegates what a backend supports, gives it its constants, and validates the result.

    Use it as it is, or subclass it and override `supports` or `keep`.

    Args:
        backend: A `Backend`, a `BackendDetails` subclass, or the id of one.
        ops: The operators to take. By default, those that a `Backend` declares, or all of them.
        exclude: Operators to leave to the host, whatever else is said.
        preserve: The operators to keep undecomposed. By default, those taken by name.
        compile_specs: Given to the backend with each partition, and saved in the `.pte`.
        min_nodes: A partition with fewer operators than this stays on the host.
        keep_shared_on_host: Pass a tensor with readers in several places in at run time, for a
            backend that would otherwise embed a copy in each of its blobs.
        own_state: Whether a delegate keeps mutated buffers. By default, `Backend.owns_state`.
            With False, the host also keeps those that methods share.
        legalize: Rewrite refused operators into accepted ones. By default, `Backend.legalize`,
            or whether there are `rewrites`.
        rewrites: Functions decorated with `@rewrite`, to try before the backend's and our own.
        lossy_rules: The names of the lossy rules to allow. By default, `Backend.lossy_rules`.
    """

    def __init__(
        self,
        backend: Backend | type | str,
        *,
        ops: Iterable[Operator] | None = None,
        exclude: Iterable[Operator] = (),
        preserve: Iterable[Operator] | None = None,
        compile_specs: Mapping[str, bytes] | Iterable[CompileSpec] = (),
        min_nodes: int = 1,
        keep_shared_on_host: bool = False,
        own_state: bool | None = None,
        legalize: bool | None = None,
        rewrites: Iterable[Callable[..., Any]] = (),
        lossy_rules: Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        self.backend, self.backend_id = _identify(backend)
        named, excluded = None if ops is None else resolve(ops), resolve(exclude)
        if self.backend and named is None and not rules(self.backend).operators:
            raise EtBackendError(f"{self.backend_id} declares no operator. Use @op, or pass `ops`.")
        preserved = _preserved(self.backend, named) if preserve is None else resolve(preserve)
        given = authors.rules_in(rewrites)
        if legalize is None:  # A backend may have a method of its own by this name.
            legalize = getattr(self.backend, "legalize", False) is True or bool(given)
        own = (*given, *authors.rules_of(self), *authors.rules_of(self.backend))
        label = f"({self.backend_id})" if type(self) is AutoTagPartitioner else ""
        name = type(self).__name__ + label
        if lossy_rules is None:
            lossy_rules = self.backend.lossy_rules if self.backend else ()
        patterns = rules(self.backend).patterns if self.backend else []
        rewriting = Rewriting(
            rules=own,
            lossy=named_lossy_rules(lossy_rules),
            fused=frozenset(op for rule in patterns for op in rule.steps[1]),
            keeps_transposes=self.backend is None,
        )
        forms = forms_of(self.backend)
        self._policy = Policy(name, self.backend, named, excluded, rewriting, forms)
        self._preserved = preserved
        self._set_legalize(bool(legalize))
        self.compile_specs = _compile_specs(compile_specs)
        if not isinstance(min_nodes, int) or min_nodes < 1:
            raise EtBackendError(f"min_nodes must be a whole number from 1 up, not {min_nodes!r}.")
        self.min_nodes = min_nodes
        self.keep_shared_on_host = keep_shared_on_host
        if own_state and self.backend and not self.backend.owns_state:
            raise EtBackendError(
                f"{self.backend_id} does not keep state, so its updates would be lost. "
                "Set owns_state on the backend, and handle Graph.state in compile()."
            )
        default = bool(self.backend and self.backend.owns_state)
        self.own_state = default if own_state is None else own_state
        self._leaves_state = own_state is False

    def _set_legalize(self, is_on: bool) -> None:
        rewriting, preserved = self._policy.rewriting, self._preserved
        if is_on:
            preserved = preserved.union(*(rule.operators for rule in rewriting.rules))
        wanted = preserved - self._policy.exclude
        whole = frozenset(op for op in wanted if can_stay_whole(overload(op)))
        rewriting = replace(rewriting, is_enabled=is_on, whole=whole)
        self._policy = replace(self._policy, rewriting=rewriting)

    def as_target(self) -> Target:
        """Return what etbackend asks when it edits a graph for this partitioner."""
        return PolicyTarget(self._policy, self)

    def supports(self, node: Node) -> bool | Unsupported:
        """Say whether to take an operator that `ops`, `exclude` and the backend all admit."""
        return True

    def keep(self, partition: Graph) -> bool | Unsupported:
        """Say whether a partition is worth delegating."""
        return True

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        """Tag the operators and the tensors that each delegate owns."""
        plan = make_plan(tagging.before_planning(exported_program), self._policy, self)
        warning.warn_of_decomposed(self._policy, plan.refusals)
        target = plan.program.graph_module.meta[meta.TARGET] = self.as_target()
        warning.warn_if_unprepared(target, plan)
        return tagging.write_plan(plan, self)

    def __call__(self, exported_program: ExportedProgram) -> PartitionResult:
        """Run `partition`, and take account of any tags that a subclass has changed in it."""
        result = self.partition(exported_program)
        return tagging.hand_over(result, self, self._policy.name, self.backend)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """Return a copy of the ATen program that `to_edge` can convert."""
        program, policy = tagging.before_decomposition(exported_program), self._policy
        for node in graphs.operators(program.graph_module):
            name = graphs.op_name(node).replace("_.", ".")  # An in-place operator loses its mark.
            if name in policy.exclude:
                refusal = policy.refuse(node, meta.Kind.EXCLUDED, "it is excluded")
                meta.add_refusal(node, refusal._replace(operator=name))
        if decomposing.is_converting() or not edits_graphs(self.as_target()):
            return program
        # This hook of `to_edge_transform_and_lower` is the only one that may change a graph.
        method = Method(program, partitioners=[self], is_traced_again=True)
        run(stages.TO_EDGE + stages.ON_EDGE + stages.FOR_A_PARTITIONER + stages.TO_ATEN, [method])
        exir.relabel(method.program, like=program)
        return method.program

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[OpOverload], Callable[[fx.Node], bool] | None]:
        """Return the operators to keep whole, and a test for whether a given call is taken."""
        policy, target = self._policy, self.as_target()
        names = policy.rewriting.whole

        @functools.cache
        def verdicts(graph: fx.Graph) -> Verdicts:
            units = Units(Views(programs.stored(ep)), policy.forms, is_final=False)
            return SupportChecker(policy, self.supports, units).check(graph, names)

        may_rewrite = warning.has_yet_to_rewrite(target, ep)
        has_a_way = has_authors_rule(ep, target)

        def is_taken(node: fx.Node) -> bool:
            if graphs.op_name(node) not in names:
                return False
            verdict = verdicts(node.graph).get(node)
            if isinstance(verdict, meta.Refusal):
                if may_rewrite and meta.is_rewritable(verdict) and has_a_way(node):
                    return True
                meta.add_refusal(node, verdict)  # Its parts will inherit this.
            return isinstance(verdict, Node)

        return list(map(overload, sorted(names))), is_taken if names else None


def _preserved(backend: Backend | None, ops: frozenset[str] | None) -> frozenset[str]:
    """Return the operators taken by name, except those declared with `preserve=False`."""
    if backend is None:
        return ops or frozenset()
    declared = rules(backend)
    return declared.preserved if ops is None else ops - (declared.operators - declared.preserved)


def _identify(backend: object) -> tuple[Backend | None, str]:
    if isinstance(backend, type) and issubclass(backend, BackendDetails):
        return None, backend.__name__
    if isinstance(backend, str):
        classes = BackendDetails.__subclasses__()
        known = {cls.__name__ for cls in classes if not hasattr(cls, "is_etbackend_adapter")}
        if backend in known:
            return None, backend
        ours = {cls.id: cls for cls in _subclasses(Backend)}
        if backend not in ours:
            raise EtBackendError(
                f"No backend has the id {backend!r}.{nearest(backend, [*known, *ours])} "
                "Import the module that defines it first."
            )
        backend = ours[backend]()
    backend = instance(backend)
    adapter(backend.id)
    return backend, backend.id


def _subclasses(cls: type[Backend]) -> Iterator[type[Backend]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _compile_specs(given: Mapping[str, bytes] | Iterable[CompileSpec]) -> tuple[CompileSpec, ...]:
    specs = [CompileSpec(*item) for item in given.items()] if isinstance(given, Mapping) else given
    for spec in (specs := tuple(specs)):
        if not isinstance(spec, CompileSpec) or not isinstance(spec.value, bytes):
            raise EtBackendError(
                f"{spec!r} is not a compile spec. Give CompileSpec objects or a dict, "
                "with bytes for values."
            )
    return specs


def with_legalize(partitioner: Any, is_on: bool) -> Partitioner:
    """Return one of ours, or a wrapper of one, with `legalize` set. Any other is returned as is."""
    if isinstance(partitioner, AutoTagPartitioner):
        partitioner = copy.copy(partitioner)
        partitioner._set_legalize(is_on)
    elif isinstance(inner := getattr(partitioner, "inner", None), AutoTagPartitioner):
        partitioner = copy.copy(partitioner)
        partitioner.inner = with_legalize(inner, is_on)
    return partitioner


def backend_of(partitioner: object) -> Backend | None:
    """Return the `Backend` that a partitioner delegates to, also through a wrapper."""
    backend = getattr(getattr(partitioner, "inner", partitioner), "backend", None)
    return backend if isinstance(backend, Backend) else None


def state_keeper_of(partitioner: object) -> Backend | None:
    """Return that `Backend` if its runtime is to keep the state that methods share."""
    backend, inner = backend_of(partitioner), getattr(partitioner, "inner", partitioner)
    if not backend or not isinstance(inner, AutoTagPartitioner) or inner._leaves_state:
        return None
    shares = backend.owns_state if backend.shares_state is None else backend.shares_state
    return backend if shares else None
