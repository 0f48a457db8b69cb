"""The short way to the edge dialect, for a program that `quantize` has made of an edge program.

`to_edge` would trace it seven times to change nothing, and with its quantizes and dequantizes it
has several times the model's operators.
"""

import builtins
from collections.abc import Collection

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument
from torch.fx.traceback import NodeSource, NodeSourceAction

from etbackend import _compat
from etbackend._compat import OpOverload, exir
from etbackend._ir import binding, editing, graphs, meta, programs

_REPLACED = ("_to_copy", "clone", "empty")  # By operators that know the order of dimensions.


def relabelled(program: ExportedProgram, whole: Collection[OpOverload]) -> ExportedProgram | None:
    """Return the edge program, or None if `to_edge` has any work to do.

    Args:
        whole: The operators that need not be decomposed.
    """
    nodes = graphs.operators(program.graph_module)
    is_plain = not program.range_constraints and not programs.updates(program)
    if not is_plain or not any(map(meta.QUANTIZED.is_on, nodes)):
        return None
    if not all(_is_a_last_write(node, program) or _is_finished(node, whole) for node in nodes):
        return None
    given, program = program, programs.copy_program(program)
    for original, node in zip(given.graph.nodes, program.graph.nodes, strict=True):
        node.meta["from_node"] = [NodeSource(original, "relabelled", NodeSourceAction.CREATE)]
    for node, given_as in programs.inputs(program).items():
        if hasattr(builtins, node.name):  # Any copy of the graph would rename it.
            node.name = node.target = given_as.arg.name = f"{node.name}_"
    names, updates = {node: x.target for node, x in programs.inputs(program).items()}, []
    for write in program.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        state, new = write.all_input_nodes
        spec = OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(new.name), names[state])
        updates.append((spec, new))
        program.graph.erase_node(write)
    programs.set_outputs(program, updates + programs.outputs(program))
    editing.sweep(program.graph_module)
    exir.label_as_edge(program)
    return program


def _is_a_last_write(node: fx.Node, program: ExportedProgram) -> bool:
    if node.target is not torch.ops.aten.copy_.default or len(node.all_input_nodes) != 2:
        return False
    state, new = node.all_input_nodes
    spec = programs.inputs(program).get(state)
    is_last = spec and spec.kind == InputKind.BUFFER and not node.users and max(state.users) is node
    kinds = {str((x.dtype, x.shape)) for x in (state.meta["val"], new.meta["val"])}
    return bool(is_last) and len(kinds) == 1 and new.op == "call_function"


def _is_finished(node: fx.Node, whole: Collection[OpOverload]) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or graphs.family(node) in _REPLACED:
        return False
    schema, given = _compat.schema(op), binding.arguments(node)
    comes_back = torch.Tag.view_copy in op.tags or op.namespace == "dim_order_ops"
    if op in exir.decompositions() and op not in whole and not comes_back:
        return False
    tensors = (each.name for each in schema.arguments if str(each.type) == "Tensor")
    results = graphs.result_vals(node)
    return (
        not any(each.alias_info for each in schema.arguments)
        and all(isinstance(given[name], fx.Node) for name in tensors)
        and all(isinstance(x, Tensor) and x.numel() and x.is_contiguous() for x in results)
    )
