"""The repairs that lowering applies to every GraphModule."""

from torch.fx import GraphModule

from etbackend.fx.attributes import drop_unread, require_graph_module, share_copy
from etbackend.fx.names import plan_names, rename
from etbackend.fx.tables import find_tables, merge_table
from etbackend.fx.zero_points import expand_dequantize, find_float_zero_points


def repair(graph_module: GraphModule) -> GraphModule:
    """Return a graph module that computes the same numbers and is fit to be lowered.

    It restores the names that can be recovered without the model, stores a table once that was
    quantized slice by slice, and spells out dequantize nodes with floating-point zero points.
    The result shares the argument's tensors, and is the argument if nothing needs repair.
    """
    require_graph_module(graph_module, "repair")
    names = plan_names(graph_module)
    if not (names or find_tables(graph_module) or find_float_zero_points(graph_module)):
        return graph_module
    result = share_copy(graph_module)
    rename(result, names)
    for pieces in find_tables(result):
        merge_table(result, pieces)
    for node in find_float_zero_points(result):
        expand_dequantize(result, node)
    drop_unread(result)
    result.recompile()
    return result
