from torch.export import ExportedProgram

from etbackend._compat import exir


def verify(program: ExportedProgram) -> None:
    """Check the graph once. A backend may take operators and dtypes that the host does not."""
    exir.verify(program)
