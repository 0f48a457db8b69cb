"""The passes that decompose operators, each as late as a partitioner may want it whole."""

import contextlib
import contextvars
from collections.abc import Iterable

from executorch.exir import to_edge
from torch import fx
from torch.export import ExportedProgram

from etbackend import _progress
from etbackend._compat import OpOverload, exir
from etbackend._ir import decomposition, graphs, meta, quantization
from etbackend.backend.operators import can_stay_whole
from etbackend.errors import EtBackendError, summary
from etbackend.passes.relabelling import relabelled
from etbackend.passes.runner import Method

# ExecuTorch fixes the arguments of the hook, so a partitioner has to ask who is calling it.
_converting = contextvars.ContextVar("converting", default=False)
is_converting = _converting.get


def convert_to_edge(method: Method) -> None:
    """Run `to_edge`, keeping whole every operator that one of the partitioners may take."""
    program = method.program
    token = _converting.set(True)
    try:
        for partitioner in method.partitioners:
            program = partitioner.transform_for_pre_decomposition(program)
    finally:
        _converting.reset(token)
    for partitioner in method.partitioners:
        wanted, _ = partitioner.ops_to_not_decompose(program)
        method.preserved_ops.update(filter(can_stay_whole, wanted))
    _progress.report("convert_to_edge")  # The partitioners have run passes of their own.
    edge = relabelled(program, method.preserved_ops) or _to_edge(program, method.preserved_ops)
    method.aten, method.program = program, edge
    meta.keep_records(program.graph_module, edge.graph_module)


def _to_edge(program: ExportedProgram, whole: Iterable[OpOverload]) -> ExportedProgram:
    try:
        return to_edge(program, compile_config=exir.unchecked(whole)).exported_program()
    except Exception as error:
        remedy = "Rewrite that part of the model."
        if "is mutated in the forward method" in str(error):  # torch has no type for this error.
            remedy = "Make that tensor a buffer or an attribute, and give lower() the module."
        raise EtBackendError(
            f"ExecuTorch cannot convert the model to its edge dialect ({summary(error)}). {remedy}"
        ) from error


def decompose_refused(method: Method) -> None:
    """Decompose the whole operators that no partitioner takes, so that one can take the parts."""
    module = method.program.graph_module
    whole = [n for n in graphs.operators(module) if exir.unwrap(n.target) in method.preserved_ops]
    asked, taken = set[fx.Node](), set[fx.Node]()
    for partitioner, target in zip(method.partitioners, method.targets, strict=True):
        # ExecuTorch asks before `to_edge`, so the test of another partitioner expects ATen.
        with contextlib.nullcontext() if target else exir.as_aten(module):
            ops, is_taken = partitioner.ops_to_not_decompose(method.program)
            wanted = [node for node in whole if exir.unwrap(node.target) in ops]
            asked.update(wanted)
            taken.update(n for n in wanted if n in taken or is_taken is None or is_taken(n))
    refused = [node for node in whole if node in asked and node not in taken]
    for weight in filter(quantization.is_intx, (x for n in refused for x in n.all_input_nodes)):
        graphs.stand_alone(weight)  # Or XNNPACK 1.5 multiplies by the integers, with no scales.
    decomposition.decompose(refused)


def decompose_left_on_host(method: Method) -> None:
    """Decompose the operators that were kept whole and then left to the host, which lacks them."""
    nodes = graphs.operators(method.program.graph_module)
    decomposition.decompose(n for n in nodes if exir.unwrap(n.target) in method.preserved_ops)
