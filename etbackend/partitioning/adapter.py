"""Presents a `Backend` to ExecuTorch, which wants a `BackendDetails` class with a static method."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from etbackend import validation
from etbackend._compat import exir
from etbackend._ir import graphs, meta, mutation, programs
from etbackend.backend.base import Backend
from etbackend.backend.device import INPUT_COUNT
from etbackend.compiling import Compiler, Task
from etbackend.compiling.handles import debug_handles
from etbackend.errors import EtBackendError


@dataclass(frozen=True)
class CompileJob:
    """Carries a partitioner's own backend instance to `preprocess`, with no registry between."""

    backend: Backend
    mutated: frozenset[str]
    """The buffers that the partition's method changes."""
    compiler: Compiler = field(default_factory=Compiler)

    def __deepcopy__(self, memo: object) -> "CompileJob":
        return self


def compile_with(program: ExportedProgram, compiler: Compiler) -> None:
    """Have the partitions of a tagged program compiled by this, and not each method's own."""
    for node in graphs.operators(program.graph_module):
        if meta.JOB in node.meta:
            node.meta[meta.JOB] = replace(node.meta[meta.JOB], compiler=compiler)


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
    tasks = []
    for method, partitions in methods.items():
        for index, program in enumerate(partitions):
            title = f"partition {index + 1} of {len(partitions)} of {method!r}"
            tasks.append(_task(program, specs[method][index], title))
    results = _compile(tasks, itertools.chain(*(specs[method] for method in methods)))
    return {method: [next(results) for _ in partitions] for method, partitions in methods.items()}


def _preprocess(program: ExportedProgram, specs: list[CompileSpec]) -> PreprocessResult:
    return next(_compile([_task(program, specs, "a partition")], [specs]))


def _refuse_split_state(methods: Mapping[str, list[ExportedProgram]]) -> None:
    """A partitioner sees one method at a time. This is the first place that sees them all."""
    owned, used, changed = {}, {}, {}
    for method, partitions in methods.items():
        owned[method] = [entry for p in partitions for entry in programs.stored(p).values()]
        changed[method] = _job(partitions[0]).mutated
        used[method] = changed[method] | {entry.name for entry in owned[method]}
    validation.refuse(validation.split_state(owned, mutation.shared_state(used, changed)))


def _job(program: ExportedProgram) -> CompileJob:
    for node in graphs.operators(program.graph_module):
        if meta.JOB in node.meta:
            return node.meta[meta.JOB]
    raise EtBackendError(
        "An etbackend.Backend was reached by its id alone, so there is no instance to compile "
        "with. Lower through AutoTagPartitioner(MyBackend())."
    )


def _task(program: ExportedProgram, specs: list[CompileSpec], title: str) -> Task:
    if graphs.tensor_attributes(program.graph_module):  # ExecuTorch left them out of the signature.
        programs.restore_invariants(program)
    return Task(_job(program).backend, program, {spec.key: spec.value for spec in specs}, title)


def _compile(
    tasks: Sequence[Task], all_specs: Iterable[list[CompileSpec]]
) -> Iterator[PreprocessResult]:
    compiler = _job(tasks[0].program).compiler
    for node in (node for task in tasks for node in task.program.graph.nodes):
        node.meta.pop(meta.JOB, None)
    results = compiler.compile(tasks)
    for task, specs, (graph, result) in zip(tasks, all_specs, results, strict=True):
        if any(spec.key == INPUT_COUNT for spec in specs):
            raise EtBackendError(
                "Two partitions share one list of compile specs. Give each its own."
            )
        specs.append(CompileSpec(INPUT_COUNT, str(len(graph.inputs)).encode()))
        task.program.graph_module.meta[meta.ARTIFACTS] = result.artifacts
        handles = debug_handles(task.backend, graph, result.events)
        yield exir.preprocess_result(result.blob, result.named_data, handles, task.backend)
