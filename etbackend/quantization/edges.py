"""Integers as a model's own inputs and outputs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import fakes, pytree
from etbackend._ir import graphs, programs, quantization, traits
from etbackend._ir.integers import Quantization
from etbackend.backend.views import Views
from etbackend.errors import EtBackendError, warn
from etbackend.validation import Lowered, method_of


@dataclass(frozen=True)
class Edges:
    """What the integers of each flattened input and output stand for. None for any other."""

    inputs: tuple[Quantization | None, ...]
    outputs: tuple[Quantization | None, ...]


def edges_of(program: Lowered, method: str = "forward") -> Edges:
    """Return the scales that a caller needs, for a program before or after it is lowered."""
    program = method_of(program, method)
    ends = programs.user_inputs(program), programs.user_outputs(program)
    return Edges(*(tuple(_meaning(program, node) for node in nodes) for nodes in ends))


def _meaning(program: ExportedProgram, node: Any) -> Quantization | None:
    """Follow integers through the host's transposes, and into a delegate."""
    val = node.meta.get("val") if isinstance(node, fx.Node) else None
    if not isinstance(val, Tensor) or val.is_floating_point():
        return None
    is_input = bool(node.op == "placeholder")
    views, waiting = Views(programs.stored(program)), [node]
    for each in waiting:
        if found := views.value(each).quantization:
            return found
        for other in each.users if is_input else [graphs.producer(each)]:
            if traits.has(other, traits.Trait.RESHAPE | traits.Trait.TRANSPOSE):
                waiting.append(other if is_input else other.all_input_nodes[0])
            elif graphs.is_delegate_call(other):
                inner = graphs.attribute(other.all_input_nodes[0]).original_module
                if is_input:
                    return _meaning(inner, programs.user_inputs(inner)[other.args.index(each) - 1])
                return _meaning(inner, programs.user_outputs(inner)[each.args[1]])
    return None


def with_integer_io(program: ExportedProgram) -> ExportedProgram:
    """Return a copy of a quantized program that takes and returns the integers themselves.

    An input or an output that float operators need stays as it is, with a warning.
    """
    program = programs.copy_program(_checked(program))
    inputs, results = programs.user_inputs(program), graphs.results(program.graph)
    returned = programs.user_outputs(program)
    for node in inputs:
        _take_integers(node)
    results = [
        quantization.integers_read(node) if node in returned and _is_plain(node) else node
        for node in results
    ]
    program.graph.output_node().args = (tuple(results),)
    for node in filter(lambda node: isinstance(node, fx.Node) and not node.users, set(returned)):
        program.graph.erase_node(node)
    programs.restore_invariants(program)
    _warn_of_floats("input", inputs)
    _warn_of_floats("output", programs.user_outputs(program))
    if program.example_inputs:
        leaves, structure = pytree.tree_flatten(program.example_inputs)
        pairs = zip(leaves, edges_of(program).inputs, strict=True)
        leaves = [q.quantize(x) if q and x.is_floating_point() else x for x, q in pairs]
        program.example_inputs = structure.unflatten(leaves)
    return program


def _take_integers(node: fx.Node) -> None:
    readers = [user for user in node.users if graphs.op_name(user) != "aten.sym_size.int"]
    are_quantizes = all(_is_plain(user) and quantization.is_quantize(user) for user in readers)
    if are_quantizes and len({user.args[1:] for user in readers}) == 1:
        node.meta["val"] = fakes.fake_empty(fakes.fake_mode(node.graph), readers[0].meta["val"])
        node.meta.pop("tensor_meta", None)
        for quantize in readers:
            quantize.replace_all_uses_with(node)
            node.graph.erase_node(quantize)


def _is_plain(node: object) -> bool:
    """Whether it quantizes or dequantizes with one scale, which is known ahead of time."""
    if not isinstance(node, fx.Node):
        return False
    return quantization.is_per_tensor(node) and len(node.all_input_nodes) == 1


def _warn_of_floats(kind: str, nodes: list[fx.Node]) -> None:
    for index, node in enumerate(nodes):
        if graphs.is_float(node) and node.users:
            warn(
                f"The model's {kind} {index} stays in float, since an operator beside it is not "
                "quantized, or not at one scale. explain() says why."
            )


def _checked(program: ExportedProgram) -> ExportedProgram:
    if not isinstance(program, ExportedProgram):
        raise EtBackendError(
            f"Expected an ExportedProgram, not a {type(program).__name__}. Give what "
            "etbackend.quantize() returns, or export the quantized model first."
        )
    return program
