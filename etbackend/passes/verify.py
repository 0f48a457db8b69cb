from torch.export import ExportedProgram

from etbackend._compat import OpOverload, exir
from etbackend._ir import graphs


def verify(program: ExportedProgram) -> None:
    """Run ExecuTorch's edge verifier, once. A backend may take operators that are not core ATen."""
    targets = {exir.unwrap(node.target) for node in graphs.operators(program.graph_module)}
    exir.verify(program, allowed=[op for op in targets if isinstance(op, OpOverload)])
