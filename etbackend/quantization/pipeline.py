"""`quantize()`: from a float model to one whose integer operators are exactly a backend's."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from etbackend import _progress
from etbackend._compat import pytree
from etbackend._ir import meta, programs
from etbackend.backend.base import Backend
from etbackend.backend.schemes import Scheme
from etbackend.errors import EtBackendError
from etbackend.legalization.driver import until_accepted
from etbackend.lowering import capture, exporting, sharing, tracing
from etbackend.lowering.pipeline import Model
from etbackend.quantization import calibration as calibrating
from etbackend.quantization import choosing, converting, edges, training
from etbackend.quantization.accuracy import verdict
from etbackend.quantization.accuracy.tuning import Aim, tune
from etbackend.quantization.places import Plan, plan_in
from etbackend.quantization.preparing import Preparation
from etbackend.quantization.samples import Call, calls_in
from etbackend.quantization.selecting import Selector


@tracing.exclusively()
def quantize(
    model: Model,
    args: Sequence[Any] | None,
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
) -> ExportedProgram:
    """Legalize a model for a backend, and quantize the operators that it takes in integers.

    It mends and widens until the result is as close to the float model as `goal` asks. Short of
    that it warns, and noise is an error. The model is not changed. Give the result to `lower`, and
    to `diagnostics.accuracy_of` for what was done.

    Args:
        model: A module, a bound method of one, or an `ExportedProgram`, in eval mode.
        args: Example positional inputs. An `ExportedProgram` has its own.
        backend: A `Backend`, or the `AutoTagPartitioner` that will lower the result.
        calibration: Typical inputs, as tensors or NumPy arrays: each a tuple like `args`, or a dict
            by the inputs' names. A batch may have any size. They are held in memory, and weights
            alone need none.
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
        aten = capture.capture_one(model, args, kwargs, dynamic_shapes)
        example = _example(aten, args, kwargs)
        training.refuse_training(aten)
        is_optional = not request.needs_data and isinstance(calibration, tuple | list)
        has_none = is_optional and not calibration
        given = [example] if has_none else calls_in(calibration, example, aten)
        calls = list(map(pytree.tree_leaves, given))
        torch.default_generator.manual_seed(0)  # For a model that draws random numbers.
        preparation = Preparation(aten, request)
        seen = calibrating.survey(preparation.program, calls, preparation.masks)
        edge, vals = preparation.legalized(seen), programs.input_vals(aten)

        def attempt(vetoes: Mapping[tuple[str, bool], str]) -> tuple[Any, dict[Any, str]]:
            """A check may go by the scales, which are known only at the end.

            An operator that it refuses goes back to its first scheme, and from that to float.
            """
            reasons = {name: why for (name, was_widened), why in vetoes.items() if not was_widened}
            chosen = choosing.choose(edge, request.target, reasons)
            calibrating.refuse_zeros(calls, chosen)
            module = choosing.as_module(chosen, aten)
            plan = plan_in(module)
            nodes = {meta.QUANTIZED.of(node): node for node in plan}

            @functools.cache
            def planner(scheme: Scheme, pins: bool) -> Plan:
                wanted = choosing.plan_by_name(edge, request.target, reasons, scheme, pins)
                allowed = (name for name in wanted if name in nodes and (name, True) not in vetoes)
                return {nodes[name]: wanted[name] for name in allowed}

            tied = converting.tied_lookups(module, plan)
            scales, divisors, findings = tune(module, calls, aim, request.declared, planner, tied)
            widened = {k for k, n in nodes.items() if scales.places.plan.get(n, plan[n]) != plan[n]}
            _progress.report("exporting")
            shapes = exporting.dynamic_shapes_like(vals, *example)
            module = converting.converted(module, scales, divisors)
            result = capture.capture_one(module, *example, shapes)
            refused = choosing.not_taken(result, edge, request).items()
            return (chosen, result, findings), {(k, k in widened): why for k, why in refused}

        chosen, result, findings = until_accepted(attempt)
    meta.set_rewrites(result.graph_module, meta.rewrites(chosen.graph_module))
    choosing.warn_if_empty(chosen)
    sharing.note_constants(result.graph_module, aten)
    if findings:
        verdict.pronounce(findings)
        meta.put_on_graph(meta.FINDINGS, result.graph_module, findings.as_dict())
        _progress.conclude(f"etbackend.quantize: {findings.summary()}")
    return edges.with_integer_io(result) if integer_io else result


def _example(program: ExportedProgram, args: Any, kwargs: Any) -> Call:
    if args is None and kwargs is None:
        if not program.example_inputs:
            raise EtBackendError("The program has no example inputs. Give them as `args`.")
        args, kwargs = program.example_inputs
    return tuple(args or ()), programs.in_its_order(program, kwargs)
