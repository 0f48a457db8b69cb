"""The calibration data: checking it, and running it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from etbackend import _progress, _text
from etbackend._compat import pytree
from etbackend._ir import programs
from etbackend.errors import EtBackendError, summary, warn

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""Positional and keyword inputs."""


def calls_in(calibration: Iterable[Any], example: Call, program: ExportedProgram) -> list[Call]:
    """Return each sample as a call. A larger batch than the program's becomes several."""
    if isinstance(calibration, Tensor | str | Mapping) or not isinstance(calibration, Iterable):
        raise EtBackendError(
            f"`calibration` is a {type(calibration).__name__}. Give an iterable of argument "
            "tuples, such as [(x,) for x in samples]."
        )
    wanted = programs.input_vals(program)
    calls: list[Call] = []
    for number, sample in enumerate(calibration):
        _progress.report(f"reading sample {number + 1}")
        leaves, structure = pytree.tree_flatten(_call(sample, example, number))
        leaves = [x.detach().clone() if isinstance(x, Tensor) else x for x in leaves]
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and (leaf.isnan().any() or leaf.eq(math.inf).any()):
                raise EtBackendError(
                    f"Input {index} of calibration sample {number} has NaN or infinity in it, "
                    "which would spoil every scale. Leave the sample out, or fix what made it."
                )
        calls += [structure.unflatten(batch) for batch in _batches(leaves, wanted, number)]
    if not calls:
        raise EtBackendError(
            "`calibration` is empty, so no scale can be chosen. Give some typical inputs, as "
            "[(x,) for x in samples]. A generator is empty once it has been used."
        )
    floats = [
        x for x in pytree.tree_leaves(calls) if isinstance(x, Tensor) and x.is_floating_point()
    ]
    if floats and not any(x.any() for x in floats):
        warn(
            "The calibration data is all zeros, so the scales will not fit real inputs. Give "
            "inputs like those that the model will meet."
        )
    return calls


def run(function: Callable[..., Any], calls: Sequence[Call], doing: str) -> Any:
    """Make every call, on copies of its inputs. Return the results of the first."""
    first = None
    for number, call in enumerate(calls):
        _progress.report(f"{doing} {number + 1} of {len(calls)}")
        args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, call)
        try:
            with torch.no_grad():
                results = function(*args, **kwargs)
        except Exception as error:
            raise EtBackendError(
                f"The model fails on calibration call {number} ({summary(error)}). Give inputs "
                "that it can run."
            ) from error
        first = first if number else pytree.tree_map_only(Tensor, Tensor.clone, results)
    return first


def _call(sample: Any, example: Call, number: int) -> Call:
    args, kwargs = example
    if isinstance(sample, Mapping):
        call: Call = (), {key: sample.get(key, value) for key, value in kwargs.items()}
        is_alike = not args and sample.keys() <= kwargs.keys()
    else:
        call = tuple(sample) if isinstance(sample, tuple | list) else (sample,), kwargs
        is_alike = pytree.tree_structure(call[0]) == pytree.tree_structure(args)
    if not is_alike:
        keywords = f", or a dict of {', '.join(kwargs)}" if kwargs and not args else ""
        raise EtBackendError(
            f"Calibration sample {number} is not like the example inputs. Give a tuple of "
            f"{_text.count(len(args), 'input')}{keywords}, without any labels."
        )
    return call


def _batches(leaves: list[Any], wanted: Sequence[Any], number: int) -> Iterator[list[Any]]:
    counts = set()
    for index, (leaf, val) in enumerate(zip(leaves, wanted, strict=True)):
        if isinstance(val, Tensor):
            counts.add(count := _count(leaf, val))
            if not count or len(counts - {1}) > 1:
                is_tensor = isinstance(leaf, Tensor)
                kind = _text.signature(leaf.dtype, leaf.shape) if is_tensor else type(leaf).__name__
                raise EtBackendError(
                    f"Input {index} of calibration sample {number} is a {kind}, and the example is "
                    f"a {_text.signature(val.dtype, val.shape)}. Give samples like the example, "
                    "or export with dynamic_shapes."
                )
    for part in range(max(counts, default=1)):
        yield [
            leaf.chunk(max(counts))[part]
            if isinstance(val, Tensor) and _count(leaf, val) > 1
            else leaf
            for leaf, val in zip(leaves, wanted, strict=True)
        ]


def _count(given: Any, val: Tensor) -> int:
    """Return how many of the program's batches a tensor holds, or 0 if it does not fit."""
    if not isinstance(given, Tensor) or (given.dtype, given.dim()) != (val.dtype, val.dim()):
        return 0
    fits = [
        not isinstance(size, int) or size == own
        for size, own in zip(val.shape, given.shape, strict=True)
    ]
    if all(fits):
        return 1
    is_larger = all(fits[1:]) and val.shape[0] and given.shape[0] % val.shape[0] == 0
    return given.shape[0] // val.shape[0] if is_larger else 0
