"""Negative padding, which crops, for a kernel that refuses it."""

import torch
from torch import Tensor

from etbackend._compat import exir
from etbackend.host.correction import Case, correction


def _is_refused(case: Case) -> bool:
    return not exir.PADDING_CROPS and any(map(exir.may_be_negative, case.named["pad"]))


@correction("constant_pad_nd", when=_is_refused)
def crop_and_pad(x: Tensor, pad: list[int], value: float = 0) -> Tensor:
    """A dynamic amount may have either sign, so nothing here branches on it."""
    for side, amount in enumerate(pad):
        if exir.may_be_negative(amount):
            dim, is_end, cut = -1 - side // 2, side % 2, torch.sym_max(-amount, 0)
            x = x.narrow(dim, 0 if is_end else cut, x.shape[dim] - cut)
    return torch.constant_pad_nd(x, [torch.sym_max(amount, 0) for amount in pad], value)
