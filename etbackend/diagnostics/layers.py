"""Finds a quantized program's layers, and the value of the float model that each stands for."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, meta, quantization, traits
from etbackend.diagnostics.placements import short_name

Call = tuple[str, str]
"""An operator of the model, and the name of its node."""


@dataclass(frozen=True)
class Tap:
    node: fx.Node
    """The layer's quantize, or its last node if its result is in float."""
    reference: str
    """The name of the float model's node."""
    arrangement: Sequence[tuple[str, list[int]]]
    module: str
    op: str
    source: str | None

    def arranged(self, wanted: Tensor, shape: Sequence[int]) -> Tensor:
        """Return the float model's value in the form that a rewrite has given this one."""
        places = torch.arange(wanted.numel()).reshape(shape)
        for kind, argument in self.arrangement:
            places = places.permute(argument) if kind == "permute" else places.reshape(argument)
        return wanted.flatten()[places.flatten().argsort()].reshape(shape)


def taps(quantized: ExportedProgram, in_float: ExportedProgram) -> list[Tap]:
    originals = {(graphs.op_name(n), n.name): n for n in graphs.operators(in_float.graph_module)}
    parts: dict[Call, list[fx.Node]] = defaultdict(list)
    for node in filter(graphs.is_operator, quantized.graph.nodes):
        if not quantization.is_conversion(node):
            parts[graphs.users_call(node)].append(node)
    found = []
    for call in parts.keys() & originals.keys():
        node, original = _last_to_compute(parts[call]), originals[call]
        chain = _fused(node) if node else []
        if not chain or (end := _end(chain)) is None:
            continue
        norm = graphs.only_reader(original)
        is_norm = norm is not None and "batch_norm" in graphs.family(norm)
        if norm and is_norm and (graphs.op_name(norm), norm.name) not in parts:
            original = norm  # It was folded in.
        names = (short_name(graphs.users_call(each)[0]).rstrip("_") for each in chain)
        place = graphs.module_path(chain[0]), " + ".join(dict.fromkeys(names))
        arrangement = meta.ARRANGEMENT.of(chain[-1], [])
        found.append(Tap(end, original.name, arrangement, *place, graphs.source_line(chain[0])))
    return sorted(found, key=lambda tap: tap.node)


def _last_to_compute(parts: Sequence[fx.Node]) -> fx.Node | None:
    """Return None if there is none, or if it is unknown how its result is then reordered."""
    for index, node in reversed(list(enumerate(parts))):
        is_view = getattr(node.target, "is_view", False)
        if not is_view and not traits.has(node, traits.Trait.MOVEMENT):
            is_reordered = any(graphs.family(later) == "permute_copy" for later in parts[index:])
            return None if is_reordered and not meta.ARRANGEMENT.of(node) else node
    return None


def _fused(last: fx.Node) -> list[fx.Node]:
    """Return the operators from the dequantizes on, such as a convolution and its `relu`.

    For an operator that was left in float, or that only drops out or copies, return nothing.
    """
    chain = [last]
    while not any(map(quantization.is_dequantize, chain[0].all_input_nodes)):
        source = chain[0].all_input_nodes and graphs.producer(chain[0].all_input_nodes[0])
        if not source or not graphs.is_operator(source) or len(source.users) > 1:
            return []
        chain.insert(0, source)
    is_idle = graphs.family(last) in ("dropout", "clone")
    return [] if is_idle or any(map(meta.why_in_float, chain)) else chain


def _end(chain: Sequence[fx.Node]) -> fx.Node | None:
    end = (graphs.tensor_results(chain[-1]) or [chain[-1]])[0]
    reader = graphs.only_reader(end)
    if reader and quantization.is_quantize(reader) and len(reader.all_input_nodes) == 1:
        return reader
    # Its result is in float if only its weight is quantized, or its operand is on each call.
    operand = chain[0].all_input_nodes[1 if graphs.family(chain[0]) == "addmm" else 0]
    is_static = quantization.is_per_tensor(operand) and not quantization.dynamic_steps(operand)
    return end if len(chain) == 1 and not is_static else None
