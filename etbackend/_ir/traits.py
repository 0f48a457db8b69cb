"""What each operator is. Code that treats a class of operators alike looks them up here."""

import functools
import operator
from collections.abc import Mapping
from enum import Flag, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from etbackend import _compat
from etbackend._compat import OpOverload, exir
from etbackend._ir import binding, graphs


class Trait(Flag):
    COPY = auto()  # It gives its operand as it is, in other memory.
    CAST = auto()
    RESHAPE = auto()  # It gives the same elements in the same order.
    TRANSPOSE = auto()
    FLIP = auto()
    SLICE = auto()
    BROADCAST = auto()
    JOIN = auto()
    PAD = auto()
    LOOKUP = auto()  # It picks elements by a tensor of indices.
    POINTWISE = auto()
    CLAMP = auto()
    ALONG_AXES = auto()  # It would do the same on other axes, given those as `dim` or `dims`.
    PRODUCT = auto()
    CONVOLUTION = auto()
    POOL = auto()
    NORM = auto()  # It has a gain as its `weight`, and perhaps a `bias`.

    MOVEMENT = RESHAPE | TRANSPOSE | FLIP | SLICE | BROADCAST
    """Each element of its results is one of its only tensor's."""


# Each name stands for all its overloads, and a view's also for the copy that `to_edge` makes of it.
_TABLE = {
    Trait.COPY: "alias clone detach lift_fresh _clone_dim_order",
    Trait.CAST: "_to_dim_order_copy",
    Trait.RESHAPE: "view squeeze unsqueeze",
    Trait.TRANSPOSE: "permute t transpose",
    Trait.FLIP: "flip",
    Trait.SLICE: "slice select split split_with_sizes",
    Trait.BROADCAST: "expand repeat",
    Trait.JOIN: "cat",
    Trait.PAD: "constant_pad_nd",
    Trait.LOOKUP: "embedding gather index index_select",
    # These are besides the operators that PyTorch tags so.
    Trait.POINTWISE: """hardswish log_sigmoid _prelu_kernel alias _clone_dim_order
        _to_dim_order_copy quantize_per_tensor dequantize_per_tensor""",
    Trait.CLAMP: "relu relu6 hardtanh clamp",
    Trait.ALONG_AXES: """cat slice split split_with_sizes index_select cumsum flip glu softmax
        log_softmax _softmax _log_softmax _safe_softmax mean sum amax amin prod var logsumexp max
        min argmax argmin any""",
    Trait.PRODUCT: "mm bmm addmm baddbmm matmul linear",
    Trait.CONVOLUTION: """convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d
        conv_transpose3d""",
    Trait.NORM: "layer_norm native_layer_norm rms_norm group_norm native_group_norm",
    Trait.POOL: " ".join(
        f"{kind}_pool{rank}d{indices}"
        for kind in ("max", "avg", "adaptive_max", "adaptive_avg", "_adaptive_avg")
        for rank in (1, 2, 3)
        for indices in ("", "_with_indices")
    ),
}
_NAMESPACES = ("aten", "dim_order_ops", "quantized_decomposed")
_MAY_BE_IDLE = Trait.COPY | Trait.CAST | Trait.JOIN | Trait.PAD | Trait.MOVEMENT & ~Trait.FLIP
_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)


def has(subject: Any, traits: Trait) -> bool:
    """Whether an operator has any of these traits. Give it, its full name, or a node of it."""
    if isinstance(subject, fx.Node):
        subject = subject.target if subject.op == "call_function" else None
    return bool(_traits(subject) & traits)


@functools.cache
def _traits(target: Any) -> Trait:
    op, found = exir.unwrap(target), Trait(0)
    if isinstance(op, str) and op.count(".") == 2:
        op = operator.attrgetter(op)(torch.ops)
    if not isinstance(op, OpOverload) or str(op).endswith(("view.dtype", "view_copy.dtype")):
        return found  # That view reads the bytes anew.
    if torch.Tag.pointwise in op.tags:
        found |= Trait.POINTWISE
    family = op.overloadpacket.__name__
    if torch.Tag.view_copy in op.tags:
        family = family.removesuffix("_copy")
    for trait, names in _TABLE.items():
        if family in names.split() and op.namespace in _NAMESPACES:
            found |= trait
    return found


def is_idle(node: fx.Node) -> bool:
    """Whether it gives its first operand as it is, memory format aside."""
    may_be = has(node, _MAY_BE_IDLE)
    return may_be and is_idle_call(node.target, binding.arguments(node), node.meta["val"])


def is_idle_call(op: Any, arguments: Mapping[str, Any], result: Any) -> bool:
    """The same for a call that is in no graph yet. Its operands are nodes."""
    if not has(op, _MAY_BE_IDLE) or not isinstance(result, Tensor):
        return False
    first = next(iter(arguments.values()))
    if has(op, Trait.JOIN):
        return len(first) == 1
    if has(op, Trait.PAD):
        return all(isinstance(size, int) and size == 0 for size in arguments["pad"])
    if has(op, Trait.TRANSPOSE):
        order = [dim % result.dim() for dim in arguments.get("dims", ())]
        return order == list(range(result.dim()))
    source = first.meta["val"]
    return (source.dtype, str(source.shape)) == (result.dtype, str(result.shape))


class Roles(NamedTuple):
    """The names of a layer's arguments. A lookup has no input and no bias."""

    input: str
    weight: str
    bias: str
    axis: int
    """The weight's dimension of output channels."""
    groups: int = 1
    """The output channels at each place on that axis: a transposed convolution's groups."""


_WITH_A_MATRIX = {
    "linear": Roles("input", "weight", "bias", 0),
    "addmm": Roles("mat1", "mat2", "self", 1),
    "mm": Roles("self", "mat2", "", 1),
    "matmul": Roles("self", "other", "", 1),
    "embedding": Roles("", "weight", "", 0),
}


def roles(node: fx.Node) -> Roles | None:
    """Return them for a convolution, a product with a matrix, a lookup, or a norm with a gain."""
    if not has(node, Trait.CONVOLUTION | Trait.PRODUCT | Trait.LOOKUP | Trait.NORM):
        return None
    family, args = graphs.family(node), binding.arguments(node)
    if has(node, Trait.NORM):
        return Roles("input", "weight", "bias", 0) if args["weight"] else None
    if args.get("transposed") or "transpose" in family:
        return Roles("input", "weight", "bias", 1, args["groups"])
    if has(node, Trait.CONVOLUTION):
        return Roles("input", "weight", "bias", 0)
    found = _WITH_A_MATRIX.get(family)
    return found if found and args[found.weight].meta["val"].dim() == 2 else None


def obstacle(node: fx.Node) -> str | None:
    """Return why no backend can take this operator, or None if one can."""
    op = exir.unwrap(node.target)
    if graphs.called_bodies(node):
        return "control flow runs on the host; its body is partitioned separately"
    results = graphs.result_vals(node)
    if not isinstance(op, OpOverload) or not any(isinstance(val, Tensor) for val in results):
        return "sizes, numbers and assertions are computed on the host"
    if not all(isinstance(val, Tensor) for val in results):
        return "it has a result that is not a tensor"
    if _compat.schema(op).is_mutable:
        return "it changes an argument in place"
    if node.meta.get("unbacked_bindings"):
        return "the shape of its result depends on the data"
    if not all(isinstance(graphs.val(arg), (Tensor, *_NUMBERS)) for arg in node.all_input_nodes):
        return "it has an argument that is neither a tensor nor a number"
    return None


def is_square(node: fx.Node) -> bool:
    family = graphs.family(node)
    if family == "pow":
        return list(node.args[1:]) == [2]
    return family == "mul" and node.args[0] is node.args[1]
