"""A call to be rewritten, with what is known of its operands."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch import Tensor, fx
from torch.fx.node import map_arg

from etbackend._compat import OpOverload, exir
from etbackend._ir import binding, graphs, tensors


class Role(Enum):
    DATA = auto()
    PRELUDE = auto()  # The host can compute it before the first delegate. See `_ir.prelude`.
    SHARED = auto()  # A constant that has to stay as it is.
    RESHAPABLE = auto()  # The same, but its bytes may be given another shape.
    INTEGERS = auto()  # A dequantized weight. It may be given another shape or order.
    OWN = auto()  # A constant that may be replaced by what is computed from it.


@dataclass(frozen=True, eq=False)
class Fact:
    role: Role = Role.DATA
    value: Tensor | None = None
    """A constant that rules may read. Weights are withheld, so that all layers share one search."""

    @property
    def is_constant(self) -> bool:
        return self.role not in (Role.DATA, Role.PRELUDE)

    @property
    def is_prelude(self) -> bool:
        return self.role is Role.PRELUDE or self.value is not None

    @functools.cached_property
    def digest(self) -> object:
        if self.value is None:
            return None
        return tensors.digest(self.value.contiguous()), self.value.dtype, self.value.shape


@dataclass(frozen=True, eq=False)
class Call:
    op: OpOverload | None
    """None for an idiom."""
    arguments: Mapping[str, Any]
    operands: Mapping[fx.Node, Fact]
    """The nodes among the arguments, each once."""
    results: tuple[Any, ...]
    """A fake of each result that is read, and None for the others."""
    fits_int32: bool = False

    @classmethod
    def of(
        cls, node: fx.Node, facts: Mapping[fx.Node, Fact], idiom: Mapping[str, Any] | None = None
    ) -> "Call":
        """Return what `node` calls, or the idiom with these arguments that ends in it."""
        op = None if idiom else exir.unwrap(node.target)
        arguments = idiom or binding.arguments(node)
        nodes: list[fx.Node] = []
        map_arg(arguments, nodes.append)
        operands = {each: facts.get(each, Fact()) for each in nodes}
        results = [node.meta["val"]]
        if not isinstance(results[0], Tensor):
            read = {item.args[1] for item in graphs.tensor_results(node) if item.users}
            results = [val if index in read else None for index, val in enumerate(results[0])]
        return cls(op, arguments, operands, tuple(results))

    @functools.cached_property
    def key(self) -> str:
        """Equal for calls that a rule treats alike."""
        places = {node: place for place, node in enumerate(self.operands)}

        def describe(node: fx.Node) -> Any:
            val, fact = node.meta["val"], self.operands[node]
            kind = (val.dtype, val.shape, val.stride()) if isinstance(val, Tensor) else val
            return places[node], kind, fact.role.name, fact.digest

        read = [result is not None for result in self.results]
        return repr((str(self.op), map_arg(self.arguments, describe), read))
