"""Give a graph module's tensors the names that they have in the model."""

import re

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from etbackend._ir.attributes import named_tensors
from etbackend._ir.quantization import is_dequantize, is_quantize, operator_name
from etbackend.errors import EtBackendError
from etbackend.fx import attributes, matching
from etbackend.fx.quantized import SLICES, stored
from etbackend.fx.sources import COPY, GENERATED, Source, SourceFinder

_GRID = re.compile(r"_(scale|zero_point)_?\d+$")


def restore_names(graph_module: GraphModule, model: nn.Module) -> GraphModule:
    """Return a copy of `graph_module` whose tensors have their dotted names from `model`.

    A tied tensor gets its first name, in the order of `named_parameters()`. A tensor made from
    "fc.weight" becomes "fc.weight_quantized", "fc.weight_scale", "fc.weight_zero_point" or
    "fc.weight_folded". One whose source is uncertain keeps its name. Values never change, and
    tensors that the graph does not mention are left out.
    """
    attributes.require_graph_module(graph_module, "restore_names")
    if not isinstance(model, nn.Module):
        raise EtBackendError(
            f"restore_names() takes its names from an nn.Module, not {type(model).__name__}. "
            "Pass the model that the graph module was traced from."
        )
    result = attributes.share_copy(graph_module)
    rename(result, plan_names(graph_module, model), model)
    result.recompile()
    return result


def plan_names(module: GraphModule, model: nn.Module | None = None) -> dict[str, Source]:
    """Return the source of each target that should be renamed."""
    finder = SourceFinder(module, model)
    reads, own = attributes.tensor_reads(module), named_tensors(module)
    grids = _grids(module)
    plan = {}
    for target in reads:
        if target in own and target not in grids:
            source = finder.find(target)
            if source is not None and source != Source(target):
                plan[target] = source
    for target, (weight, suffix) in grids.items():
        if weight in plan or not finder.is_lost(weight):
            plan[target] = Source(plan[weight].name if weight in plan else weight, suffix)
    return plan


def _grids(module: GraphModule) -> dict[str, tuple[str, str]]:
    """Map each anonymous scale and zero point to the tensor that it is for, and to its role."""
    grids: dict[str, tuple[str, str]] = {}
    for node in module.graph.nodes:
        if not is_dequantize(node):
            continue
        weight = node.args[0]
        while is_quantize(weight) or operator_name(weight) in SLICES:
            weight = weight.args[0]
        operands = [arg for arg in node.args[1:] if isinstance(arg, Node)]
        for operand, suffix in zip(operands, ("_scale", "_zero_point"), strict=False):
            is_stored = stored(module, weight) is not None and stored(module, operand) is not None
            if is_stored and _GRID.match(str(operand.target)):
                grids.setdefault(str(operand.target), (weight.target, suffix))
    return grids


def rename(module: GraphModule, plan: dict[str, Source], model: nn.Module | None = None) -> None:
    """Carry out a plan, in place, and drop the tensors that are then unread."""
    reads = attributes.tensor_reads(module)
    persistent = module.state_dict(keep_vars=True)
    persistent_in_model = persistent if model is None else model.state_dict(keep_vars=True)
    user_names = named_tensors(module if model is None else model)
    attributes.drop_unread(module)
    # Real copies come last, so that they can join their originals.
    for target, source in sorted(plan.items(), key=lambda item: bool(COPY.search(item[0]))):
        tensor, name = attributes.fetch(module, target), source.name + source.suffix
        saved = target in persistent if source.suffix else name in persistent_in_model
        holder = _tensor_at(module, name)
        is_tied = not source.suffix and target in user_names and not GENERATED.match(target)
        may_join = holder is tensor or is_tied or COPY.search(target)
        if holder is not None and may_join and matching.same_values(holder, tensor):
            pass  # It is there already.
        elif name in reads and not any(node.users for node in reads[name]):
            # Export leaves an unread node for each further name of a tied tensor.
            path, _, field = name.rpartition(".")
            delattr(attributes.fetch(module, path), field)
            attributes.install(module, name, tensor, persistent=saved)
        elif is_tied and holder is not None:
            continue  # A pass has broken the tie.
        else:
            name = attributes.add_tensor(module, name, tensor, persistent=saved)
        moved = [attributes.retarget(node, name) for node in reads.pop(target)]
        reads.setdefault(name, []).extend(moved)
    attributes.drop_unread(module)


def _tensor_at(module: GraphModule, name: str) -> Tensor | None:
    try:
        value = attributes.fetch(module, name)
    except AttributeError:
        return None
    return value if isinstance(value, Tensor) else None
