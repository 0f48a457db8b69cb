"""Integers of fewer than eight bits, several to a byte."""

import torch
from torch import Tensor

from etbackend.errors import EtBackendError


def pack(integers: Tensor, bits: int) -> Tensor:
    """Return bytes that hold `8 // bits` neighbours along the last dimension, the first lowest.

    Signed integers are in two's complement. Each row starts a new byte, and ends with zero bits.

    Args:
        integers: In int8 or uint8, such as a weight's `data`.
        bits: 1, 2, 4 or 8. Round `Quantization.bits` up to one of them.
    """
    if not isinstance(integers, Tensor):
        raise EtBackendError(
            f"pack() takes a tensor, not a {type(integers).__name__}. Give a weight's `data`, "
            "which it has in compile() and not yet in a check."
        )
    shifts = _shifts(bits, integers.dtype)
    low = -(1 << bits - 1) if integers.dtype.is_signed else 0
    least, most = map(int, integers.aminmax()) if integers.numel() else (0, 0)
    if least < low or most >= low + (1 << bits):
        raise EtBackendError(
            f"Integers from {least} to {most} do not fit in {bits} bits. Pack them in more."
        )
    fields = torch.atleast_1d(integers).view(torch.uint8) & (1 << bits) - 1
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % len(shifts)))
    packed = torch.zeros_like(fields[..., :: len(shifts)], memory_format=torch.contiguous_format)
    for place, shift in enumerate(shifts):
        packed |= fields[..., place :: len(shifts)] << shift
    return packed


def unpack(packed: Tensor, bits: int, length: int, dtype: torch.dtype = torch.int8) -> Tensor:
    """Return the integers that `pack` was given, whose last dimension had this `length`."""
    shifts = _shifts(bits, dtype)
    needed = -(-length // len(shifts))
    if packed.dtype != torch.uint8 or packed.shape[-1:] != (needed,):
        raise EtBackendError(
            f"Rows of {length} integers of {bits} bits are {needed} bytes in uint8, and this is a "
            f"{packed.dtype} tensor of shape {list(packed.shape)}. Give what pack() returned."
        )
    # Each field goes to the top of its byte, so that the shift back down extends its sign.
    fields = [(packed << 8 - bits - shift).view(dtype) >> 8 - bits for shift in shifts]
    return torch.stack(fields, -1).flatten(-2)[..., :length]


def _shifts(bits: int, dtype: torch.dtype) -> range:
    if bits not in (1, 2, 4, 8):
        raise EtBackendError(f"A byte divides into fields of 1, 2, 4 or 8 bits, not {bits!r}.")
    if dtype not in (torch.int8, torch.uint8):
        raise EtBackendError(f"Only int8 and uint8 are packed, not {dtype}. Store it as it is.")
    return range(0, 8, bits)
