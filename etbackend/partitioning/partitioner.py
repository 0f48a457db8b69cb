"""`AutoTagPartitioner`: support, grouping, ownership and validation behind ExecuTorch's API."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch import fx
from torch.export import ExportedProgram

from etbackend import _graphs, _programs
from etbackend._compat import OpOverload, exir
from etbackend.backend.adapter import adapter
from etbackend.backend.base import Backend, instance, rules
from etbackend.backend.declarations import Unsupported, refusal
from etbackend.backend.graph import Graph, Node
from etbackend.backend.operators import Operator, resolve
from etbackend.backend.views import Views
from etbackend.errors import EtBackendError, nearest
from etbackend.partitioning import finishing, grouping, ownership, support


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
    ) -> None:
        super().__init__()
        self.backend, self.backend_id = _identify(backend)
        named = None if ops is None else resolve(ops)
        if self.backend and named is None and not rules(self.backend).operators:
            raise EtBackendError(f"{self.backend_id} declares no operator. Use @op, or pass `ops`.")
        whole = frozenset() if named is None else named
        if self.backend:
            declared = rules(self.backend)
            unwanted = declared.operators - declared.preserved
            whole = declared.preserved if named is None else named - unwanted
        if preserve is not None:
            whole = resolve(preserve)
        self._policy = support.Policy(self.backend, named, resolve(exclude), whole)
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

    def supports(self, node: Node) -> bool | Unsupported:
        """Say whether to take an operator that `ops`, `exclude` and the backend all admit."""
        return True

    def keep(self, partition: Graph) -> bool | Unsupported:
        """Say whether a partition is worth delegating."""
        return True

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        """Tag the operators and the tensors that each delegate owns."""
        name = type(self).__name__
        program = finishing.prepare(exported_program, split_attributes=not self.keep_shared_on_host)
        views = Views(_programs.stored(program))
        judge = self._judge(views)
        graphs = [body.graph for body in _graphs.bodies(program.graph_module)]
        verdicts = [judge.graph(graph) for graph in graphs]
        could_keep = finishing.was_asked_what_to_keep(program)
        support.warn_of_decomposed(self._policy, verdicts, could_keep)

        tags: dict[fx.Node, str] = {}
        specs: dict[str, DelegationSpec] = {}
        for graph, verdict in zip(graphs, verdicts, strict=True):
            refused = {**verdict.refused, **grouping.stranded(verdict.taken)}
            for group in grouping.group_graph(graph, verdict.taken.keys() - refused.keys()):
                if reason := self._objection(_partition_view(group, verdict.taken, views)):
                    refused.update(dict.fromkeys(filter(_graphs.is_operator, group), reason))
                else:
                    tag = f"etbackend_{len(specs)}"
                    specs[tag] = DelegationSpec(self.backend_id, list(self.compile_specs))
                    tags.update(dict.fromkeys(group, tag))
            for node, reason in refused.items():
                finishing.refuse(node, name, reason)

        for node, tag in tags.items():
            node.meta[_graphs.TAG] = tag
        owners = ownership.plan(
            program, tags, keep_shared_on_host=self.keep_shared_on_host, may_own=self.own_state
        )
        ownership.write(program, owners, name)
        return self._seal(PartitionResult(program, specs))

    def __call__(self, exported_program: ExportedProgram) -> PartitionResult:
        # A subclass may have changed the tags, or the program, after `super().partition()`.
        return self._seal(self.partition(exported_program))

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        return finishing.before_decomposition(exported_program)

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[OpOverload], Callable[[fx.Node], bool] | None]:
        """Return the operators to keep whole, and a test for whether a given call is taken."""
        whole = self._policy.kept_whole()
        if not whole:
            return [], None
        names = frozenset(map(str, whole))

        @functools.cache
        def taken(graph: fx.Graph) -> Mapping[fx.Node, Node]:
            return self._judge(Views(_programs.stored(ep))).graph(graph, only=names).taken

        def is_taken(node: fx.Node) -> bool:
            refused = _graphs.REFUSALS in node.meta  # ExecuTorch asks again after lowering.
            return exir.unwrap(node.target) in whole and not refused and node in taken(node.graph)

        return whole, is_taken

    def _seal(self, result: PartitionResult) -> PartitionResult:
        return finishing.seal(result, type(self).__name__, self.backend, self._policy.kept_whole())

    def _judge(self, views: Views) -> support.Judge:
        asked = f"{type(self).__name__}.supports()"
        return support.Judge(self._policy, views, lambda n: refusal(self.supports(n), asked, n))

    def _objection(self, partition: Graph) -> str | None:
        if not partition.outputs or all(map(grouping.changes_nothing, partition.nodes)):
            return "its partition would change nothing"
        if sum(len(node.parts) or 1 for node in partition.nodes) < self.min_nodes:
            return f"its partition would have fewer than min_nodes={self.min_nodes} operators"
        reason = refusal(self.keep(partition), f"{type(self).__name__}.keep()")
        return reason and f"its partition was not kept: {reason}"


def _partition_view(group: Sequence[fx.Node], units: Mapping[fx.Node, Node], views: Views) -> Graph:
    members = set(group)
    ends = (n for n in group if n in units and (units[n].parts or (units[n],))[-1].fx is n)
    read = (arg for node in group for arg in node.all_input_nodes if arg not in members)
    values = dict.fromkeys(map(views.value, read))
    return Graph(
        nodes=tuple(units[node] for node in ends),
        inputs=tuple(value for value in values if not value.is_constant),
        outputs=tuple(views.value(node) for node in group if not members.issuperset(node.users)),
        constants=tuple(value for value in values if value.is_constant),
    )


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
