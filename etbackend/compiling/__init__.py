"""From the programs that ExecuTorch cuts out to their bytes: cached, in parallel, or refused."""

from etbackend.compiling.compiler import Compiler, Refused, Task
from etbackend.compiling.reading import read_graph

__all__ = ["Compiler", "Refused", "Task", "read_graph"]
