"""What an operator costs, roughly and on any chip: one for its launch, and more for its data."""

import math
from collections.abc import Mapping

from torch import Tensor, fx

from etbackend._compat import fakes, pytree
from etbackend._ir import binding, graphs, programs, traits
from etbackend._ir.prelude import SMALL
from etbackend._ir.traits import Trait

_MULTIPLYING = Trait.PRODUCT | Trait.CONVOLUTION
_ELEMENTS, _MULTIPLICATIONS = 4096, 65536  # As costly as a launch.
_LONGEST = 4096  # A dynamic size counts as its bound, up to this. A bound may be endless.


def price(node: fx.Node) -> float:
    if traits.has(node, Trait.RESHAPE):
        return 1 / 8
    written = elements(node)
    reads_a_part = traits.has(node, Trait.SLICE | Trait.LOOKUP)
    read = written if reads_a_part else sum(map(elements, node.all_input_nodes))
    return 1 + (read + written) / _ELEMENTS + multiplications(node) / _MULTIPLICATIONS


def copying(node: fx.Node) -> float:
    """Return what it costs to read a result and write it elsewhere."""
    return 2 * elements(node) / _ELEMENTS


def multiplications(node: fx.Node) -> int:
    """Return how many a product or a convolution makes. Other operators count none."""
    return elements(node) * _terms(node) if traits.has(node, _MULTIPLYING) else 0


def work(node: fx.Node) -> int:
    """Return its multiplications and the elements that it writes. Both cost more in more bits."""
    return 1 if traits.has(node, Trait.RESHAPE) else multiplications(node) + elements(node)


def is_heavy(node: fx.Node, stored: Mapping[fx.Node, programs.Stored]) -> bool:
    """Whether it is worth a delegate of its own: a product, a lookup or a reader of weights."""
    is_named = graphs.family(node) in ("embedding", "scaled_dot_product_attention")
    if is_named or traits.has(node, _MULTIPLYING):
        return True
    return any(stored[arg].tensor.nbytes > SMALL for arg in node.all_input_nodes if arg in stored)


def nbytes(node: fx.Node) -> int:
    """Estimate the size of its results. A dynamic size counts as at most `_LONGEST`."""
    return sum(_count(val) * val.element_size() for val in _vals(node))


def _terms(node: fx.Node) -> int:
    """Return how many products add up to one element of the result."""
    args = binding.arguments(node)
    if traits.has(node, Trait.CONVOLUTION):
        weight = args["weight"].meta["val"]
        return _count(weight) // max(_size(weight.shape[0]), 1)
    first = args.get("mat1") or args.get("batch1") or node.args[0]
    return _size(first.meta["val"].shape[-1])  # type: ignore[union-attr]


def _vals(node: fx.Node) -> list[Tensor]:
    return [val for val in pytree.tree_leaves(node.meta.get("val")) if isinstance(val, Tensor)]


def elements(node: fx.Node) -> int:
    return sum(map(_count, _vals(node)))


def _count(val: Tensor) -> int:
    return math.prod(map(_size, val.shape))


def _size(size: int) -> int:
    return size if isinstance(size, int) else min(fakes.upper_bound(size), _LONGEST)
