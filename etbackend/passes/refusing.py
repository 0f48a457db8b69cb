"""The passes that stop a program which would not run, or would give wrong numbers."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor
from torch.export import ExportedProgram

from etbackend import validation
from etbackend._ir import graphs, meta, mutation, programs, tensors
from etbackend.errors import EtBackendError
from etbackend.passes.runner import Method

_UNRUNNABLE = {"while_loop", "while_loop_stack_output", "associative_scan", "flex_attention"}


def refuse_without_data(program: ExportedProgram) -> None:
    """Refuse a tensor that is read and cannot be saved, because it is sparse or has no values."""
    held = {node: (entry.name, entry.tensor) for node, entry in programs.stored(program).items()}
    given = {node: (node.name, node.meta.get("val")) for node in programs.user_inputs(program)}
    for node, (name, tensor) in (held | given).items():
        if not node.users or not isinstance(tensor, Tensor):
            continue
        if not tensors.has_memory(tensor):
            raise EtBackendError(
                f"{name!r} has the layout {tensor.layout}, and ExecuTorch has only dense "
                "tensors. Replace it by its to_dense()."
            )
        if node in held and tensor.is_meta:
            raise EtBackendError(
                f"{name!r} is on the meta device, so it has no values to save. Load the "
                "weights first, as with load_state_dict(weights, assign=True)."
            )


def refuse_unrunnable(program: ExportedProgram) -> None:
    """Refuse the control flow that ExecuTorch lacks, while its source line is still known."""
    for node in graphs.operators(program.graph_module):
        if (name := graphs.op_name(node)) in _UNRUNNABLE:
            raise EtBackendError(
                f"ExecuTorch cannot run {name}, used at {graphs.source_line(node)}. Write it "
                "with torch.cond, map or scan, or as a Python loop of a fixed length."
            )


def refuse_aliased_state(methods: Sequence[Method]) -> None:
    """Refuse state that overlaps another tensor. Only in ATen do they still share memory."""
    entries = []
    for program in (method.program for method in methods):
        written = mutation.written(program.graph)
        entries += [replace(e, mutated=n in written) for n, e in programs.stored(program).items()]
    validation.refuse(validation.aliased_state(entries))


def refuse_changed_weights(program: ExportedProgram) -> None:
    """Refuse a weight that was too large for `keep_old_values` to copy, and has changed since."""
    for node, entry in programs.stored(program).items():
        identity, digest = node.meta.get(meta.DIGEST, (None, None))
        if identity == tensors.identity(entry.tensor) and digest != tensors.digest(entry.tensor):
            raise EtBackendError(
                f"{entry.name!r} has changed since lower(), so the file would mix old weights "
                "with new ones. Lower the model again, or save it before changing it."
            )
