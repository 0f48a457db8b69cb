"""Which nodes are rewritten into float operators, which into integer ones, and which not at all."""

import functools

from torch import SymInt, fx
from torch.export import ExportedProgram

from etbackend._compat import fakes
from etbackend._ir import graphs, meta, programs, quantization
from etbackend.forms import propagation
from etbackend.legalization.calls import Fact, Role
from etbackend.legalization.search import Search
from etbackend.target import Target, integer_rules

_UNDOING = "a rewrite would undo its quantization"
_OF_A_FLOAT = 24  # Bits, for a scheme that rounds only weights.


class Searches:
    def __init__(self, program: ExportedProgram, target: Target, allowance: int) -> None:
        self.program, self.target, self._integers = program, target, integer_rules(target)
        mode = fakes.fake_mode(program.graph)
        self._at_width = functools.cache(functools.partial(Search, target, mode, allowance))
        self._quantized: set[fx.Node] = set()

    def at(self, node: fx.Node) -> Search:
        if not self._integers or not (meta.TO_QUANTIZE.is_on(node) or node in self._quantized):
            return self._at_width(None)
        scheme = meta.TO_QUANTIZE.of(node) or self._integers.schemes[0]
        integers = scheme.activations if scheme.is_static else None
        return self._at_width(integers.bits if integers else _OF_A_FLOAT)

    def beyond_help(self, refusals: meta.Refusals) -> dict[fx.Node, str]:
        """Return the nodes to leave alone, each with the reason if its refusal does not give it."""
        module = self.program.graph_module
        if not (declared := self._integers):
            return dict.fromkeys(_reading_refused_integers(module, refusals), _UNDOING)
        reading = propagation.reading_integers(module)
        self._quantized = {node for node in reading if not meta.why_in_float(node)}

        def is_hopeless(node: fx.Node, refusal: meta.Refusal) -> bool:
            if quantization.is_conversion(node):
                return True
            if node in self._quantized:
                return refusal.kind == meta.Kind.FORM  # No rewrite changes a scale.
            return not meta.TO_QUANTIZE.is_on(node) and not declared.has_floats

        return {node: "" for node, refusal in refusals.items() if is_hopeless(node, refusal)}

    def integer_weights(self) -> dict[fx.Node, Fact]:
        """Return the dequantized weights, for a backend to which those are constants."""
        stored = programs.stored(self.program) if self._integers else {}
        return {
            user: Fact(Role.INTEGERS)
            for node, entry in stored.items()
            for user in node.users
            if not entry.is_state and quantization.integers_read(user) is node
        }


def _reading_refused_integers(module: fx.GraphModule, refusals: meta.Refusals) -> list[fx.Node]:
    """Return the readers of refused dequantizes. A rewrite would put them on the chip in float."""
    sources: set[fx.Node] = set()
    found = []
    for node in graphs.host_nodes(module):
        is_reader = not sources.isdisjoint(node.all_input_nodes) and graphs.is_operator(node)
        is_size = isinstance(node.meta.get("val"), SymInt)
        if is_reader and not is_size and not quantization.is_quantize(node):
            found.append(node)
        is_moved_weight = is_reader and meta.FOLLOWS in node.meta
        if (quantization.is_dequantize(node) and node in refusals) or is_moved_weight:
            sources.add(node)
    return found
