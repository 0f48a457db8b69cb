"""The repairs that lowering applies to every GraphModule."""

from torch import Tensor
from torch.fx import GraphModule

from etbackend._ir.attributes import named_tensors
from etbackend._ir.quantization import operator_name
from etbackend.errors import warn
from etbackend.fx import attributes, zero_points
from etbackend.fx.names import plan_names, rename
from etbackend.fx.quantized import LOOKUPS
from etbackend.fx.tables import find_tables, find_unfolded, fold_quantize, merge_table, source_name


def repair(graph_module: GraphModule) -> GraphModule:
    """Return a graph module that computes the same numbers and is fit to be lowered.

    It restores the names that can be recovered without the model, stores a table once that was
    quantized slice by slice, and spells out dequantize nodes with floating-point zero points.
    The result shares the argument's tensors, and is the argument if nothing needs repair.
    """
    attributes.require_graph_module(graph_module, "repair")
    names = plan_names(graph_module)
    faults = (find_unfolded, find_tables, zero_points.find_float_zero_points)
    if not names and not any(find(graph_module) for find in faults):
        return graph_module
    result = attributes.share_copy(graph_module)
    rename(result, names)
    for node, target in find_unfolded(result).items():
        fold_quantize(result, node, target)
    for pieces in find_tables(result):
        merge_table(result, pieces)
    _warn_of_copies(result, named_tensors(graph_module))
    for node in zero_points.find_float_zero_points(result):
        zero_points.expand_dequantize(result, node)
    attributes.drop_unread(result)
    result.recompile()
    return result


def _warn_of_copies(module: GraphModule, originals: dict[str, Tensor]) -> None:
    """Warn about each embedding table that is still stored in more than one form."""
    reads = attributes.tensor_reads(module)
    forms: dict[str, list[str]] = {}
    for target, nodes in reads.items():
        if any(node.users for node in nodes):
            forms.setdefault(source_name(target) or target, []).append(target)
    tables = set()
    for node in module.graph.nodes:
        if operator_name(node) in LOOKUPS:
            while node.all_input_nodes:
                node = node.all_input_nodes[0]
            tables.add(source_name(str(node.target)) or node.target)
    for name, targets in forms.items():
        size = sum(attributes.fetch(module, target).numel() for target in targets)
        is_repeated = len(targets) > 1 and name in originals and size > originals[name].numel()
        if name in tables and is_repeated:
            warn(
                f"{name!r} is stored {len(targets)} times ({', '.join(targets)}), because its "
                "readers are not quantized alike. To store it once, call "
                "etbackend.fx.share_table_observers() between prepare_pt2e() and calibration."
            )
