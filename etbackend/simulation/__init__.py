"""A backend that only declares, and the interpreter that runs its blobs."""

from etbackend.simulation.interpreter import Interpreter
from etbackend.simulation.simulator import Simulator

__all__ = ["Interpreter", "Simulator"]
