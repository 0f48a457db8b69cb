"""Presents a `Backend` to ExecuTorch, which wants a `BackendDetails` class with a static method."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from etbackend import _progress, validation
from etbackend._compat import exir
from etbackend._ir import graphs, meta, programs, state
from etbackend.backend.base import Backend
from etbackend.backend.declarations import Unsupported
from etbackend.backend.weights import Spool
from etbackend.compiling import compile_partition
from etbackend.errors import EtBackendError

INPUT_COUNT = "etbackend.inputs"  # A compile spec: the runtime does not say where outputs start.


@dataclass(frozen=True)
class CompileJob:
    """Carries a partitioner's own backend instance to `preprocess`, with no registry between."""

    backend: Backend
    mutated: frozenset[str]
    """The buffers that the partition's method changes."""
    spool: Spool = field(default_factory=Spool)

    def __deepcopy__(self, memo: object) -> "CompileJob":
        return self


@functools.cache  # ExecuTorch finds subclasses through weak references.
def adapter(backend_id: str) -> type:
    """Return the one `BackendDetails` subclass that stands for every backend with this id."""
    if backend_id in (cls.__name__ for cls in BackendDetails.__subclasses__()):
        raise EtBackendError(
            f"ExecuTorch already has a backend named {backend_id!r}. Rename the class, "
            "or give it another `id`."
        )
    members = {
        "preprocess": staticmethod(_preprocess),
        "preprocess_multimethod": staticmethod(_preprocess_methods),
        "copy_exported_program_for_preprocess": staticmethod(lambda program, specs: program),
        "is_etbackend_adapter": True,
    }
    return type(backend_id, (BackendDetails,), members)


def _preprocess_methods(
    methods: Mapping[str, list[ExportedProgram]], specs: Mapping[str, list[list[CompileSpec]]]
) -> dict[str, list[PreprocessResult]]:
    _refuse_split_state(methods)
    spool, total = Spool(), sum(map(len, methods.values()))
    done: dict[str, list[PreprocessResult]] = {method: [] for method in methods}
    for method, partitions in methods.items():
        for program, own_specs in zip(partitions, specs[method], strict=True):
            _progress.report(f"compiling delegate {sum(map(len, done.values())) + 1} of {total}")
            done[method].append(_preprocess(program, own_specs, spool))
    return done


def _refuse_split_state(methods: Mapping[str, list[ExportedProgram]]) -> None:
    """A partitioner sees one method at a time. This is the first place that sees them all."""
    owned, used, changed = {}, {}, {}
    for method, partitions in methods.items():
        owned[method] = [entry for p in partitions for entry in programs.stored(p).values()]
        changed[method] = _job(partitions[0]).mutated
        used[method] = changed[method] | {entry.name for entry in owned[method]}
    validation.refuse(validation.split_state(owned, state.shared_state(used, changed)))


def _job(program: ExportedProgram) -> CompileJob:
    for node in graphs.operators(program.graph_module):
        if meta.JOB in node.meta:
            return node.meta[meta.JOB]
    raise EtBackendError(
        "An etbackend.Backend was reached by its id alone, so there is no instance to compile "
        "with. Lower through AutoTagPartitioner(MyBackend())."
    )


def _preprocess(
    program: ExportedProgram, specs: list[CompileSpec], spool: Spool | None = None
) -> PreprocessResult:
    job, options = _job(program), {spec.key: spec.value for spec in specs}
    if INPUT_COUNT in options:
        raise EtBackendError("Two partitions share one list of compile specs. Give each its own.")
    for node in program.graph.nodes:
        node.meta.pop(meta.JOB, None)
    if graphs.tensor_attributes(program.graph_module):  # ExecuTorch left them out of the signature.
        programs.restore_invariants(program)
    result = compile_partition(job.backend, program, options, spool or job.spool)
    if isinstance(result, Unsupported):
        first = graphs.operators(program.graph_module)[0]
        raise EtBackendError(
            f"{type(job.backend).__name__}.compile() refused the partition that starts at "
            f"{graphs.source_line(first) or first.name}: {result.reason}. Refuse its operators in "
            "a check, or the partition in keep(), and the host will run them."
        )
    specs.append(CompileSpec(INPUT_COUNT, str(result.input_count).encode()))
    return exir.preprocess_result(result.blob, result.named_data, result.debug_handles, job.backend)
