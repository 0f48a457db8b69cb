"""From whatever `lower` was given to one ATen program for each method."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from executorch.exir.backend.partitioner import Partitioner
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from etbackend._compat import pytree
from etbackend._ir import graphs, programs, quantization
from etbackend.errors import EtBackendError
from etbackend.fx import attributes, repair
from etbackend.lowering import exporting, sharing
from etbackend.lowering.request import Request


def by_method(model: Any, args: Any) -> tuple[dict[str, Any], Callable[[Any, str], Any]]:
    """Return each method's model, and a function that picks a method's part of another argument.

    An argument is keyed by method only if it names one. Otherwise all the methods share it.
    """
    if isinstance(model, Mapping):
        models = dict(model)
    elif isinstance(args, Mapping):
        models = {name: getattr(model, name, None) for name in args}
        if missing := [name for name, method in models.items() if not callable(method)]:
            raise EtBackendError(
                f"A dict as `args` names methods, and {type(model).__name__} has none called "
                f"{missing[0]!r}. Give keyword inputs as `kwargs`."
            )
    else:
        return {"forward": model}, lambda value, method: value
    if not models or not all(isinstance(name, str) for name in models):
        raise EtBackendError("Give at least one method, under a name that is a string.")

    def pick(value: Any, method: str) -> Any:
        is_keyed = isinstance(value, Mapping) and not models.keys().isdisjoint(value)
        return value.get(method) if is_keyed else value

    return models, pick


def capture(
    models: Mapping[str, Any], examples: Mapping[str, Sequence[Any]], is_whole: bool = True
) -> dict[str, ExportedProgram]:
    """Return programs that are ours to edit. An example is `args, kwargs, dynamic_shapes`.

    Args:
        is_whole: Whether no other method will join these, and read what they only write.
    """
    requests, copies = {}, {}
    repaired = functools.cache(_repair_module)  # Methods of one module must stay so.
    for name, model in models.items():
        args, kwargs, shapes = examples[name]
        if isinstance(model, ExportedProgram):
            is_misplaced = any(isinstance(each, Partitioner) for each in pytree.tree_leaves(args))
            if model.dialect == "EDGE" or shapes is not None or is_misplaced:
                raise EtBackendError(
                    "Give an ExportedProgram as torch.export made it, with its dynamic shapes "
                    "already set: lower(program, partitioner=...)."
                )
            if request := _repair_program(model):
                requests[name] = request
            else:
                copies[name] = programs.copy_program(model)
            continue
        module, method = model, "forward"
        if inspect.ismethod(model):
            module, method = model.__self__, model.__name__
        if not isinstance(module, nn.Module):
            raise EtBackendError(
                f"Cannot lower a {type(model).__name__}. Give an nn.Module or an ExportedProgram."
            )
        if not isinstance(args, tuple | list) and not (args is None and kwargs):
            hint = "(x,) rather than x" if isinstance(args, Tensor) else "(x,) as `args`"
            raise EtBackendError(
                f"{name!r} needs a tuple of example inputs: write {hint}. "
                "Keyword inputs go in `kwargs`."
            )
        args = tuple(args or ())
        requests[name] = Request(repaired(module), method, args, kwargs, shapes)
    is_traced = any(isinstance(each, ExportedProgram | fx.GraphModule) for each in models.values())
    captured = copies | exporting.export(requests, is_whole and not (is_traced and len(models) > 1))
    if len(captured) > 1:
        sharing.share_state(captured, models)
    return captured


def capture_one(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any = None) -> ExportedProgram:
    """Return the program of a single method, which others may join later."""
    examples = {"forward": [args, kwargs, dynamic_shapes]}
    return capture({"forward": model}, examples, is_whole=False)["forward"]


def _repair_module(model: nn.Module) -> nn.Module:
    """Repair `model` if it is a graph module, and otherwise those that it contains."""
    if isinstance(model, fx.GraphModule):
        return repair(model)
    if not any(isinstance(module, fx.GraphModule) for module in model.modules()):
        return model
    model = attributes.share_copy(model)
    for name, child in model.named_children():
        setattr(model, name, _repair_module(child))
    return model


def _repair_program(program: ExportedProgram) -> Request | None:
    """Return how to export a quantized program again, if it needs a repair."""
    nodes = graphs.operators(program.graph_module)
    if not program.example_inputs or not any(map(quantization.is_dequantize, nodes)):
        return None
    module = program.module()
    if (repaired := repair(module)) is module:
        return None
    args, kwargs = program.example_inputs
    shapes = exporting.dynamic_shapes_like(programs.input_vals(program), args, kwargs)
    return Request(repaired, "forward", args, kwargs, shapes)
