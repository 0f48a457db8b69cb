"""The private ExecuTorch names that etbackend uses, and the differences between its versions."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import io
import operator
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from importlib.metadata import version
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Registers torch.ops.quantized_decomposed.
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir._serialize._cord import FileBackedData
from executorch.exir._serialize._flatbuffer_program import _patch_generated_flatbuffer_aliases
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize.data_serializer import DataPayload
from executorch.exir._serialize.generated import executorch_flatbuffer
from executorch.exir.backend import utils as backend_utils
from executorch.exir.backend.backend_details import PreprocessResult
from executorch.exir.dialects._ops import ops
from executorch.exir.dialects.edge._ops import EdgeOpOverload, EdgeOpOverloadPacket
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.passes.debug_handle_generator_pass import DebugHandleGeneratorPass
from executorch.exir.passes.executorch_prim_ops_registry import _EXECUTORCH_SYM_OPS
from executorch.exir.passes.replace_aten_with_edge_pass import DISALLOW_LIST
from executorch.exir.program._program import _transform as transform
from executorch.exir.tracer import _default_decomposition_table
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch._export.verifier import SpecViolationError
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etbackend._compat import FakeTensorMode, OpOverload, pytree

__all__ = ["FileBackedData", "NamedDataStore", "transform"]

VERSION = version("executorch")

# 1.5 copies a shared constant once for each reader, and misses those that read it in a list.
COPIES_INTO_LISTS = not VERSION.startswith("1.5.")

# 1.5 points C++'s standard streams at Python for the length of each call, which threads trip over.
REDIRECTS_STREAMS = VERSION.startswith("1.5.")

# 1.5's kernel for constant padding refuses a negative amount.
PADDING_CROPS = not VERSION.startswith("1.5.")

_NEVER_EDGE = (*DISALLOW_LIST, *_EXECUTORCH_SYM_OPS)

edge_ops = ops.edge
per_token_qparams = torch.ao.quantization.fx._decomposed.choose_qparams_per_token_asymmetric


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide the warnings of ExecuTorch's that our callers can do nothing about."""
    with warnings.catch_warnings():
        for message in (
            ".isinstance.treespec, LeafSpec.. is deprecated",
            "This API is experimental",
            "Mutation on a buffer in the model is detected",  # We keep the initial values.
        ):
            warnings.filterwarnings("ignore", message)
        yield


def load_runtime() -> Any:
    """Import the runtime, with the quantized kernels, which link against it."""
    with quiet():
        runtime = importlib.import_module("executorch.runtime")
        importlib.import_module("executorch.kernels.quantized")
    return runtime


def host_kernels() -> set[str]:
    """Return the kernels of the installed runtime, as `aten::add.out`."""
    return set(load_runtime().Runtime.get().operator_registry.operator_names)


def needs_kernel(op: OpOverload) -> bool:
    """Tell tensor operators from sizes, assertions and views, which the runtime does itself."""
    schema = op._schema
    makes_tensors = schema.is_mutable or any("Tensor" in str(each.type) for each in schema.returns)
    return makes_tensors and op is not torch.ops.aten.view_copy.default


def emitted_kernels(final: Any) -> set[str]:
    """Return the kernels that an `ExecutorchProgramManager` calls."""
    ops = [op for plan in final._emitter_output.program.execution_plan for op in plan.operators]
    return {f"{op.name}.{op.overload}".rstrip(".") for op in ops}


def kernel_name(op: OpOverload) -> str | None:
    """Return the kernel that the host needs for `op`, or None if it has no out variant."""
    try:
        return op.name() if op._schema.is_mutable else edge(op).to_out_variant().name()
    except (RuntimeError, AssertionError, AttributeError):
        return None


def start_thread_pool() -> None:
    """Start the runtime's thread pool ahead of any call.

    It logs as it starts, which releases the GIL. On 1.5 a second thread would then deadlock.
    """
    bindings = load_runtime().Runtime.get()._legacy_module
    with contextlib.redirect_stderr(io.StringIO()):  # It lists the files that this CPU lacks.
        bindings._threadpool_get_thread_count()


def unwrap(target: Any) -> Any:
    """Return the torch operator or packet behind an edge one, and anything else unchanged."""
    if isinstance(target, EdgeOpOverload):
        return target._op
    if isinstance(target, EdgeOpOverloadPacket):
        return target._parent_overload_packet
    return target


@functools.cache
def edge(op: OpOverload) -> Any:
    """Return the edge operator for a torch one."""
    return operator.attrgetter(str(op))(edge_ops)


@functools.cache
def decompositions() -> Mapping[OpOverload, Callable[..., Any]]:
    """Return what `to_edge` decomposes."""
    return dict(_default_decomposition_table().items())


def unchecked(preserve: Iterable[OpOverload] = ()) -> EdgeCompileConfig:
    """Return a config that skips the verifier, which re-runs the graph at every step."""
    return EdgeCompileConfig(_check_ir_validity=False, preserve_ops=list(preserve))


def verify(program: ExportedProgram) -> None:
    """Check that a program is well formed, and that no ATen operator has slipped into it.

    The edge verifier also wants the operators and dtypes that the host has, of every node.
    """

    class Verifier(_StructureOnly):  # type: ignore[valid-type,misc]
        dialect = "EDGE"

        def check_valid_edge_op(self, op: Any) -> None:
            if isinstance(op, OpOverload) and op not in _NEVER_EDGE:
                raise SpecViolationError(f"{op} is not an edge operator")

    Verifier()._check_graph_module(program.graph_module)


def methods(manager: EdgeProgramManager) -> dict[str, ExportedProgram]:
    return dict(manager._edge_programs)


def with_methods(
    manager: EdgeProgramManager, replacements: Mapping[str, ExportedProgram]
) -> EdgeProgramManager:
    result = copy.copy(manager)
    result._edge_programs = dict(replacements)
    return result


def add_constant_methods(manager: EdgeProgramManager, values: Mapping[str, Any]) -> None:
    """Those that it has keep their values. One that the manager is a copy of is not changed."""
    own = manager._config_methods or {}
    manager._config_methods = own | {name: x for name, x in values.items() if name not in own}


def set_etrecord(manager: EdgeProgramManager, record: Any) -> None:
    manager._etrecord = record


def move_named_data(manager: EdgeProgramManager, tag: str, keep: Collection[str]) -> None:
    """Send all the named data to one external file, but for the keys in `keep`."""
    stored = manager._named_data_store.get_named_data_store_output()
    manager._named_data_store = moved = NamedDataStore()
    for entries in (stored.pte_data, *stored.external_data.values()):
        for key, entry in entries.items():
            data, where = stored.buffers[entry.buffer_index], None if key in keep else tag
            moved.add_named_data(key, data, entry.alignment, where, entry.tensor_layout)


def add_named_data(manager: EdgeProgramManager, key: str, data: bytes) -> None:
    """Make it the first in a manager's `.pte`. One that the manager is a copy of is not changed."""
    stored = manager._named_data_store.get_named_data_store_output()
    manager._named_data_store = NamedDataStore()
    manager._named_data_store.add_named_data(key, data)
    manager._named_data_store.merge_named_data_store(stored)


def collect_named_data(manager: EdgeProgramManager) -> None:
    """Take in what its delegates have gained since `to_backend`."""
    for program in methods(manager).values():
        for delegate in program.graph_module.modules():
            if isinstance(delegate, LoweredBackendModule) and delegate.named_data_store_output:
                manager._named_data_store.merge_named_data_store(delegate.named_data_store_output)


def alignments(lowered_module: Any) -> list[int]:
    """Return the alignment of each entry of a delegate's named data."""
    if (stored := lowered_module.named_data_store_output) is None:
        return []
    tables = (stored.pte_data, *stored.external_data.values())
    return [entry.alignment for table in tables for entry in table.values()]


def named_data(stored: Any) -> dict[str, tuple[Any, int]]:
    """Return the data and the alignment of each entry that a backend has put in the `.pte`."""
    return {k: (stored.buffers[e.buffer_index], e.alignment) for k, e in stored.pte_data.items()}


def external_files(final: Any) -> dict[str, Any]:
    """Return the `.ptd` contents of an `ExecutorchProgramManager`, by tag."""
    return dict(final._tensor_data)


def empty_external_file(final: Any) -> Any:
    return final._data_serializer.serialize(DataPayload(buffers=[], named_data={}))


def pte_table(name: str) -> Any:
    """Return the generated reader for a table of ExecuTorch's program schema."""
    _patch_generated_flatbuffer_aliases()  # Its own set-up for these classes' circular imports.
    return getattr(getattr(executorch_flatbuffer, name), name)


def preprocess_result(blob: bytes, data: Any, handles: Any, backend: object) -> PreprocessResult:
    return PreprocessResult(blob, handles, data, _delegate_info_meta=backend)


def restate_delegate(delegate: Any, more_data: Any) -> None:
    """Take account of a change to the signature of a delegate's program, and add named data."""
    program, store = delegate.original_module, NamedDataStore()
    signature, (root, *others) = program.graph_signature, program.module_call_graph
    call = dataclasses.replace(
        root.signature,
        in_spec=pytree.tree_structure((tuple(signature.user_inputs), {})),
        out_spec=pytree.tree_structure(signature.user_outputs),
    )
    program._module_call_graph = [dataclasses.replace(root, signature=call), *others]
    for output in (delegate.named_data_store_output, more_data):
        store.merge_named_data_store(output)
    delegate._named_data_store_output = store.get_named_data_store_output()


def delegate_info(lowered_module: Any) -> object:
    """Return what `preprocess_result` was given as `backend`."""
    return (lowered_module.meta or {}).get("_delegate_info_meta")


def release_graphs() -> None:
    """Empty the two caches that would keep every lowered graph, and so every weight, for ever."""
    if clear := getattr(backend_utils.is_same_node, "cache_clear", None):  # Filled by to_backend.
        clear()
    for key in list(FakeTensorMode.cache):  # Filled by to_executorch.
        if any(isinstance(part, LoweredBackendModule) for part in key.key):
            FakeTensorMode.cache.pop(key, None)


_StructureOnly = EXIREdgeDialectVerifier(unchecked(), class_only=True)


def edge_program(graph: torch.fx.Graph, signature: Any, weights: dict[str, Any]) -> ExportedProgram:
    """Make a program of a graph of edge operators, without tracing it."""
    module = GraphModule(torch.nn.Module(), graph)
    return ExportedProgram(module, graph, signature, weights, {}, [], verifiers=[_StructureOnly])


def check_structure_only(program: ExportedProgram) -> None:
    """Let an edge program have operators and dtypes that the host lacks."""
    program._verifiers = [_StructureOnly]


def relabel(program: ExportedProgram, like: ExportedProgram) -> None:
    """Give a program whose operators are in both dialects the dialect of another."""
    _retarget(program, like.dialect)
    program._verifiers = like.verifiers


def label_as_edge(program: ExportedProgram) -> None:
    """Do the last steps of `to_edge`, to a program whose operators are in both dialects."""
    _retarget(program, "EDGE")
    program._verifiers = [EXIREdgeDialectVerifier(unchecked(), class_only=True)]
    DebugHandleGeneratorPass().call(program.graph_module)


def _retarget(program: ExportedProgram, dialect: str) -> None:
    for module in (m for m in program.graph_module.modules() if isinstance(m, GraphModule)):
        for node in module.graph.nodes:
            is_edge = isinstance(op := unwrap(node.target), OpOverload) and op not in _NEVER_EDGE
            node.target = edge(op) if is_edge and dialect == "EDGE" else op
        module.recompile()


@contextlib.contextmanager
def as_aten(module: GraphModule) -> Iterator[None]:
    """Give an edge graph ATen's operators for a block, in which it must not be run or edited."""
    bodies = (each for each in module.modules() if isinstance(each, GraphModule))
    targets = {node: node.target for body in bodies for node in body.graph.nodes}
    try:
        for node, target in targets.items():
            node.target = unwrap(target)
        yield
    finally:
        for node, target in targets.items():
            node.target = target


def to_edge_transform_and_lower(partitioner: Any, program: ExportedProgram) -> Any:
    """Call a partitioner, from a function with this name.

    Some look for the name on the stack, to learn whether their `ops_to_not_decompose` was heeded,
    as it is by `lower`. Without it XNNPACK and Core ML warn, and MLX and Core AI raise.
    """
    return partitioner(program)


class _Watched(ExportedProgram):
    """A tagged program that calls back when `to_backend` has finished with it.

    ExecuTorch has no hook after lowering, but on every route it validates the program last.
    """

    on_lowered: Callable[[ExportedProgram], None]
    is_lowered: Callable[[ExportedProgram], bool]

    @property  # type: ignore[misc]
    def verifier(self) -> Any:
        # Partitions inherit this. They are pieces of a graph that has just been verified whole.
        return _StructureOnly

    def _validate(self) -> None:  # type: ignore[misc]
        if self.is_lowered(self):
            on_lowered = self.on_lowered
            self.__class__ = ExportedProgram  # type: ignore[assignment]
            del self.on_lowered, self.is_lowered
            on_lowered(self)


def watch(
    program: ExportedProgram,
    is_lowered: Callable[[ExportedProgram], bool],
    on_lowered: Callable[[ExportedProgram], None],
) -> None:
    """Have `on_lowered` called once, at the first validation where `is_lowered` holds."""
    program.__class__ = _Watched
    vars(program).update(is_lowered=is_lowered, on_lowered=on_lowered)


def cancel_callback(program: ExportedProgram) -> None:
    """Keep a watched program from calling back. It still skips its intermediate validations."""
    if isinstance(program, _Watched):
        program.on_lowered = lambda program: None
