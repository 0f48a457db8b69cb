import torch
from torch.export import ExportedProgram

from etbackend._ir import graphs

_COMPARISONS = {f"aten.{name}.Scalar" for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def round_compared_numbers(program: ExportedProgram) -> None:
    """Round a number to the 16-bit floats that it is compared with. PyTorch does, the host not."""
    for node in graphs.operators(program.graph_module):
        if graphs.op_name(node) in _COMPARISONS and isinstance(number := node.args[1], int | float):
            dtype = node.all_input_nodes[0].meta["val"].dtype
            if dtype in (torch.float16, torch.bfloat16):
                node.update_arg(1, torch.tensor(number, dtype=torch.float64).to(dtype).item())
