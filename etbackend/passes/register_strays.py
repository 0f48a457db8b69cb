from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from etbackend._ir import programs


def register_strays(program: ExportedProgram) -> None:
    """Make buffers of plain tensors, and of mutated parameters, which ExecuTorch never updates."""
    updates = programs.updates(program)
    for node, spec in programs.inputs(program).items():
        # ExecuTorch loses a copy from a buffer into state, but not one from a plain tensor.
        if spec.kind == InputKind.CONSTANT_TENSOR and node not in updates.values():
            spec.kind, spec.persistent = InputKind.BUFFER, False
        elif spec.kind == InputKind.PARAMETER and spec.target in updates:
            spec.kind, spec.persistent = InputKind.BUFFER, True
        # State that was computed from a parameter requires grad, and then cannot be written back.
        if spec.target in updates and node.meta["val"].requires_grad:
            node.meta["val"] = node.meta["val"].detach()
    for result in program.graph_signature.output_specs:
        if result.kind == OutputKind.PARAMETER_MUTATION:
            result.kind = OutputKind.BUFFER_MUTATION
    for name, value in program.constants.items():
        if isinstance(value, Tensor) and value.requires_grad:
            program.constants[name] = value.detach()
