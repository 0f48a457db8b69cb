"""`quantize()`: from a float model to one whose integer operators are exactly a backend's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from etbackend import _progress
from etbackend._ir import meta, programs
from etbackend.backend.base import Backend
from etbackend.backend.schemes import Scheme
from etbackend.errors import EtBackendError
from etbackend.legalization.driver import until_accepted
from etbackend.lowering import capture, sharing, tracing
from etbackend.lowering.pipeline import Model
from etbackend.quantization import choosing, edges, samples, sequences, training
from etbackend.quantization.accuracy import verdict
from etbackend.quantization.accuracy.tuning import Aim
from etbackend.quantization.attempts import Attempts
from etbackend.quantization.selecting import Selector


@tracing.exclusively()
def quantize(
    model: Model | Mapping[str, Model],
    args: Sequence[Any] | Mapping[str, Sequence[Any]] | None,
    backend: Backend | Partitioner,
    *,
    calibration: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    goal: float | None = 20,
    metric: Callable[[Any, Any], Any] | None = None,
    in_float: Selector | Iterable[Selector] = (),
    prefer: Scheme | Mapping[Selector, Scheme] | None = None,
    observer: str = "histogram",
    integer_io: bool = False,
) -> Any:
    """Legalize a model for a backend, and quantize the operators that it takes in integers.

    It mends and widens until the result is as close to the float model as `goal` asks. Short of
    that it warns, and noise is an error. The model is not changed. Give the result to `lower`, and
    to `diagnostics.accuracy_of` for what was done.

    For several methods, give `model` or `args` as a dict, as for `lower`. The result is then a dict
    of programs, which share their scales, their weights and their state.

    Args:
        model: A module, a bound method of one, or an `ExportedProgram`, in eval mode.
        args: Example positional inputs. An `ExportedProgram` has its own.
        backend: A `Backend`, or the `AutoTagPartitioner` that will lower the result.
        calibration: Typical inputs, as tensors or NumPy arrays: each a tuple like `args`, or a dict
            by the inputs' names. A batch may have any size. They are held in memory, and weights
            alone need none. For a dict of methods, it is a list of sequences. Each is a list of
            `(method, args)`, and starts from the initial state.
        kwargs: Example keyword inputs, which stand in for those that a sample leaves out.
        dynamic_shapes: As for `torch.export.export`.
        goal: The decibels of signal to noise to reach. With None it only rounds.
        metric: Scores one sample's output against the float model's, as `metric(got, want)`. Higher
            is better, and `goal` is then the mean score to reach.
        in_float: What to leave unquantized: submodules by their dotted names, by patterns of those
            or by their classes, and operators.
        prefer: Pins the scheme of the operators that are declared in several. A dict gives one to
            each thing that it names as `in_float` does, and to the rest under "".
        observer: "histogram" clips a range where that measures better. "minmax" never does.
        integer_io: Take and return the integers themselves. `edges_of` gives their scales.
    """
    request = choosing.Request.of(backend, in_float, prefer)
    aim = Aim(goal, metric, observer, integer_io)
    with _progress.showing("etbackend.quantize"), torch.random.fork_rng(devices=[]):
        _progress.report("exporting")
        models, pick = capture.by_method(model, args)
        given = {name: [pick(x, name) for x in (args, kwargs, dynamic_shapes)] for name in models}
        captured = capture.capture(models, given, is_whole=False)
        atens = {name: captured[name] for name in models}
        examples = {name: _example(atens[name], *given[name][:2]) for name in models}
        for aten in atens.values():
            training.refuse_training(aten)
        is_a_dict = isinstance(model, Mapping) or isinstance(args, Mapping)
        if not request.needs_data and isinstance(calibration, tuple | list) and not calibration:
            calls = sequences.one_sequence(examples.items())
        elif is_a_dict:
            calls = sequences.calls_in(calibration, examples, atens)
        else:
            read = samples.calls_in(calibration, examples["forward"], atens["forward"])
            calls = sequences.one_sequence(("forward", call) for call in read)
        torch.default_generator.manual_seed(0)  # For a model that draws random numbers.
        chosen, results, findings = until_accepted(Attempts(atens, examples, calls, request, aim))
    choosing.warn_if_empty(chosen.values())
    if findings:
        verdict.pronounce(findings)
        _progress.conclude(f"etbackend.quantize: {findings.summary()}")
    for name, result in results.items():
        meta.set_rewrites(result.graph_module, meta.rewrites(chosen[name].graph_module))
        sharing.note_constants(result.graph_module, atens[name], atens.values())
        if findings:
            meta.put_on_graph(meta.FINDINGS, result.graph_module, findings.as_dict())
        results[name] = edges.with_integer_io(result) if integer_io else result
    return results if is_a_dict else results["forward"]


def _example(program: ExportedProgram, args: Any, kwargs: Any) -> samples.Call:
    if args is None and kwargs is None:
        if not program.example_inputs:
            raise EtBackendError("The program has no example inputs. Give them as `args`.")
        args, kwargs = program.example_inputs
    return tuple(args or ()), programs.in_its_order(program, kwargs)
