"""What a method's integer inputs and outputs stand for: in its graph, and in a `.pte`.

A `.pte` has five constant methods for each, under the names of ExecuTorch's `quantize_io_pass`.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from etbackend._ir import graphs, programs, traits
from etbackend._ir.integers import Quantization
from etbackend.backend.views import Views
from etbackend.serialization.format import DTYPE_CODES, DTYPES

_KEYS = ("scale", "zp", "quant_min", "quant_max", "dtype")
NAME = re.compile(rf"(.*_)?(input|output)\d+_({'|'.join(_KEYS)})", re.DOTALL)
"""That of one of those constant methods."""


@dataclass(frozen=True)
class Edges:
    """What the integers of each flattened input and output stand for. None for any other."""

    inputs: tuple[Quantization | None, ...]
    outputs: tuple[Quantization | None, ...]


def in_graph(program: ExportedProgram) -> Edges:
    """Return them for a program before or after it is lowered."""
    ends = programs.user_inputs(program), programs.user_outputs(program)
    return Edges(*(tuple(_meaning(program, node) for node in nodes) for nodes in ends))


def as_constants(method: str, program: ExportedProgram) -> dict[str, float | int]:
    """Return the constant methods that describe a method's edges, with their values."""
    edges, constants = in_graph(program), dict[str, float | int]()
    # The runtime returns the inputs that a method changes ahead of the method's own outputs.
    kinds = [spec.kind for spec in program.graph_signature.output_specs]
    changed = [None] * kinds.count(OutputKind.USER_INPUT_MUTATION)
    for side, held in (("input", edges.inputs), ("output", (*changed, *edges.outputs))):
        for index, q in enumerate(held):
            if q and not q.scale.dim():
                values = float(q.scale), int(q.zero_point), q.min, q.max, DTYPE_CODES[q.dtype]
                for names in _names(method, side, index):
                    constants |= dict(zip(names, values, strict=True))
    return constants


def from_constants(constants: Mapping[str, Any], method: str, inputs: int, outputs: int) -> Edges:
    """Return the edges of a method that takes and returns so many values in the runtime."""

    def read(side: str, index: int) -> Quantization | None:
        for names in _names(method, side, index):
            if all(name in constants for name in names):
                scale, zero_point, least, most, code = (constants[name] for name in names)
                scale = torch.tensor(scale, dtype=torch.float64)
                return Quantization(DTYPES[code], scale, torch.tensor(zero_point), least, most)
        return None

    return Edges(
        tuple(read("input", index) for index in range(inputs)),
        tuple(read("output", index) for index in range(outputs)),
    )


def _names(method: str, side: str, index: int) -> Iterator[list[str]]:
    """ExecuTorch's pass leaves the method out unless it is told one, so applications read both."""
    yield [f"{method}_{side}{index}_{key}" for key in _KEYS]
    if method == "forward":
        yield [f"{side}{index}_{key}" for key in _KEYS]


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
