"""How long an operator takes in ExecuTorch's own kernels, and in a delegate of unknown make.

The unit is that of `_ir.costs`, in which a delegate reads or writes 4,096 floats: about 200 ns.
The host's figures are rounded from `benchmarks/host_kernels.py`, and include the corrections.
"""

import math

from torch import fx

from etbackend._ir import binding, costs, graphs, traits
from etbackend._ir.traits import Trait

UNIT = 200  # Nanoseconds.
_HOST_LAUNCH = 1.0

# Nanoseconds for each element of the largest operand or result.
_BY_FAMILY = {
    0.15: """alias_copy clone _clone_dim_order cat constant_pad_nd embedding expand_copy full
        full_like index index_select repeat scalar_tensor select_copy slice_copy
        split_with_sizes_copy squeeze_copy unsqueeze_copy""",
    0.3: "add sub mul neg abs relu logical_not",
    0.5: "sum mean amax amin any",
    1.0: "div reciprocal var",
    1.3: "native_layer_norm",
    5.0: "_softmax clamp gelu hardtanh pow rsqrt",
    8.0: "elu erf expm1 flip log1p tanh where",
    18.0: "_native_batch_norm_legit native_group_norm",
}
_NANOSECONDS = {family: time for time, names in _BY_FAMILY.items() for family in names.split()}
_OTHERS = 2.0
_BROADCASTING, _STRIDED = 1.0, 2.5  # The least for operands that are not read in order.
_WITH_SEVERAL_INDICES = 20.0
_PER_MULTIPLICATION = {Trait.PRODUCT: 0.03, Trait.CONVOLUTION: 2.0}
_PER_TAP = 10.0  # Of a pool's window.
_REDUCING = 12  # How much slower a delegate reduces and pools than it streams.
_MOVING = 2  # Likewise, how much slower it moves data about.
_TURNING = 3  # Its launches for that, with a change of layout on either side.


def on_the_host(node: fx.Node) -> float:
    if node.target is graphs.VIEW:  # The memory plan makes it an alias.
        return 0
    sizes = [costs.elements(each) for each in (node, *node.all_input_nodes)]
    count = sizes[0] if traits.has(node, Trait.SLICE | Trait.LOOKUP) else max(sizes)
    time = _NANOSECONDS.get(graphs.family(node), _OTHERS)
    if traits.has(node, Trait.POINTWISE) and any(1 < size < count for size in sizes):
        time = max(time, _BROADCASTING)
    if _reduces(node) and not _is_along_the_last_axis(node):
        time = max(time, _STRIDED)
    if graphs.family(node) == "index" and len(node.all_input_nodes) > 2:
        time = _WITH_SEVERAL_INDICES
    total = count * time
    for kind, each in _PER_MULTIPLICATION.items():
        if traits.has(node, kind):
            total = sizes[0] * _NANOSECONDS["clone"] + costs.multiplications(node) * each
    if traits.has(node, Trait.POOL):
        total = _taps(node) * _PER_TAP
    return _HOST_LAUNCH + total / UNIT


def in_a_delegate(node: fx.Node) -> float:
    """Any chip is best at products and at what goes element by element."""
    if _reduces(node) or traits.has(node, Trait.POOL):
        return _TURNING + (costs.price(node) - 1) * _REDUCING
    if traits.has(node, Trait.TRANSPOSE | Trait.SLICE | Trait.JOIN):
        return 1 + (costs.price(node) - 1) * _MOVING
    if graphs.family(node) == "_softmax" and node.meta["val"].dim() == 4:
        # After a convolution XNNPACK would take it along the wrong axis, so prefer three.
        return costs.price(node) + 1
    return costs.price(node)


def _reduces(node: fx.Node) -> bool:
    return graphs.family(node) in ("sum", "mean", "amax", "amin", "any", "max", "min", "var")


def _is_along_the_last_axis(node: fx.Node) -> bool:
    dims, rank = binding.arguments(node).get("dim"), node.all_input_nodes[0].meta["val"].dim()
    return dims in (-1, rank - 1, [-1], [rank - 1])


def _taps(node: fx.Node) -> int:
    """Return how many elements a pool reads, each as often as it is in a window."""
    if not (kernel := binding.arguments(node).get("kernel_size")):
        return costs.elements(node.all_input_nodes[0])
    return costs.elements(node) // len(graphs.result_vals(node)) * math.prod(kernel)
