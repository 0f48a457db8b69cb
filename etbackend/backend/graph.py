"""The graph that a backend sees: values, nodes, and the partition that they form."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from etbackend import _text
from etbackend._ir import tables
from etbackend._ir.integers import Quantization
from etbackend.backend.schemes import Scheme
from etbackend.backend.weights import WeightStore
from etbackend.errors import EtBackendError


@dataclass(frozen=True)
class Dim:
    """A size that changes from call to call."""

    name: str
    """The symbolic expression, such as `4*s0`. Dims with one name are equal at run time."""
    max: int

    def __str__(self) -> str:
        return f"{self.name}<={self.max}"


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, or a number known only at run time. Values hash by identity."""

    name: str
    """Unique in its graph. A constant has the model's dotted name for it."""
    dtype: torch.dtype
    shape: tuple[int | Dim, ...] = ()
    dim_order: tuple[int, ...] = ()
    """The dimensions from outermost to innermost in memory: (0, 2, 3, 1) is channels-last."""
    is_scalar: bool = False
    """Whether it is a Python number, such as a dynamic size, rather than a tensor."""
    is_constant: bool = False
    is_unused: bool = False
    """Whether it is one of several results and nothing reads it, like a max pool's indices."""
    data: Tensor | None = field(default=None, repr=False)
    """A constant's value, or the initial value of state: contiguous, and not to be changed.

    It is None while partitioning, when ExecuTorch withholds the weights.
    """
    quantization: Quantization | None = None
    """What its integers stand for. `dtype`, `nbytes` and `data` are those of the integers."""

    @property
    def max_shape(self) -> tuple[int, ...]:
        return tuple(size if isinstance(size, int) else size.max for size in self.shape)

    @property
    def is_dynamic(self) -> bool:
        return any(isinstance(size, Dim) for size in self.shape)

    @property
    def nbytes(self) -> int:
        """The size at the largest shape."""
        return math.prod(self.max_shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.name}: {_text.signature(self.dtype, self.shape)}"


@dataclass(frozen=True, eq=False)
class Node:
    """One operator, or the operators of one pattern."""

    op: str
    """The canonical name, such as `aten.add.Tensor`. A pattern joins its names with `+`."""
    args: Mapping[str, Any]
    """Every argument of the operator's schema, by name and in order, with defaults filled in.

    Tensors are `Value`s, also inside lists. A pattern has the arguments of its first operator.
    """
    outputs: tuple[Value, ...]
    name: str = ""
    module: str = ""
    """The dotted name of the submodule that it came from."""
    parts: tuple["Node", ...] = ()
    """The operators of a pattern, in order. Empty for a single operator."""
    fx: Any = field(default=None, repr=False)
    """The `torch.fx.Node` behind it, for what this view leaves out."""
    emitter: str = ""
    """The name of the backend's method whose declaration took it, once one has."""
    scheme: Scheme | None = None
    """That declaration's `quantized`."""
    channels_last: bool = False
    """Whether its tensors have their channels last, unlike those of PyTorch's operator."""
    absorbed: tuple[Any, ...] = field(default=(), repr=False)
    """The FX nodes around it that quantize, dequantize or transpose, and that it stands for too."""
    least_scale: float | None = None
    """In a dynamic scheme, the model's `eps`: the operand's scale is never less. It is None until
    the model is quantized."""
    assumed: tuple[str, ...] = field(default=(), repr=False)
    """For a check: the forms, "integers" or "layout", that the graph has yet to get, and in which
    the node is shown ahead of time. Assumed scales are all 1."""

    @property
    def operators(self) -> tuple["Node", ...]:
        """The parts of a pattern, or else the node itself."""
        return self.parts or (self,)

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The values that it reads, in argument order. One that is read twice appears twice."""
        inner = {value for part in self.parts for value in part.outputs}
        read = values_in([list(part.args.values()) for part in self.operators])
        return tuple(value for value in read if value not in inner)

    @property
    def output(self) -> Value:
        """The first result, which for most operators is the only one."""
        return self.outputs[0]

    @property
    def function(self) -> Callable[[Tensor], Tensor]:
        """For a `TABLE`, what it computes of real numbers. Give it to `lookup_table`."""
        if self.op != tables.NAME:
            raise EtBackendError(f"{self.op} is no TABLE, and has no function. Go by its `op`.")
        return tables.function(self.args["steps"])

    @property
    def label(self) -> str:
        """`module/name`. ExecuTorch's Inspector traces events of this name to the source."""
        return f"{self.module}/{self.name}" if self.module else self.name

    def __repr__(self) -> str:
        args = ", ".join(f"{key}={getattr(arg, 'name', arg)}" for key, arg in self.args.items())
        return f"{', '.join(map(repr, self.outputs))} = {self.op}({args})"


@dataclass(frozen=True, eq=False)
class Graph:
    """One partition. `keep` is asked about it, and `compile` turns it into bytes."""

    nodes: tuple[Node, ...]
    """In an order in which they can run."""
    inputs: tuple[Value, ...]
    """What the delegate is called with, in call order."""
    outputs: tuple[Value, ...]
    """What the delegate returns, in order."""
    constants: tuple[Value, ...] = ()
    state: Mapping[Value, Value] = field(default_factory=dict)
    """For a backend that owns state: each buffer, and the value that it takes after a call."""
    compile_specs: Mapping[str, bytes] = field(default_factory=dict)
    weights: WeightStore | None = field(default=None, repr=False)

    def store(self, data: Tensor | bytes, *, alignment: int = 64) -> str:
        """Put a weight in the program's named data, and return the key that loads it.

        A tensor is stored as its elements in row-major order. Equal bytes get one key and are
        stored once, across all delegates and methods.
        """
        if self.weights is None:
            raise EtBackendError("Weights can be stored only inside Backend.compile().")
        return self.weights.add(data, alignment)

    def __str__(self) -> str:
        lines = [f"input {value}" for value in self.inputs]
        lines += [f"constant {value}" for value in self.constants]
        lines += [f"state {old} <- {new.name}" for old, new in self.state.items()]
        lines += map(str, self.nodes)
        return "\n".join([*lines, "return " + ", ".join(value.name for value in self.outputs)])


def members(unit: Node) -> list[Any]:
    """Return all the FX operators that a node stands for, in the order of their graph."""
    return sorted([*(part.fx for part in unit.operators), *unit.absorbed])


def values_in(argument: object) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, list | tuple):
        for item in argument:
            yield from values_in(item)
