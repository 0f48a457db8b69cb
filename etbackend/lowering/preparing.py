"""`prepare()`: the edits of `lower`, for a program that goes through plain `to_backend`."""

from collections.abc import Mapping
from typing import TypeVar

from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from etbackend._compat import OpOverload, exir
from etbackend._ir import graphs, programs
from etbackend.backend.operators import can_stay_whole
from etbackend.errors import EtBackendError, require_method
from etbackend.lowering import tracing
from etbackend.lowering.manager import LoweredProgram, assumed_by
from etbackend.passes import stages
from etbackend.passes.runner import Method, run

Edge = TypeVar("Edge", EdgeProgramManager, ExportedProgram)


@tracing.exclusively()
def prepare(edge: Edge, partitioner: Partitioner | Mapping[str, Partitioner]) -> Edge:
    """Return a copy of an edge program, edited as `lower` would before this partitioner runs.

    It legalizes, folds constants, moves weights into branches and keeps integers at the cuts. Use
    it as `prepare(to_edge(program), partitioner).to_backend(partitioner)`.

    Args:
        edge: What `to_edge` returned, or one of its programs.
        partitioner: One for all the methods, or a dict keyed by method name.
    """
    is_manager = isinstance(edge, EdgeProgramManager)
    if not is_manager and getattr(edge, "dialect", None) != "EDGE":
        raise EtBackendError(
            f"prepare() takes what to_edge() returns, not this {type(edge).__name__}. "
            "Call to_edge(export(model, args)) first, or use etbackend.lower()."
        )
    given = exir.methods(edge) if is_manager else {"forward": edge}
    chosen = _by_method(partitioner, given)
    methods = [_method(name, program, chosen.get(name)) for name, program in given.items()]
    assumed = assumed_by(edge, methods)
    run(stages.ON_EDGE + stages.FOR_A_PARTITIONER, methods)
    if not is_manager:
        return methods[0].program
    manager = exir.with_methods(edge, {method.name: method.program for method in methods})
    return LoweredProgram.of(manager, assumed)


def _by_method(given: object, methods: Mapping[str, object]) -> Mapping[str, Partitioner]:
    chosen = given if isinstance(given, Mapping) else dict.fromkeys(methods, given)
    for name, partitioner in chosen.items():
        require_method(name, methods)
        if not isinstance(partitioner, Partitioner):
            raise EtBackendError(
                f"{partitioner!r} is not a partitioner. Pass the one that to_backend() will get, "
                "such as AutoTagPartitioner(MyBackend())."
            )
    return chosen


def _method(name: str, given: ExportedProgram, partitioner: Partitioner | None) -> Method:
    program = programs.copy_program(given)
    exir.check_structure_only(program)
    ops = {exir.unwrap(node.target) for node in graphs.operators(program.graph_module)}
    whole = {op for op in ops if isinstance(op, OpOverload) and can_stay_whole(op)}
    return Method(program, name, [partitioner] if partitioner else [], whole)
