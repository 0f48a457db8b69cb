"""The options that quantize a model, which several commands share."""

from argparse import Namespace
from collections.abc import Mapping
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
    if has_options and not is_given:
        raise EtBackendError(
            "--in-float, --prefer, --integer-io and --observer are for quantizing. "
            "Add --calibration DATA."
        )
    return is_given


def quantize(options: Namespace, request: Mapping[str, Any], partitioner: Any) -> Quantized:
    from etbackend import diagnostics, quantization
    from etbackend.quantization.calibration import calls_in

    if isinstance(request["model"], Mapping) or isinstance(request.get("args"), Mapping):
        raise EtBackendError(
            "The command line quantizes one method. In Python, call etbackend.quantize() for "
            "each, and give lower() a dict of the results."
        )
    model, args, kwargs = models.example(request, "forward")
    given = (
        request.get("calibration", ())
        if options.calibration is None
        else _load(options.calibration)
    )
    samples = given if isinstance(given, Mapping) or not hasattr(given, "__iter__") else list(given)
    program = etbackend.quantize(
        model,
        args,
        partitioner,
        calibration=samples,
        kwargs=kwargs,
        dynamic_shapes=request.get("dynamic_shapes"),
        in_float=options.in_float,
        prefer=dict(map(_preference, options.prefer)),
        observer=options.observer or "minmax",
    )
    noise = None
    if options.measures:
        calls = calls_in(list(samples)[:_MEASURED] or [args], (args, kwargs or {}), program)
        positional = [call[0] for call in calls[:_MEASURED]]
        noise = diagnostics.signal_to_noise(model, program, positional, kwargs=kwargs)
    return Quantized(
        quantization.with_integer_io(program) if options.integer_io else program, noise
    )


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


def _preference(text: str) -> tuple[str, Any]:
    from etbackend import quantization

    named = {k: v for k, v in vars(quantization).items() if isinstance(v, quantization.Scheme)}
    module, _, name = text.rpartition("=")
    if name.upper() not in named:
        raise EtBackendError(f"There is no scheme {name!r}. Choose from {', '.join(named)}.")
    return module, named[name.upper()]


def _load(name: str) -> Any:
    import torch

    if ":" in name and not name.endswith(".pt"):
        found = _loading.find(name)
        return found() if callable(found) else found
    models.require_file(name)
    try:
        data = torch.load(name, weights_only=True)
    except Exception as error:
        raise EtBackendError(
            f"Cannot load {name!r} ({summary(error)}). Write it with torch.save, from a list of "
            "tuples of tensors or from one batch."
        ) from error
    return [data] if isinstance(data, torch.Tensor) else data
