"""Questions about a tensor's memory and type, and copies and examples of one."""

import hashlib
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from etbackend import _compat, _text
from etbackend._compat import pytree


def has_memory(value: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor with a storage, which a sparse or an uninitialized one lacks."""
    is_made = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return is_made and getattr(value, "layout", None) == torch.strided


def is_dense(tensor: Tensor) -> bool:
    """Whether its memory holds its values, in one of the two layouts that ExecuTorch takes."""
    if is_lazy_view(tensor):
        return False
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def is_lazy_view(tensor: Tensor) -> bool:
    """Whether PyTorch has only noted that it is the conjugate, or the negation, of its memory."""
    return tensor.is_conj() or tensor.is_neg()


def row_major(tensor: Tensor) -> Tensor:
    """Return the same values, in row-major memory that holds them as they are."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def identity(tensor: Tensor) -> tuple[object, ...]:
    """Return a key that is equal for tensors that are the same window on the same memory."""
    window = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    return (_compat.storage_id(tensor), *window, tensor.is_conj(), tensor.is_neg())


def raw(tensor: Tensor) -> memoryview:
    """Return the elements in row-major order, without a copy when they already are."""
    flat = row_major(tensor.detach().cpu()).reshape(-1)
    if not flat.numel():
        return memoryview(b"")
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def copy(tensor: Tensor) -> Tensor:
    """Return the same values in new memory, as a parameter if they were one."""
    values = tensor.detach().clone()
    return nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values


def same_bytes(one: Tensor, other: Tensor) -> bool:
    return np.array_equal(np.frombuffer(raw(one), np.uint8), np.frombuffer(raw(other), np.uint8))


def digest(tensor: Tensor) -> bytes:
    in_memory_order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    return hashlib.sha256(raw(tensor.permute(in_memory_order))).digest()


def is_blank(tensor: Tensor) -> bool:
    """Whether every byte is zero, so that zeroed memory can stand for it."""
    return not np.frombuffer(raw(tensor), np.uint8).any()


def overlap(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors have an element of memory in common."""
    if _compat.storage_id(one) != _compat.storage_id(other) or not one.numel() or not other.numel():
        return False
    touched = torch.zeros(one.untyped_storage().nbytes(), dtype=torch.bool)

    def footprint(tensor: Tensor) -> Tensor:
        width = tensor.element_size()
        strides = [stride * width for stride in tensor.stride()]
        shape, offset = [*tensor.shape, width], tensor.storage_offset() * width
        return touched.as_strided(shape, [*strides, 1], offset)

    footprint(one).fill_(True)
    return bool(footprint(other).any())


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """Return the order of dimensions that undoes `permute(order)`."""
    return tuple(map(list(order).index, range(len(order))))


def clones(nest: Any) -> Any:
    """Return a nest of inputs or results, with a copy in the place of each tensor."""
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), nest)


def kind(value: object) -> str:
    """Return a tensor's type, as `float32[2, 16]`, or the class of anything else."""
    if isinstance(value, Tensor):
        return _text.signature(value.dtype, value.shape)
    return type(value).__name__


def fits(shape: Sequence[int], traced: Sequence[Any]) -> bool:
    """Whether a shape has the rank and the static sizes of one that was traced."""
    pairs = zip(shape, traced, strict=False)
    return len(shape) == len(traced) and all(a == b for a, b in pairs if isinstance(b, int))


def example(val: Any, is_zero: bool = False) -> Any:
    """Return a number, or a tensor that is empty or zero, at the sizes of a traced `val`."""
    if isinstance(val, Tensor):
        shape, strides = pytree.tree_map(example, (list(val.shape), list(val.stride())))
        empty = torch.empty_strided(shape, strides, dtype=val.dtype)
        return empty.zero_() if is_zero else empty
    if isinstance(val, torch.SymInt):
        return 2 if val.node.hint is None else int(val.node.hint)
    return val
