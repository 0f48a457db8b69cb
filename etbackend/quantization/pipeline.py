"""`quantize()`: from a float model to one whose integer operators are exactly a backend's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner
from torch import Tensor, fx
from torch.export import ExportedProgram
from torchao.quantization.pt2e.prepare import prepare
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from etbackend import _progress, numerics
from etbackend._compat import pytree
from etbackend._ir import meta, programs, quantization
from etbackend.backend.base import Backend
from etbackend.backend.schemes import Scheme
from etbackend.errors import EtBackendError, warn
from etbackend.fx import attributes, share_table_observers
from etbackend.fx.quantized import LOOKUPS
from etbackend.legalization.driver import until_accepted
from etbackend.lowering import capture, exporting, sharing, tracing
from etbackend.lowering.pipeline import Model
from etbackend.quantization import calibration as calibrating
from etbackend.quantization import choosing, edges, training
from etbackend.quantization.preparing import Preparation
from etbackend.quantization.quantizer import Quantizer
from etbackend.quantization.samples import Call, calls_in

_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_no_training


@tracing.exclusively()
def quantize(
    model: Model,
    args: Sequence[Any] | None,
    backend: Backend | Partitioner,
    *,
    calibration: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    in_float: str | Iterable[str] = (),
    prefer: Scheme | Mapping[str, Scheme] | None = None,
    observer: str = "minmax",
    integer_io: bool = False,
) -> ExportedProgram:
    """Legalize a model for a backend, and quantize the operators that it takes in integers.

    The model is not changed. Give the result to `lower`.

    Args:
        model: A module, a bound method of one, or an `ExportedProgram`, in eval mode.
        args: Example positional inputs. An `ExportedProgram` has its own.
        backend: A `Backend`, or the `AutoTagPartitioner` that will lower the result.
        calibration: Typical inputs, as tensors or NumPy arrays: each a tuple like `args`, or a dict
            by the inputs' names. A batch may have any size. They are held in memory, and weights
            alone need none.
        kwargs: Example keyword inputs, which stand in for those that a sample leaves out.
        dynamic_shapes: As for `torch.export.export`.
        in_float: The dotted names of submodules to leave unquantized.
        prefer: The scheme for the operators that are declared in several. By default the first.
            A dict gives one to each submodule that it names, and to the rest under "".
        observer: "minmax" spans all that it sees. "histogram" clips outliers where that pays.
        integer_io: Take and return the integers themselves. `edges_of` gives their scales.
    """
    quantizer = Quantizer(backend, in_float=in_float, prefer=prefer, observer=observer, qat=False)
    request = quantizer.request
    with _progress.showing("etbackend.quantize"):
        _progress.report("exporting")
        aten = capture.capture_one(model, args, kwargs, dynamic_shapes)
        example = _example(aten, args, kwargs)
        training.refuse_training(aten)
        is_optional = not request.needs_data and isinstance(calibration, tuple | list)
        calls = (
            [example] if is_optional and not calibration else calls_in(calibration, example, aten)
        )
        preparation = Preparation(aten, request)
        in_floats, seen = calibrating.survey(preparation.program, calls, preparation.masks)
        edge, vals = preparation.legalized(seen), programs.input_vals(aten)

        def attempt(reasons: Mapping[str, str]) -> tuple[Any, dict[str, str]]:
            """A check may go by the scales, which are known only at the end."""
            chosen = choosing.choose(edge, request.target, reasons)
            calibrating.refuse_zeros(calls, chosen)
            module = _calibrated(choosing.as_module(chosen, aten), chosen, quantizer, calls)
            _progress.report("exporting")
            shapes = exporting.dynamic_shapes_like(vals, *example)
            result = capture.capture_one(module, *example, shapes)
            return (chosen, result), choosing.not_taken(result, edge, request)

        chosen, result = until_accepted(attempt)
        meta.set_rewrites(result.graph_module, meta.rewrites(chosen.graph_module))
        choosing.warn_if_empty(chosen)
        sharing.note_constants(result.graph_module, aten)
        fresh = programs.with_own_tensors(result).module(check_guards=False)
        _warn_of_noise(calibrating.run(fresh, calls[:1], "checking sample"), in_floats)
    return edges.with_integer_io(result) if integer_io else result


def _example(program: ExportedProgram, args: Any, kwargs: Any) -> Call:
    if args is None and kwargs is None:
        if not program.example_inputs:
            raise EtBackendError("The program has no example inputs. Give them as `args`.")
        args, kwargs = program.example_inputs
    return tuple(args or ()), programs.in_its_order(program, kwargs)


def _calibrated(
    module: fx.GraphModule, chosen: ExportedProgram, quantizer: Quantizer, calls: Sequence[Call]
) -> fx.GraphModule:
    """This is `prepare_pt2e` without its folding of batch norms, which spoils a shared weight."""
    has_table = _may_share_tables(module, quantizer.request)
    quantizer.annotate(module)
    module = prepare(module, {}, False)
    if has_table:
        module = share_table_observers(module)
    calibrating.calibrate(module, calls)
    for entry in programs.stored(chosen).values():
        if entry.mutated:
            attributes.fetch(module, entry.name).detach().copy_(entry.tensor)
    _progress.report("choosing the scales")
    for node in module.graph.find_nodes(op="call_function", target=_BATCH_NORM.default):
        node.target = _BATCH_NORM  # Or torchao exports a hundred patterns to look for training.
    return convert_pt2e(module)


def _may_share_tables(module: fx.GraphModule, request: choosing.Request) -> bool:
    """Whether a table that is tied to a quantized layer can be looked up in those integers."""
    chosen = [node.meta[meta.CHOSEN] for node in module.graph.nodes if meta.CHOSEN in node.meta]
    lookups = [node for node in module.graph.nodes if quantization.operator_name(node) in LOOKUPS]
    tied = [node for node in lookups if len(node.all_input_nodes[0].users) > 1]
    on_host = [node for node in tied if meta.CHOSEN not in node.meta]
    has_blocks = any(each.scheme.weights and each.scheme.weights.block_size for each in chosen)
    is_wanted_in_float = any(map(request.why_in_float, on_host))
    return bool(chosen and on_host) and not has_blocks and not is_wanted_in_float


def _warn_of_noise(got: Any, wanted: Any) -> None:
    pairs = zip(pytree.tree_leaves(got), pytree.tree_leaves(wanted), strict=True)
    floats = [pair for pair in pairs if isinstance(pair[1], Tensor) and pair[1].is_floating_point()]
    worst = min((numerics.decibels(*pair) for pair in floats), default=numerics.MOSTLY_NOISE)
    if worst < numerics.MOSTLY_NOISE:
        warn(
            f"The quantized model's output is mostly noise: {worst:.0f} dB against float. "
            "etbackend.diagnostics.signal_to_noise() shows which layers to give as `in_float`."
        )
