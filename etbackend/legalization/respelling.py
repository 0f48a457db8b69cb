"""Writes a call as a chip would want it: with no number for a tensor, and no needless size."""

import math
from typing import Any

import torch
from torch import Tensor

from etbackend import _compat
from etbackend._compat import OpOverload, fakes
from etbackend.rewrites import tools


def respelled(op: OpOverload, args: Any) -> list[Any]:
    args, parameters = list(args), _compat.schema(op).arguments
    for index, given in enumerate(args):
        if isinstance(given, int | float) and str(parameters[index].type) == "Tensor":
            args[index] = tools.number(given, next(arg for arg in args if isinstance(arg, Tensor)))
    if op is torch.ops.aten.view_copy.default:
        args[1] = _sizes_for_a_view(args[0], list(map(fakes.simplified, args[1])))
    if op is torch.ops.aten.expand_copy.default:
        old = [None] * (len(args[1]) - args[0].dim()) + list(args[0].shape)
        pairs = zip(old, args[1], strict=True)
        args[1] = [-1 if not isinstance(n, int) and str(n) == str(o) else n for o, n in pairs]
    return args


def _sizes_for_a_view(x: Tensor, sizes: list[Any]) -> list[Any]:
    """Work out a -1 that is static, so that the one dynamic size can be the -1."""
    unknown = [n for n, size in enumerate(sizes) if not isinstance(size, int) or size == -1]
    for index in unknown:
        if len(unknown) == 1 or str(sizes[index]) == "-1":
            size = fakes.simplified(x.numel() // math.prod(tools.resized(sizes, index)))
            sizes[index] = size if isinstance(size, int) else -1
    dynamic = [n for n in unknown if not isinstance(sizes[n], int) or sizes[n] == -1]
    return tools.resized(sizes, dynamic[0], -1) if len(dynamic) == 1 else sizes
