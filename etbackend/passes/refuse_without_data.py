from torch import Tensor
from torch.export import ExportedProgram

from etbackend._ir import programs, tensors
from etbackend.errors import EtBackendError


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
