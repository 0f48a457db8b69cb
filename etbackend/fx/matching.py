"""Tell from its values whether a tensor was made from another."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

_SAMPLES = 64
# Observers clip outliers, so a few elements of a quantized tensor may be far from their source.
_AGREEMENT = 0.9


def has_values(tensor: Tensor) -> bool:
    """Whether a tensor is an ordinary one, with elements that can be read."""
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
    is_plain = type(tensor) in (Tensor, nn.Parameter)
    return is_plain and is_dense and tensor.device.type == "cpu" and tensor.numel() > 0


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are interchangeable as long as neither is written to."""
    if first is second:
        return True
    comparable = has_values(first) and has_values(second) and first.dtype == second.dtype
    return comparable and torch.equal(first, second)


class Fingerprint:
    """A sample of a tensor's elements, by which to recognize it in its source.

    `step` is the size of a quantization step at each element, or None for exact values.
    """

    def __init__(self, values: Tensor, step: Tensor | None = None) -> None:
        self._values = torch.atleast_1d(values.detach().squeeze())
        self._exact = step is None
        generator = torch.Generator().manual_seed(0)
        positions = torch.arange(min(values.numel(), _SAMPLES))
        if values.numel() > _SAMPLES:
            positions = torch.randint(values.numel(), (_SAMPLES,), generator=generator)
        self._index = torch.stack(torch.unravel_index(positions, self._values.shape))
        self._sample = self._values[tuple(self._index)]
        # Rounding costs half a step, and a fractional zero point up to one more.
        self._slack = torch.zeros(len(positions))
        if step is not None:
            self._slack = 1.501 * step.reshape(self._values.shape)[tuple(self._index)]

    @property
    def distinctive(self) -> bool:
        """Whether a match is too unlikely to be chance, unlike one with a scalar or with zeros."""
        if self._sample.is_complex():
            return len(self._sample) >= 4
        return len(self._sample) >= 4 and len(self._sample.unique()) >= 3

    def is_all_of(self, source: Tensor) -> bool:
        """Whether the tensor is `source`, perhaps cast, reshaped or permuted."""
        if source.numel() != self._values.numel():
            return False
        reshaped = source.detach().reshape(self._values.shape)
        views = itertools.chain([reshaped], self._permutations(source))
        return any(self._found_along(view, 0) for view in views if view.shape == reshaped.shape)

    def is_part_of(self, source: Tensor) -> bool:
        """Whether the tensor is a slice of `source` along one dimension, perhaps permuted."""
        if source.numel() <= self._values.numel() or not self.distinctive:
            return False
        for view in self._permutations(source):
            shape = (1,) * (view.ndim - self._values.ndim) + tuple(self._values.shape)
            if len(shape) == view.ndim:
                cut = [dim for dim, size in enumerate(shape) if size != view.shape[dim]]
                if len(cut) == 1 and self._found_along(view, cut[0]):
                    return True
        return False

    def _permutations(self, source: Tensor) -> Iterator[Tensor]:
        source = torch.atleast_1d(source.detach().squeeze())
        yield source
        if 2 <= source.ndim <= 4:
            for order in list(itertools.permutations(range(source.ndim)))[1:]:
                yield source.permute(order)

    def _found_along(self, view: Tensor, dim: int) -> bool:
        """Slide the sample along one dimension of `view`, which is otherwise of its shape."""
        if view.is_complex() != self._values.is_complex():
            return False
        missing = view.ndim - self._values.ndim
        values = self._values[(None,) * missing]
        index = nn.functional.pad(self._index, (0, 0, missing, 0))
        length = values.shape[dim]
        # The windows come first, and then the dimensions of `values`.
        windows = view.unfold(dim, length, 1).movedim(dim, 0).movedim(-1, dim + 1)
        found = windows[(slice(None), *index)].to(values.dtype)
        if self._exact:
            offsets = (found == self._sample).all(dim=1).nonzero().flatten().tolist()
            return any(torch.equal(windows[at].to(values.dtype), values) for at in offsets)
        close = (found - self._sample).abs() <= self._slack
        return bool((close.float().mean(dim=1) >= _AGREEMENT).any())
