import torch
from torch.export import ExportedProgram

from etbackend._ir import graphs

_NAMES = ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "fmod", "remainder")
_SENSITIVE = {f"aten.{name}.Scalar" for name in _NAMES}


def round_numbers(program: ExportedProgram) -> None:
    """Round a number to the 16 bits of the other operand, as PyTorch does, where that matters."""
    for node in graphs.operators(program.graph_module):
        if graphs.op_name(node) in _SENSITIVE and isinstance(number := node.args[1], int | float):
            dtype = node.all_input_nodes[0].meta["val"].dtype
            if dtype in (torch.float16, torch.bfloat16):
                node.update_arg(1, torch.tensor(number, dtype=torch.float64).to(dtype).item())
