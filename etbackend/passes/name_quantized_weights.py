import re

from torch.export import ExportedProgram

from etbackend._ir import graphs, programs, quantization

_PART = re.compile(r"(.*\.|)parametrizations\.(\w+)\.original\d+")
_SUFFIXES = {"input": "", "scale": "_scale", "zero_point": "_zero_point"}


def name_quantized_weights(program: ExportedProgram) -> None:
    """Name the parts of a weight from `quantize_` after it. `to_edge` only numbers them."""
    stored, names = programs.stored(program), {}
    for node in filter(quantization.is_intx, graphs.operators(program.graph_module)):
        for role, given in quantization.arguments(node).items():
            entry = stored.get(given) if role in _SUFFIXES else None
            if entry and entry.node.op == "placeholder" and (part := _PART.fullmatch(entry.name)):
                names[entry.name] = part[1] + part[2] + _SUFFIXES[role]
    programs.rename(program, programs.usable_names(program, names))
