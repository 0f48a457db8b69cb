"""Applies `etbackend.fx.repair` to whatever form a traced or quantized model is given in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from etbackend._compat import pytree
from etbackend._ir import graphs, programs, quantization
from etbackend.backend.views import describe
from etbackend.fx import repair
from etbackend.fx.attributes import share_copy
from etbackend.lowering.exporting import Request


def repair_module(model: nn.Module) -> nn.Module:
    """Repair `model` if it is a graph module, and otherwise those that it contains."""
    if isinstance(model, fx.GraphModule):
        return repair(model)
    if not any(isinstance(module, fx.GraphModule) for module in model.modules()):
        return model
    model = share_copy(model)
    for name, child in model.named_children():
        setattr(model, name, repair_module(child))
    return model


def repair_program(program: ExportedProgram) -> Request | None:
    """Return how to export a quantized program again, if it needs a repair."""
    nodes = graphs.operators(program.graph_module)
    if not program.example_inputs or not any(map(quantization.is_dequantize, nodes)):
        return None
    module = program.module()
    if (repaired := repair(module)) is module:
        return None
    args, kwargs = program.example_inputs
    vals = programs.input_vals(program)
    return Request(repaired, "forward", args, kwargs, dynamic_shapes_like(vals, args, kwargs))


def dynamic_shapes_like(vals: Sequence[Any], args: Any, kwargs: Any) -> ShapesCollection:
    """Return the dynamic sizes of an exported program's inputs, for exporting it again."""
    shapes = ShapesCollection()
    for val, example in zip(vals, pytree.tree_leaves((args, kwargs)), strict=True):
        if isinstance(example, torch.Tensor):
            sizes = enumerate(describe("", val).shape)
            shapes[example] = {
                d: Dim.DYNAMIC(max=s.max) for d, s in sizes if not isinstance(s, int)
            }
    return shapes
