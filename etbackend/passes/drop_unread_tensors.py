from torch.export import ExportedProgram

from etbackend._ir import programs


def drop_unread_tensors(program: ExportedProgram) -> None:
    """Remove the read-only tensors that nothing reads, so that they never reach the file."""
    programs.drop_unread(program)
