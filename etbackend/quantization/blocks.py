"""Takes the bias off a layer whose weight is to be in blocks.

A bias is added to the sum of the integers' products, and with blocks that sum has no one scale. On
a chip that also has wider weights, such a layer would be taken in those, and never rewritten.
"""

import torch
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import binding, graphs, meta
from etbackend.backend.rules import Rules
from etbackend.backend.schemes import Scheme, plain

_LINEAR, _ADD = "aten.linear.default", "aten.add.Tensor"


def add_biases_apart(program: ExportedProgram, declared: Rules) -> None:
    def schemes(op: str) -> list[Scheme]:
        return [plain(rule.scheme) for rule in declared.singles.get(op, ()) if rule.scheme]

    layers, sums = schemes(_LINEAR), schemes(_ADD)
    for node in list(program.graph.nodes):
        if not (layers and graphs.op_name(node) == _LINEAR and meta.TO_QUANTIZE.is_on(node)):
            continue
        args, pinned = binding.arguments(node), meta.TO_QUANTIZE.of(node)
        scheme = pinned if pinned in layers else layers[0]
        size = scheme.is_static and scheme.weights and scheme.weights.block_size
        as_wide = next((each for each in sums if each.activations == scheme.activations), None)
        if args["bias"] and size and as_wide and graphs.val(args["weight"]).shape[-1] % size == 0:
            binding.set_argument(node, "bias", None)
            added = graphs.pass_through(node, exir.edge(torch.ops.aten.add.Tensor), args["bias"])
            graphs.inherit_place(added, node)
            meta.TO_QUANTIZE.put(added, as_wide)
