"""What a backend's author subclasses, declares and is given."""

from etbackend._ir.integers import Quantization
from etbackend.backend.base import Backend, Compiled, Executor
from etbackend.backend.declarations import Unsupported, op, pattern
from etbackend.backend.device import LoadContext, RuntimeOptions, hardware_check, kernel_lookup
from etbackend.backend.graph import Dim, Graph, Node, Value
from etbackend.backend.weights import Weights
from etbackend.backend.windows import Window

__all__ = [
    "Backend",
    "Compiled",
    "Dim",
    "Executor",
    "Graph",
    "LoadContext",
    "Node",
    "Quantization",
    "RuntimeOptions",
    "Unsupported",
    "Value",
    "Weights",
    "Window",
    "hardware_check",
    "kernel_lookup",
    "op",
    "pattern",
]
