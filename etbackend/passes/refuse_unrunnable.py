from torch.export import ExportedProgram

from etbackend._ir import graphs
from etbackend.errors import EtBackendError

_UNRUNNABLE = {"while_loop", "while_loop_stack_output", "associative_scan", "flex_attention"}


def refuse_unrunnable(program: ExportedProgram) -> None:
    """Refuse the control flow that ExecuTorch lacks, while its source line is still known."""
    for node in graphs.operators(program.graph_module):
        if (name := graphs.op_name(node)) in _UNRUNNABLE:
            raise EtBackendError(
                f"ExecuTorch cannot run {name}, used at {graphs.source_line(node)}. Write it "
                "with torch.cond, map or scan, or as a Python loop of a fixed length."
            )
