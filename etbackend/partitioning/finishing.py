"""What happens to a tagged program before `to_backend` takes it, and after it is done with it."""

from collections.abc import Collection

from executorch.exir.backend.partitioner import PartitionResult
from torch import fx
from torch.export import ExportedProgram

from etbackend import _compat, _graphs, _programs
from etbackend._compat import OpOverload, exir
from etbackend.backend.adapter import TICKET, Ticket
from etbackend.backend.base import Backend
from etbackend.errors import EtBackendError
from etbackend.partitioning import aten, copies, ownership, state, support, validation
from etbackend.partitioning.decomposition import Decomposer

_ASKED = "etbackend_asked_what_to_keep"


def was_asked_what_to_keep(program: ExportedProgram) -> bool:
    """Whether the route let the partitioner keep operators whole, as plain `to_edge` does not."""
    marked = (_ASKED in node.meta.get("custom", ()) for node in program.graph.nodes)
    return _graphs.UNDER_LOWER in program.graph_module.meta or any(marked)


def before_decomposition(given: ExportedProgram) -> ExportedProgram:
    """The first step of `to_edge_transform_and_lower`, while the program is still in ATen."""
    support.refuse_what_cannot_run(given.graph_module)
    if _graphs.UNDER_LOWER in given.graph_module.meta:
        return given
    program = _programs.copy_program(given)
    for node in _graphs.host_nodes(program.graph_module):  # Only "custom" survives decomposition.
        node.meta["custom"] = {**node.meta.get("custom", {}), _ASKED: True}
    aten.make_convertible(program)
    return program


def prepare(given: ExportedProgram, *, split_attributes: bool = True) -> ExportedProgram:
    """Return a program to tag. Lowering takes tensors out of it, and not out of the caller's."""
    if not isinstance(given, ExportedProgram) or given.dialect != "EDGE":
        raise EtBackendError(
            "A partitioner takes an edge program. Call to_edge(export(model, args)) first, "
            "or use etbackend.lower()."
        )
    support.refuse_what_cannot_run(given.graph_module)
    program = _compat.detached_program(given)
    ownership.register_strays(program)
    _untag(program)
    # The top-level graph must not change, but the bodies of its control flow may.
    for body in list(_graphs.bodies(program.graph_module))[1:] if split_attributes else ():
        for node in _graphs.tensor_attributes(body):
            _graphs.copy_for_each_reader(node)
    return program


def seal(
    result: PartitionResult,
    partitioner: str,
    backend: Backend | None,
    whole: Collection[OpOverload],
) -> PartitionResult:
    """Mark the tagged operators as ours, and arrange for the check after lowering.

    Args:
        whole: The operators that were kept undecomposed for this partitioner.
    """
    if not isinstance(result, PartitionResult):
        raise EtBackendError(f"{partitioner}.partition() must return what super() returned.")
    program, tags = result.tagged_exported_program, result.partition_tags
    ticket = backend and Ticket(backend, frozenset(_programs.updates(program)))
    for node in filter(_graphs.is_operator, _graphs.host_nodes(program.graph_module)):
        if node.meta.get(_graphs.TAG) in tags:
            node.meta[_graphs.TAKEN_BY] = partitioner
            if ticket:
                node.meta.setdefault(TICKET, ticket)
        elif node.meta.pop(_graphs.TAKEN_BY, None):
            refuse(node, partitioner, f"{partitioner}.partition() removed its tag")

    def is_lowered(program: ExportedProgram) -> bool:
        return not any(
            node.op == "call_module"
            or (node.meta.get(_graphs.TAG) in tags and _graphs.is_operator(node))
            for node in _graphs.host_nodes(program.graph_module)
        )

    exir.watch(program, is_lowered, lambda program: _finish(program, whole))
    return result


def refuse(node: fx.Node, partitioner: str, reason: str) -> None:
    earlier = [e for e in node.meta.get(_graphs.REFUSALS, ()) if e != (partitioner, reason)]
    node.meta[_graphs.REFUSALS] = (*earlier, (partitioner, reason))


def fall_back(program: ExportedProgram, whole: Collection[OpOverload]) -> None:
    """Decompose the operators that were kept whole and then left to the host, which lacks them."""
    operators = filter(_graphs.is_operator, _graphs.host_nodes(program.graph_module))
    Decomposer().replace(program, [n for n in operators if exir.unwrap(n.target) in whole])


def _finish(program: ExportedProgram, whole: Collection[OpOverload]) -> None:
    exir.release_graphs()
    _untag(program)
    # lower() falls back after its last partitioner, since a later one may take the operator.
    if _graphs.UNDER_LOWER not in program.graph_module.meta:
        fall_back(program, whole)
        copies.protect_cond_results(program)
    validation.check_own_delegates(program)
    _programs.drop_unread(program)
    state.keep_initial_values(program)


def _untag(program: ExportedProgram) -> None:
    """ExecuTorch leaves old tags in control flow, where the next partitioner would trip on them."""
    for node in _graphs.host_nodes(program.graph_module):
        for key in (_graphs.TAG, _graphs.TAKEN_BY, TICKET):
            node.meta.pop(key, None)
