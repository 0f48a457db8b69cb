"""The options that quantize a model, which several commands share."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import etbackend
from etbackend import _loading
from etbackend.cli import models
from etbackend.errors import EtBackendError, summary

_MEASURED = 4  # Samples for the signal-to-noise.


@dataclass(frozen=True)
class Quantized:
    program: Any
    noise: Any
    """None unless the command shows it."""


def is_wanted(options: Namespace) -> bool:
    is_given = options.quantize or options.calibration is not None
    has_options = options.in_float or options.prefer or options.integer_io or options.observer
    if (has_options or options.goal or options.metric) and not is_given:
        raise EtBackendError(
            "--goal, --metric, --in-float, --prefer, --integer-io and --observer are for "
            "quantizing. Add --calibration DATA."
        )
    return is_given


def quantize(options: Namespace, request: Mapping[str, Any], partitioner: Any) -> Quantized:
    from etbackend import diagnostics
    from etbackend._ir import programs
    from etbackend.quantization.samples import calls_in

    if isinstance(request["model"], Mapping) or isinstance(request.get("args"), Mapping):
        raise EtBackendError(
            "The command line quantizes one method. In Python, give etbackend.quantize() a dict "
            "of the methods, and sequences of their calls."
        )
    model, args, kwargs = models.example(request, "forward")
    given = request.get("calibration", ())
    if options.calibration is not None:
        given = _load(options.calibration, len(args) + len(kwargs or ()))
    samples = list(given) if isinstance(given, Iterator) else given  # They are read twice.
    program = etbackend.quantize(
        model,
        args,
        partitioner,
        calibration=samples,
        kwargs=kwargs,
        dynamic_shapes=request.get("dynamic_shapes"),
        in_float=options.in_float,
        prefer=dict(map(_preference, options.prefer)),
        observer=options.observer or "histogram",
        goal=_goal(options.goal or "20"),
        metric=options.metric and _loading.find(options.metric),
        integer_io=options.integer_io,
    )
    noise = None
    if options.measures:
        has_none = isinstance(samples, tuple | list) and not samples
        example = args, programs.in_its_order(program, kwargs)
        calls = [example] if has_none else calls_in(samples, example, program)
        positional = [call[0] for call in calls[:_MEASURED]]
        noise = diagnostics.signal_to_noise(model, program, positional, kwargs=kwargs)
    return Quantized(program, noise)


def edges(program: Any) -> dict[str, list[Any]]:
    """Return the scale and the zero point of each input and output, or None for one in float."""
    found = etbackend.quantization.edges_of(program)
    return {
        kind: [q and {"scale": float(q.scale), "zero_point": int(q.zero_point)} for q in each]
        for kind, each in (("input", found.inputs), ("output", found.outputs))
    }


def describe_edges(found: Mapping[str, list[Any]]) -> list[str]:
    return [
        f"The {kind} {index} has the scale {q['scale']!r} and the zero point {q['zero_point']}."
        for kind, each in found.items()
        for index, q in enumerate(each)
        if q
    ]


def _goal(text: str) -> float | None:
    try:
        return None if text.lower() == "none" else float(text)
    except ValueError:
        raise EtBackendError(f"--goal is {text!r}. Give a number, such as 20, or none.") from None


def _preference(text: str) -> tuple[str, Any]:
    from etbackend import quantization

    named = {k: v for k, v in vars(quantization).items() if isinstance(v, quantization.Scheme)}
    module, _, name = text.rpartition("=")
    if name.upper() not in named:
        raise EtBackendError(f"There is no scheme {name!r}. Choose from {', '.join(named)}.")
    return module, named[name.upper()]


def _load(name: str, inputs: int) -> Any:
    """Return the samples that a file or a function has, for a model with so many inputs."""
    import numpy as np
    import torch

    if ":" in name and not name.endswith((".pt", ".npy", ".npz")):
        found = _loading.find(name)
        return found() if callable(found) else found
    models.require_file(name)
    try:
        if not name.lower().endswith((".npy", ".npz")):
            return torch.load(name, weights_only=True)
        data = np.load(name)
        arrays = data if isinstance(data, np.ndarray) else dict(data)
    except Exception as error:
        raise EtBackendError(
            f"Cannot load {name!r} ({summary(error)}). Write it with torch.save, from a list of "
            "tuples of tensors or from one batch, or with numpy.save or numpy.savez."
        ) from error
    if isinstance(arrays, dict) and (len(arrays) == 1 == inputs or "arr_0" in arrays):
        # With no names to go by, they are the samples of one input, or else one for each input.
        return list(arrays.values()) if inputs == 1 else [tuple(arrays.values())]
    return arrays
