"""Finds a quantized program's layers, and the value of the float model that each stands for."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, meta, quantization
from etbackend.backend.wiring import only_reader
from etbackend.diagnostics.placements import short_name


@dataclass(frozen=True)
class Tap:
    node: fx.Node
    """The layer's quantize, or its last node if its result is in float."""
    reference: str
    """The name of the float model's node."""
    is_moved: bool
    module: str
    op: str
    source: str | None


def taps(quantized: ExportedProgram, in_float: ExportedProgram) -> list[Tap]:
    originals = {(graphs.op_name(n), n.name): n for n in graphs.operators(in_float.graph_module)}
    parts = {
        n: graphs.users_call(n) for n in _operators(quantized) if not quantization.is_conversion(n)
    }
    parts = {
        node: call for node, call in parts.items() if call in originals and "from_node" in node.meta
    }
    last_parts = {call: node for node, call in parts.items()}
    found = []
    for node, call in parts.items():
        original, end = originals[call], _end(node, parts)
        if last_parts[call] is not node or end is None or _only_moves(original):
            continue
        norm = only_reader(original)
        if (
            norm
            and "batch_norm" in graphs.family(norm)
            and (graphs.op_name(norm), norm.name) not in last_parts
        ):
            original = norm  # It was folded in.
        chain = _fused(node, parts)
        op = " + ".join(dict.fromkeys(short_name(parts[each][0]).rstrip("_") for each in chain))
        place = graphs.module_path(chain[0]), op, graphs.source_line(chain[0])
        found.append(Tap(end, original.name, meta.is_moved(node), *place))
    return found


def _operators(program: ExportedProgram) -> Iterator[fx.Node]:
    for node in program.graph.nodes:
        if graphs.is_delegate_call(node):
            yield from _operators(graphs.attribute(node.all_input_nodes[0]).original_module)
        elif graphs.is_operator(node):
            yield node


def _only_moves(original: fx.Node) -> bool:
    is_view = getattr(original.target, "is_view", False)
    return is_view or graphs.family(original) in ("dropout", "clone", "contiguous", "pad")


def _is_glue(node: fx.Node, parts: dict[fx.Node, tuple[str, str]]) -> bool:
    """Whether it only unpacks a result, or changes its layout for the backend."""
    is_transpose = graphs.family(node) == "permute_copy" and node not in parts
    return is_transpose or graphs.is_getitem(node)


def _end(node: fx.Node, parts: dict[fx.Node, tuple[str, str]]) -> fx.Node | None:
    end = node
    while (reader := only_reader(end)) and _is_glue(reader, parts):
        end = reader
    if reader and quantization.is_quantize(reader) and len(reader.all_input_nodes) == 1:
        return reader
    sources = [_source(arg, parts) for arg in node.all_input_nodes]
    dequantizes = list(filter(quantization.is_dequantize, sources))
    first = sources[graphs.family(node) == "addmm"] if sources else node
    is_static = quantization.is_per_tensor(first) and not quantization.dynamic_steps(first)
    return end if dequantizes and not is_static else None  # Its weight, or its scale is dynamic.


def _source(node: fx.Node, parts: dict[fx.Node, tuple[str, str]]) -> fx.Node:
    while _is_glue(node, parts):
        node = node.all_input_nodes[0]
    return node


def _fused(last: fx.Node, parts: dict[fx.Node, tuple[str, str]]) -> list[fx.Node]:
    """Return the operators from the last dequantize on, such as a convolution and its `relu`."""
    chain = [last]
    while chain[0].all_input_nodes:
        sources = [_source(arg, parts) for arg in chain[0].all_input_nodes]
        if any(map(quantization.is_dequantize, sources)) or sources[0] not in parts:
            break
        chain.insert(0, sources[0])
    return chain
