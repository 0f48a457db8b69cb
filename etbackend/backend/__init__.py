"""What a backend's author subclasses, declares and is given."""

from etbackend._ir.integers import Quantization
from etbackend.backend.base import Backend, Executor
from etbackend.backend.declarations import Unsupported, op, pattern
from etbackend.backend.graph import Dim, Graph, Node, Value
from etbackend.backend.results import Compiled
from etbackend.backend.weights import Weights
from etbackend.backend.windows import Window

__all__ = [
    "Backend",
    "Compiled",
    "Dim",
    "Executor",
    "Graph",
    "Node",
    "Quantization",
    "Unsupported",
    "Value",
    "Weights",
    "Window",
    "op",
    "pattern",
]
