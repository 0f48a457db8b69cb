"""Applies `etbackend.fx.repair` to whatever form a traced or quantized model is given in."""

from torch import fx, nn
from torch.export import ExportedProgram

from etbackend._ir import graphs, programs, quantization
from etbackend.fx import repair
from etbackend.fx.attributes import share_copy
from etbackend.lowering.exporting import dynamic_shapes_like
from etbackend.lowering.request import Request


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
