"""A model's prelude: what it computes from its masks, positions and sizes alone."""

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from etbackend._ir import graphs, meta, programs, traits
from etbackend._ir.traits import Trait

INDEX_DTYPES = (torch.int64, torch.int32, torch.bool)
SMALL = 1024  # Bytes of a constant that is too small to count as a weight.


def nodes(program: ExportedProgram) -> set[fx.Node]:
    """Return the nodes that depend on no weight, and on no input or state of floats."""
    specs, stored = programs.inputs(program), programs.stored(program)
    found = set()
    for node in graphs.host_nodes(program.graph_module):
        if entry := stored.get(node):
            is_parameter = node in specs and specs[node].kind == InputKind.PARAMETER
            is_prelude = not is_parameter and _is_table(entry)
        elif node in specs:
            is_prelude = getattr(node.meta.get("val"), "dtype", torch.int64) in INDEX_DTYPES
        elif graphs.op_name(node) == "aten.sym_size.int":
            is_prelude = node.all_input_nodes[0] in specs or node.all_input_nodes[0] in found
        else:
            computes = graphs.is_operator(node) or graphs.is_getitem(node)
            is_prelude = computes and all(arg in found for arg in node.all_input_nodes)
        if is_prelude:
            found.add(node)
    return found


def before_products(program: ExportedProgram) -> set[fx.Node]:
    """Return the nodes that depend on no product, convolution or delegate, such as any mask."""
    found: set[fx.Node] = set()
    for node in graphs.host_nodes(program.graph_module):
        is_heavy = traits.has(node, Trait.PRODUCT | Trait.CONVOLUTION)
        if not (is_heavy or graphs.is_delegate_call(node)) and found.issuperset(
            node.all_input_nodes
        ):
            found.add(node)
    return found


def _is_table(entry: programs.Stored) -> bool:
    tensor = entry.tensor
    is_small = tensor.is_floating_point() and tensor.nbytes <= SMALL
    is_table = tensor.dtype in INDEX_DTYPES or is_small or meta.PRECOMPUTED in entry.node.meta
    is_a_position = tensor.dtype in INDEX_DTYPES and tensor.nbytes <= SMALL
    return is_a_position if entry.is_state else is_table
