"""Writes scales into a module, as quantizes and dequantizes. torchao folds the constants."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import fx
from torchao.quantization.pt2e.prepare import prepare
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from etbackend._ir import graphs, meta, quantization
from etbackend.fx import attributes, share_table_observers
from etbackend.fx.quantized import LOOKUPS
from etbackend.quantization import annotating
from etbackend.quantization.accuracy import joins
from etbackend.quantization.groups import Group, Place
from etbackend.quantization.places import Plan, mark, plan_in
from etbackend.quantization.scales import Scales, Tensors

_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_no_training


def installed(scales: Scales) -> Scales:
    """Give the module its mended tensors. What is returned no longer holds the old ones."""
    for node, tensor in scales.tensors.items():
        if graphs.attribute(node).data_ptr() != tensor.data_ptr():
            attributes.replace(node, tensor)
    return replace(scales, tensors={node: graphs.attribute(node) for node in scales.tensors})


def converted(module: fx.GraphModule, scales: Scales, divisors: Tensors) -> fx.GraphModule:
    """This is `prepare_pt2e` without its folding of batch norms, which spoils a shared weight."""
    plan = scales.places.plan
    for node in plan_in(module):
        if node in plan:
            mark(node, plan[node])
        else:
            meta.QUANTIZED.remove(node)
            meta.SCHEME.remove(node)
            meta.leave_in_float(node, joins.REASON)
    for node, sizes in divisors.items():
        meta.DIVISORS.put(graphs.producer(node), sizes.tolist())
    has_table = bool(tied_lookups(module, plan))
    annotating.mark_saturated(scales.places)
    of_place = scales.places.groups.of_place
    constants = {
        p: x for p, x in of_place.items() if isinstance(p, tuple) and p[0] in scales.tensors
    }
    held = _round_activations(module, scales, constants)
    dynamic = {
        (held.get(x, x), reader): form for (x, reader), form in scales.places.dynamic.items()
    }
    annotating.with_scales(module, scales, constants, dynamic)
    module = prepare(module, {}, False)
    if has_table:
        module = share_table_observers(module)
    for node in module.graph.find_nodes(op="call_function", target=_BATCH_NORM.default):
        node.target = _BATCH_NORM  # Or torchao exports a hundred patterns to look for training.
    return convert_pt2e(module)


def _round_activations(
    module: fx.GraphModule, scales: Scales, but_for: Collection[Place]
) -> dict[fx.Node, fx.Node]:
    """Return each result as it is once rounded. torchao would take quadratic time over these."""
    of_place, made = scales.places.groups.of_place, dict[tuple[fx.Node, Group], fx.Node]()
    ops, first = torch.ops.quantized_decomposed, graphs.first_step(module.graph)

    def rounded(value: fx.Node, group: Group, reader: fx.Node) -> fx.Node:
        if (value, group) not in made:
            scale, zero_point, form = scales.activations[group]
            args = float(np.float32(scale)), zero_point, form.min, form.max, form.dtype
            with module.graph.inserting_before(first if value.op == "placeholder" else value.next):
                there = module.graph.call_function(ops.quantize_per_tensor.default, (value, *args))
                back = module.graph.call_function(ops.dequantize_per_tensor.default, (there, *args))
            graphs.inherit_place(there, value)
            graphs.inherit_place(back, reader)  # At a cut, both then point at the host's operator.
            made[value, group] = back
        return made[value, group]

    held: dict[fx.Node, fx.Node] = {}
    for node in list(module.graph.nodes):
        for operand in node.all_input_nodes:
            value, group = held.get(operand, operand), of_place.get((operand, node))
            if group and group is not of_place.get(operand) and (operand, node) not in but_for:
                value = rounded(value, group, node)
            node.replace_input_with(operand, value)
        if node in of_place:
            held[node] = rounded(node, of_place[node], next(iter(node.users), node))
    return held


def tied_lookups(module: fx.GraphModule, plan: Plan) -> set[fx.Node]:
    """Return the host's lookups that may read a table in the integers of a quantized layer."""
    lookups = [node for node in module.graph.nodes if quantization.operator_name(node) in LOOKUPS]
    tied = {node for node in lookups if len(node.all_input_nodes[0].users) > 1} - plan.keys()
    weights = [chosen.scheme.weights for chosen in plan.values()]
    has_blocks = any(each and each.block_size for each in weights)
    return set() if not plan or has_blocks or any(map(meta.PINNED.is_on, tied)) else tied
