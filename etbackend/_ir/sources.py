"""Which of a model's tensors a program's tensor stands for, though it may be a copy.

A quantized program has state of its own, so that running it leaves the model alone. Methods that
were quantized one by one must still share what they shared in the model.
"""

import uuid
from collections.abc import Hashable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from etbackend._ir import tensors

# By storage, and then by the window on it. An address may be used again once it is freed.
_SOURCES = WeakIdKeyDictionary()


def source_of(tensor: Tensor) -> Hashable:
    """Return a key that is equal for a tensor and its stand-ins, and that holds no memory."""
    windows = _SOURCES.setdefault(tensor.untyped_storage(), {})
    return windows.setdefault(tensors.identity(tensor), uuid.uuid4())


def standing_for(source: Hashable, copy: Tensor) -> Tensor:
    """Note the source of a tensor in new memory, and return that tensor."""
    _SOURCES[copy.untyped_storage()] = {tensors.identity(copy): source}
    return copy
