"""What the rounding of a rule's parts costs, beside their work.

A part loses bits if the result depends on values of it that are far below its largest. A rule says
so with `tools.losing`. A square needs no such word, since it always doubles the bits of a range.
"""

from torch import fx

from etbackend._ir import graphs, traits
from etbackend.backend.rules import Rules
from etbackend.legalization.tracing import Body
from etbackend.rewrites import tools

_OF_A_SQUARE = 13
_AS_BAD_AS_THE_WORK = 2**-7  # An error of this share of a result doubles a rule's cost.


def factor(body: Body, bits: int, declared: Rules) -> float:
    """Return what the cost of a rule's own operators is multiplied by, at this width."""
    operators = filter(graphs.is_operator, body.graph.nodes)
    rounded = (node for node in operators if declared.rounds(graphs.op_name(node)))
    lost = filter(None, map(_lost_bits, rounded))
    return 1 + sum(2.0 ** (each - bits) for each in lost) / _AS_BAD_AS_THE_WORK


def _lost_bits(node: fx.Node) -> float:
    return getattr(node.meta["val"], tools.LOST_BITS, _OF_A_SQUARE if traits.is_square(node) else 0)
