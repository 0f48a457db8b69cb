"""Integers as a model's own inputs and outputs."""

import os

from torch import fx
from torch.export import ExportedProgram

from etbackend import edges
from etbackend._compat import fakes, pytree
from etbackend._files import StrPath
from etbackend._ir import graphs, programs, quantization
from etbackend.edges import Edges
from etbackend.errors import EtBackendError, require_method, warn
from etbackend.runtime import Program, pte
from etbackend.validation import Lowered, method_of


def edges_of(program: Lowered | Program | StrPath | bytes, method: str = "forward") -> Edges:
    """Return the scales that a caller needs.

    Args:
        program: A quantized or a lowered program, a loaded one, or a `.pte` as a path or bytes.
    """
    if isinstance(program, Program):
        return program[method].edges
    if isinstance(program, str | os.PathLike | bytes):
        signatures = pte.signatures(program)
        require_method(method, signatures)
        return signatures[method].edges
    return edges.in_graph(method_of(program, method))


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
