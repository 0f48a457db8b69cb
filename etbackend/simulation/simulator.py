"""`Simulator`: a backend for a chip that has been declared, and has no emitter yet."""

from etbackend import serialization
from etbackend.backend.base import Backend, Executor, rules
from etbackend.backend.graph import Graph
from etbackend.backend.weights import Weights
from etbackend.simulation.interpreter import Interpreter


class Simulator(Backend):
    """A `Backend` with `compile` and `load` supplied. A subclass only declares its operators.

    Its blob is that of `etbackend.serialization`, and it runs from those bytes in ExecuTorch's
    runtime. An integer node is computed exactly from its integers, and rounded once.
    """

    interpolates_tables: bool = False
    """Whether a `TABLE` on int16 is looked up in an `interpolated_table`, as on a real chip."""

    def compile(self, graph: Graph) -> bytes:
        """Return the graph as it is. The declared methods are not called."""
        for node in graph.nodes:
            rules(self).emitter(node)  # What is not declared fails here, and not at `load`.
        return serialization.write(graph)

    def load(self, blob: bytes, weights: Weights) -> Executor:
        """Return an `Interpreter` for the operators that this class declares."""
        graph, declared = serialization.read(blob, weights), rules(self).operators
        return Interpreter(graph, declared, interpolates_tables=self.interpolates_tables)
