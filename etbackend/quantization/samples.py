"""From calibration data as people have it to calls that are like the example."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from etbackend import _progress, _text
from etbackend._compat import pytree
from etbackend._ir import programs, tensors
from etbackend.errors import EtBackendError

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""Positional and keyword inputs."""


def calls_in(calibration: Any, example: Call, program: ExportedProgram) -> list[Call]:
    """Return the samples as calls, each with a batch of the program's own size."""
    if isinstance(calibration, Tensor | np.ndarray | Mapping):
        calibration = [calibration]
    if isinstance(calibration, str | bytes) or not can_iterate(calibration):
        raise EtBackendError(
            f"`calibration` is a {type(calibration).__name__}. Give an iterable of argument "
            "tuples, such as [(x,) for x in samples], or one large batch."
        )
    structure, samples = pytree.tree_structure(example), []
    for number, sample in enumerate(calibration):
        _progress.report(f"reading sample {number + 1}")
        samples.append(_inputs(sample, example, program, f"sample {number}"))
    calls = [structure.unflatten(x) for inputs in _joined(samples) for x in _batches(inputs)]
    if not calls:
        raise EtBackendError(
            "`calibration` is empty, so no scale can be chosen. Give some typical inputs, as "
            "[(x,) for x in samples]. A generator is empty once it has been used."
        )
    return calls


def one_call(sample: Any, example: Call, program: ExportedProgram, place: str) -> Call:
    """Return a step of a sequence. It is never split or filled up, since it moves the state on."""
    inputs = _inputs(sample, example, program, place)
    for each in inputs:
        if each.batches is not None:
            raise each.misfit()
    return pytree.tree_structure(example).unflatten([each.piece(0) for each in inputs])


def _inputs(sample: Any, example: Call, program: ExportedProgram, place: str) -> list["_Input"]:
    wanted = programs.input_vals(program)
    for index, given in enumerate(pytree.tree_leaves(example)):
        is_float = isinstance(given, Tensor) and given.is_floating_point()
        if is_float and not wanted[index].is_floating_point():  # It was given `integer_io`.
            wanted[index] = wanted[index].float()
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    leaves = _leaves(sample, example, names[: len(example[0])], place)
    places = (f"Input {index} of calibration {place}" for index in range(len(leaves)))
    return list(map(_Input, leaves, wanted, places))


def can_iterate(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")  # As a Dataset has.


def _leaves(sample: Any, example: Call, names: Sequence[str], place: str) -> list[Any]:
    """Return a sample's inputs in the order of the example's, by the first reading that fits."""
    for args, given in _readings(sample, names, [*example[1]]):
        if given.keys() <= example[1].keys():
            kwargs = {key: given.get(key, value) for key, value in example[1].items()}
            if (leaves := _in_order((args, kwargs), example)) is not None:
                return leaves
    keys = f": it has the keys {list(sample)}" if isinstance(sample, Mapping) else ""
    raise EtBackendError(
        f"Calibration {place} is not like the example inputs{keys}. Give a tuple of "
        f"{_text.count(len(example[0]), 'input')}, or a dict of "
        f"{', '.join([*names, *example[1]])}, without any labels."
    )


def _readings(
    sample: Any, names: Sequence[str], keywords: Sequence[str]
) -> Iterator[tuple[Sequence[Any], Mapping[str, Any]]]:
    """Yield the positional and the keyword inputs that a sample may mean."""
    if isinstance(sample, Mapping) and all(name in sample for name in names):
        is_complete = all(key in sample for key in keywords)  # Any others are then labels.
        others = keywords if is_complete else [key for key in sample if key not in names]
        yield [sample[name] for name in names], {key: sample[key] for key in others}
    if isinstance(sample, tuple | list):
        yield sample, {}
        if len(sample) == len(names) + len(keywords):
            yield sample[: len(names)], dict(zip(keywords, sample[len(names) :], strict=True))
        if len(sample) == 2 and isinstance(sample[0], tuple | list):
            yield from [(sample[0], sample[1])] if isinstance(sample[1], Mapping) else []
    yield [sample], {}
    if not names and keywords:
        yield [], {keywords[0]: sample}


def _in_order(given: Any, example: Any) -> list[Any] | None:
    """Return the leaves, or None if they nest otherwise. A list will do for a tuple."""
    if isinstance(example, Mapping):
        if not isinstance(given, Mapping) or given.keys() != example.keys():
            return None
        given, example = [given[key] for key in example], list(example.values())
    if not isinstance(example, tuple | list):
        leaves, structure = pytree.tree_flatten(given)
        is_alike = structure == pytree.tree_structure(example) and not isinstance(given, Mapping)
        return leaves if is_alike else None
    if not isinstance(given, tuple | list) or len(given) != len(example):
        return None
    parts = list(map(_in_order, given, example))
    if any(part is None for part in parts):
        return None
    return [leaf for part in parts for leaf in part or ()]


class _Input:
    """One input of a sample, as a tensor of our own in the example's dtype and rank."""

    def __init__(self, value: Any, val: Any, place: str) -> None:
        self.value, self._val, self._place = value, val, place
        self.batches: float | None = None
        """How many of the program's batches it holds, if that is not just one."""
        self.rows: Tensor | None = None
        """Its rows, if those do not fill whole batches."""
        if not isinstance(val, Tensor):
            return
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            self.value = torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
        if not isinstance(self.value, Tensor) or _dtype_class(self.value) != _dtype_class(val):
            raise self.misfit()
        x = self.value.detach().to("cpu", val.dtype, copy=True)
        if x.isnan().any() or x.eq(math.inf).any():
            raise EtBackendError(
                f"{place} has NaN or infinity in it, which would spoil every scale. Leave the "
                "sample out, or fix what made it."
            )
        if x.dim() == val.dim() - 1:  # One member of a batch.
            x = x[None]
        has_its_rows = x.dim() == val.dim() and tensors.fits(x.shape[1:], val.shape[1:])
        if x.dim() == val.dim() + 1 and tensors.fits(x.shape[1:], val.shape):  # Several, stacked.
            self.pieces, self.batches = x.unbind(), len(x)
        elif tensors.fits(x.shape, val.shape):
            self.pieces = (x,)
        elif has_its_rows and len(x) and len(val):
            # A short batch is filled up with rows that it has already.
            rows = torch.arange(math.ceil(len(x) / len(val)) * len(val)) % len(x)
            self.pieces, self.batches = x[rows].split(len(val)), len(x) / len(val)
            self.rows = x if len(x) % len(val) else None
        else:
            raise self.misfit()

    def piece(self, index: int) -> Any:
        if not isinstance(self._val, Tensor):
            return self.value
        return self.pieces[0 if self.batches is None else index]

    def joined(self, *others: "_Input") -> "_Input":
        rows = [each.rows for each in (self, *others) if each.rows is not None]
        return _Input(torch.cat(rows), self._val, self._place)

    def misfit(self) -> EtBackendError:
        return EtBackendError(
            f"{self._place} is a {tensors.kind(self.value)}, and the example is a "
            f"{tensors.kind(self._val)}. Give samples like the example, with batches "
            "of one size, or export with dynamic_shapes."
        )


def _joined(samples: Iterable[Sequence[_Input]]) -> Iterator[Sequence[_Input]]:
    """Samples that do not fill their batches fill each other's, as the rows of a dataset do."""

    def shapes(inputs: Sequence[_Input]) -> list[torch.Size] | None:
        found = [each.rows.shape[1:] for each in inputs if each.rows is not None]
        is_even = len({each.batches for each in inputs}) == 1
        return found if is_even and len(found) == len(inputs) else None

    for is_short, group in itertools.groupby(samples, shapes):
        alike = list(group)
        yield from [list(map(_Input.joined, *alike))] if is_short else alike


def _batches(inputs: Sequence[_Input]) -> Iterator[list[Any]]:
    """An input that fits as it is goes with each batch of the others."""
    split = [each for each in inputs if each.batches is not None]
    if odd := [each for each in split if each.batches != split[0].batches]:
        raise odd[0].misfit()
    for index in range(len(split[0].pieces) if split else 1):
        yield [each.piece(index) for each in inputs]


def _dtype_class(x: Tensor) -> tuple[bool, bool]:
    """A dtype is converted only to one of its class. Bytes for floats may be pixels, unscaled."""
    return x.is_floating_point(), x.is_complex()
