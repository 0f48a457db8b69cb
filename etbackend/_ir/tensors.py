"""Questions about a tensor's memory."""

import hashlib
from collections.abc import Sequence
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from etbackend import _compat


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
