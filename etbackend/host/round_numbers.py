import torch
from torch.export import ExportedProgram

from etbackend._ir import graphs

_NAMES = ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "fmod", "remainder")
_PLACES = {f"aten.{name}.Scalar": 1 for name in _NAMES} | {"aten.pow.Scalar": 0}


def round_numbers(program: ExportedProgram) -> None:
    """Round a number to the 16 bits of the other operand, as PyTorch does, where that matters."""
    for node in graphs.operators(program.graph_module):
        place = _PLACES.get(graphs.op_name(node))
        if place is not None and isinstance(number := node.args[place], int | float):
            dtype = node.all_input_nodes[0].meta["val"].dtype
            if dtype in (torch.float16, torch.bfloat16):
                node.update_arg(place, torch.tensor(number, dtype=torch.float64).to(dtype).item())
