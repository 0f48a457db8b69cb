"""Calls of one ATen operator, taken from PyTorch's OpInfo samples.

An OpInfo describes a Python function. Running its samples shows which ATen calls it makes.
"""

import contextlib
import functools
import importlib
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from etbackend import _compat
from etbackend._compat import OpOverload, exir, pytree
from etbackend._ir.tensors import kind
from etbackend.errors import EtBackendError

# Operators whose samples are filed under other names.
_FILED_UNDER = {
    "batch_norm_legit_no_training": "batch_norm",
    "cdist_forward": "cdist",
    "col2im": "unfold",
    "convolution": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "embedding_dense": "embedding",
    "fft_c2c": "fft",
    "fft_c2r": "irfft irfft2",
    "fft_r2c": "rfft rfft2",
    "index": "getitem",
    "pdist_forward": "pdist",
    "to_copy": "to",
    **{f"{mode}_pad{n}d": "pad" for mode in ("reflection", "replication") for n in (1, 2, 3)},
    **dict.fromkeys(("upsample_bilinear2d", "upsample_nearest2d"), "interpolate"),
}


@dataclass(frozen=True, eq=False)
class Call:
    """An operator with its arguments."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(x, Tensor)]

    def map(self, change: Callable[[Tensor], Any]) -> "Call":
        args, kwargs = pytree.tree_map_only(Tensor, change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def on(self, tensors: Iterable[Tensor]) -> "Call":
        """Return it with these in the places of its tensors."""
        given = iter(tensors)
        return self.map(lambda _: next(given))

    def run(self) -> list[Tensor]:
        return pytree.tree_leaves(self.op(*self.args, **self.kwargs))

    def __str__(self) -> str:
        shown = self.map(kind)
        places = zip(_compat.schema(self.op).arguments, self.args, shown.args, strict=False)
        parts = [str(x) if isinstance(arg, Tensor) else f"{to.name}={x}" for to, arg, x in places]
        parts += (f"{key}={x}" for key, x in shown.kwargs.items())
        return f"{self.op}({', '.join(parts)})".replace("'", "")


def family(name: str) -> str:
    """Return what an operator's or an OpInfo's name has in common with its relatives' names."""
    name = name.rpartition(".")[2].strip("_").removeprefix("native_")
    return re.sub(r"(?<!^to)_copy$|_with_indices|_backward$", "", name)


def family_of(op: OpOverload) -> str:
    return family(op.overloadpacket.__name__)


def infos(op: OpOverload) -> list[Any]:
    """Return the OpInfos whose samples may call `op`."""
    names = _FILED_UNDER.get(family_of(op), family_of(op))
    return [info for name in names.split() for info in _by_family().get(name, ())]


@functools.cache
def _by_family() -> Mapping[str, list[Any]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = importlib.import_module(_compat.OPINFO_MODULE)
    except ModuleNotFoundError as error:
        raise EtBackendError(
            f"PyTorch's OpInfo samples import {error.name!r}, which is not installed. "
            "Install it with pip."
        ) from error
    found = defaultdict(list)
    for info in module.op_db:
        for name in {family(info.name), family(info.aten_name or info.name)}:
            found[name].append(info)
    return found


def from_samples(op: OpOverload, dtype: torch.dtype) -> Iterator[Call]:
    """Yield the calls of `op`, and of its other overloads, that the samples in `dtype` make."""
    for info in infos(op):
        if info.supports_dtype(dtype, "cpu"):
            for sample in info.sample_inputs("cpu", dtype, set_seed=False):
                args = (sample.input, *sample.args)
                yield from record(op, info.op, args, sample.kwargs)


def record(op: OpOverload, function: Any, args: Any, kwargs: Any) -> list[Call]:
    """Return the calls of any overload of `op` that a function makes, or that its gradient does."""
    recorder = _Recorder(op)
    is_gradient = recorder.name.endswith("_backward") or recorder.name == "col2im"  # Of `unfold`.

    def prepared(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(is_gradient and tensor.is_floating_point())

    # Inference mode lets the recorder see composite operators, such as `linear`.
    with contextlib.suppress(Exception), torch.inference_mode(not is_gradient):
        args, kwargs = pytree.tree_map_only(Tensor, prepared, (args, kwargs))
        with warnings.catch_warnings(action="ignore"), recorder:
            result = pytree.tree_leaves(function(*args, **kwargs))[0]
            if is_gradient:
                result.backward(torch.rand_like(result))
    return [call.map(_plain) for call in recorder.calls]


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


class _Recorder(_compat.TorchDispatchMode):
    def __init__(self, op: OpOverload) -> None:
        super().__init__()
        self.name = op.overloadpacket.__name__
        self.calls: list[Call] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_forward_only")
        if self.name in (name, f"{name}_copy"):
            if all(x.layout == torch.strided for x in Call(func, args, kwargs).tensors):
                self.calls.append(Call(func, args, kwargs))
            if not _compat.is_composite(func):
                return func(*args, **kwargs)
        decompose = exir.decompositions().get(func) if self.calls == [] else None
        if _compat.is_composite(func) or decompose:
            with self:
                result = (decompose or func.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)
