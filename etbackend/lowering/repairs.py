"""Applies `etbackend.fx.repair` to whatever form a traced or quantized model is given in."""

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind

from etbackend import _graphs, _programs
from etbackend._compat import pytree
from etbackend.backend.operators import canonical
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
    names = (canonical(node.target) for node in _graphs.host_nodes(program.graph_module))
    if not program.example_inputs or not any("dequantize" in name for name in names):
        return None
    module = program.module()
    if (repaired := repair(module)) is module:
        return None
    args, kwargs = program.example_inputs
    nodes = [
        n for n, spec in _programs.inputs(program).items() if spec.kind == InputKind.USER_INPUT
    ]
    shapes = ShapesCollection()
    for node, example in zip(nodes, pytree.tree_leaves((args, kwargs)), strict=True):
        if isinstance(example, torch.Tensor):
            sizes = enumerate(describe("", node.meta["val"]).shape)
            shapes[example] = {
                d: Dim.DYNAMIC(max=s.max) for d, s in sizes if not isinstance(s, int)
            }
    return Request(repaired, "forward", args, kwargs, shapes)


def name_ties(program: ExportedProgram) -> None:
    """Give a tied tensor its first name, as `restore_names` does. Export reads it by its last."""
    names: dict[int, list[_programs.Stored]] = {}
    for entry in _programs.stored(program).values():
        names.setdefault(id(entry.tensor), []).append(entry)
    swaps = {}
    for first, *others in names.values():
        read = next((entry for entry in others if entry.node.users), None)
        if read and not first.node.users:
            swaps.update({read.name: first.name, first.name: read.name})
    _programs.rename(program, swaps)
