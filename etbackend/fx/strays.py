"""Tensors that a module holds without having registered them."""

from torch import Tensor, nn

from etbackend import _compat
from etbackend.errors import EtBackendError


def register_stray_tensors(model: nn.Module) -> list[str]:
    """Register plain tensor attributes as non-persistent buffers, in place.

    `state_dict()` is unchanged. Tensors inside lists, dicts and other objects cannot be buffers;
    `lower` and `AutoTagPartitioner` find those by themselves.

    Returns:
        The dotted names of the new buffers.
    """
    if not isinstance(model, nn.Module):
        raise EtBackendError(f"Expected an nn.Module, not a {type(model).__name__}.")
    names = []
    for path, module in model.named_modules():
        recomputed = _compat.recomputed_attributes(module)
        for name, value in list(vars(module).items()):
            if isinstance(value, Tensor) and name not in recomputed and "." not in name:
                delattr(module, name)
                module.register_buffer(name, value, persistent=False)
                names.append(f"{path}.{name}" if path else name)
    return names
