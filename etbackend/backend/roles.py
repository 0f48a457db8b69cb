"""Which operand of an operator is its weight, and which its bias."""

from typing import NamedTuple

from etbackend.backend.graph import Node, Value


class Roles(NamedTuple):
    """Names of arguments."""

    input: str
    weight: str
    bias: str
    axis: int
    """The weight's dimension of output channels."""
    groups: int = 1
    """The output channels at each place on that axis: a transposed convolution's groups."""


_ROLES = {
    "linear": Roles("input", "weight", "bias", 0),
    "addmm": Roles("mat1", "mat2", "self", 1),
    "mm": Roles("self", "mat2", "", 1),
    "matmul": Roles("self", "other", "", 1),
    "embedding": Roles("", "weight", "", 0),
}
_CONVOLUTION = Roles("input", "weight", "bias", 0)


def roles(node: Node) -> Roles | None:
    """Return them for a convolution, a product with a matrix, or a lookup in a table."""
    namespace, family, _ = node.op.split(".")
    if namespace != "aten":
        return None
    if family.startswith("conv") and "groups" in node.args and "backward" not in family:
        is_transposed = node.args.get("transposed") or "transpose" in family
        transposed = _CONVOLUTION._replace(axis=1, groups=node.args["groups"])
        return transposed if is_transposed else _CONVOLUTION
    found = _ROLES.get(family)
    weight = found and node.args.get(found.weight)
    return found if isinstance(weight, Value) and len(weight.shape) == 2 else None
