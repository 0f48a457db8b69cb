import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from etbackend._ir import meta, programs, tensors

_COPIED = 2 << 20  # Bytes of weights. To copy them all would double the memory that they take.


def keep_old_values(methods: dict[str, ExportedProgram]) -> None:
    """Cut the host's tensors loose from the model, which may be used again before `save`.

    State and the smallest weights are copied. The others get a digest, so that a change shows.
    """
    held = [(p, entry) for p in methods.values() for entry in programs.stored(p).values()]
    held.sort(key=lambda pair: (not pair[1].is_state, pair[1].tensor.nbytes))
    copies: dict[object, Tensor] = {}
    room = _COPIED
    for program, entry in held:
        key = tensors.identity(entry.tensor)
        if key not in copies and (entry.is_state or entry.tensor.nbytes <= room):
            copies[key] = _copy(entry.tensor)
            room -= 0 if entry.is_state else entry.tensor.nbytes
        if key in copies:
            programs.replace_tensor(program, entry, copies[key])
        else:  # A tensor of its own, which an assignment to the model's `.data` does not reach.
            programs.replace_tensor(program, entry, entry.tensor.detach())
            entry.node.meta[meta.DIGEST] = key, tensors.digest(entry.tensor)


def _copy(tensor: Tensor) -> Tensor:
    """Return a copy. Large zeros are NumPy's, which take no memory until they are written."""
    if tensor.nbytes > _COPIED and tensor.is_contiguous() and tensors.is_blank(tensor):
        zeros = torch.from_numpy(np.zeros(tensor.nbytes, np.uint8))
        return zeros.view(tensor.dtype).view(tensor.shape)
    return tensor.detach().clone()
