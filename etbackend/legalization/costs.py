"""What an operator costs, roughly and on any chip: one for its launch, and more for its data."""

import math
from collections.abc import Mapping

from torch import Tensor, fx

from etbackend._compat import exir, pytree
from etbackend._ir import graphs, programs
from etbackend._ir.ahead import SMALL

_VIEWS = {"view_copy", "unsqueeze_copy", "squeeze_copy"}
_READING_A_PART = {"slice_copy", "select_copy", "embedding", "index_select", "index", "gather"}
_PRODUCTS = {"mm", "bmm", "addmm", "matmul", "linear", "convolution", "conv1d", "conv2d", "conv3d"}
_ELEMENTS, _MULTIPLICATIONS = 4096, 65536  # As costly as a launch.
_LONGEST = 4096  # A dynamic size counts as its bound, up to this. A bound may be endless.


def price(node: fx.Node) -> float:
    family = graphs.family(node)
    if family in _VIEWS:
        return 1 / 8
    written = _elements(node)
    read = written if family in _READING_A_PART else sum(map(_elements, node.all_input_nodes))
    multiplications = written * _terms(node) if family in _PRODUCTS else 0
    return 1 + (read + written) / _ELEMENTS + multiplications / _MULTIPLICATIONS


def is_heavy(node: fx.Node, stored: Mapping[fx.Node, programs.Stored]) -> bool:
    """Whether it is worth a delegate of its own: a product, a lookup or a reader of weights."""
    family, held = graphs.family(node), [stored[a] for a in node.all_input_nodes if a in stored]
    if family in _PRODUCTS or family in ("embedding", "scaled_dot_product_attention"):
        return True
    return any(entry.tensor.nbytes > SMALL for entry in held)


def nbytes(node: fx.Node) -> int:
    """Estimate the size of its results. A dynamic size counts as at most `_LONGEST`."""
    return sum(_count(val) * val.element_size() for val in _vals(node))


def _terms(node: fx.Node) -> int:
    """Return how many products add up to one element of the result."""
    family = graphs.family(node)
    first, second = (arg.meta["val"] for arg in node.args[family == "addmm" :][:2])  # type: ignore[union-attr]
    if family.startswith("conv"):
        return _count(second) // max(_size(second.shape[0]), 1)
    return _size(first.shape[-1])


def _vals(node: fx.Node) -> list[Tensor]:
    return [val for val in pytree.tree_leaves(node.meta.get("val")) if isinstance(val, Tensor)]


def _elements(node: fx.Node) -> int:
    return sum(map(_count, _vals(node)))


def _count(val: Tensor) -> int:
    return math.prod(map(_size, val.shape))


def _size(size: int) -> int:
    return size if isinstance(size, int) else min(exir.upper_bound(size), _LONGEST)
