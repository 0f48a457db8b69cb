"""Builds the backend's view of an FX graph."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from etbackend import _compat
from etbackend._compat import OpOverload, exir, fakes
from etbackend._ir import binding, graphs, quantization
from etbackend._ir.integers import Quantization
from etbackend._ir.programs import Stored
from etbackend.backend.graph import Dim, Graph, Node, Value

_SCALAR_DTYPES: dict[Any, torch.dtype] = {
    bool | torch.SymBool: torch.bool,
    int | torch.SymInt: torch.int64,
    float | torch.SymFloat: torch.float64,
}


class Views:
    """Gives each FX node one `Value` or `Node`, built when first asked for."""

    def __init__(self, stored: Mapping[fx.Node, Stored], with_data: bool = False) -> None:
        self._stored = stored
        self._with_data = with_data
        self._reserved = {entry.name for entry in stored.values()}
        self._values: dict[object, Value] = {}
        self._nodes: dict[fx.Node, Node] = {}
        self._real: dict[int, Tensor] = {}
        self._quantizations: dict[fx.Node, Quantization | None] = {}
        self._forms: dict[Value, list[Value]] = {}
        self._readers: Counter[str] = Counter()
        for node, entry in stored.items():
            self._readers[entry.name] += len(node.users)

    def value(self, node: fx.Node) -> Value:
        if entry := self._stored.get(node):
            # ExecuTorch reads a shared tensor through several placeholders.
            key = (entry.name, node.graph, node.op == "get_attr" and node.target)
            if key not in self._values:
                self._values[key] = self._stored_value(entry)
            return self._values[key]
        if graphs.is_getitem(node) and _is_tensor_operator(graphs.producer(node)):
            return self._result(graphs.producer(node), node.args[1])
        return self._result(node, None)

    def node(self, node: fx.Node) -> Node:
        if node not in self._nodes:
            val = node.meta["val"]
            indices = range(len(val)) if isinstance(val, list | tuple) else [None]
            self._nodes[node] = Node(
                op=graphs.op_name(node),
                args={name: self._argument(x) for name, x in binding.arguments(node).items()},
                outputs=tuple(self._result(node, index) for index in indices),
                name=node.name,
                module=graphs.module_path(node),
                fx=node,
            )
        return self._nodes[node]

    def constant(self, node: fx.Node) -> Tensor | None:
        """Return what a constant holds, also while ExecuTorch hands out a fake in its place."""
        entry = self._stored.get(node)
        if entry is None or entry.is_state:
            return None
        if not _compat.is_fake(entry.tensor):
            return entry.tensor
        self._real = self._real or _compat.real_tensors(entry.tensor.fake_mode)  # type: ignore[attr-defined]
        return self._real.get(id(entry.tensor))

    def quantization(self, node: fx.Node) -> Quantization | None:
        """Return the parameters of a quantize or a dequantize."""
        if node not in self._quantizations:
            self._quantizations[node] = quantization.read(node, self.constant)
        return self._quantizations[node]

    def as_integers(self, value: Value, wanted: Quantization, data: Tensor | None = None) -> Value:
        """Return a value in these integers. Each form of it is one `Value`, with its own name."""
        forms = self._forms.setdefault(value, [value])
        for form in forms:
            if form.quantization == wanted:
                return form
        name = value.name
        if self._readers[name] > 1:
            name += f"_{len(forms)}"
            while name in self._reserved:
                name += "_"
            self._reserved.add(name)
        data = data.contiguous() if self._with_data and data is not None else None
        forms.append(replace(value, name=name, dtype=wanted.dtype, data=data, quantization=wanted))
        return forms[-1]

    def graph(
        self,
        units: Sequence[Node],
        inputs: Iterable[fx.Node],
        outputs: Iterable[fx.Node],
        state: Mapping[fx.Node, fx.Node],
        compile_specs: Mapping[str, bytes],
    ) -> Graph:
        """Return a partition, for `keep` before ExecuTorch cuts it out and for `compile` after."""
        results = tuple(map(self.value, outputs))
        updates = {self.value(old): self.value(new) for old, new in state.items()}
        read = [*(value for unit in units for value in unit.inputs), *results, *updates.values()]
        constants = tuple(dict.fromkeys(value for value in read if value.is_constant))
        given = tuple(map(self.value, inputs))
        return Graph(tuple(units), given, results, constants, updates, compile_specs)

    def _result(self, node: fx.Node, index: Any) -> Value:
        if (node, index) not in self._values:
            val, name, unused = graphs.val(node), node.name, False
            if index is not None:
                val, name = val[index], f"{name}.{index}"
                unused = all(item.args[1] != index for item in node.users)
            while name in self._reserved:
                name += "_"
            found = self._meaning(node) if index is None else None
            self._values[node, index] = describe(name, val, is_unused=unused, quantization=found)
        return self._values[node, index]

    def _stored_value(self, entry: Stored) -> Value:
        data = entry.tensor.detach().contiguous() if self._with_data else None
        fields = {"is_constant": not entry.is_state, "quantization": self._meaning(entry.node)}
        return describe(entry.name, graphs.val(entry.node), data=data, **fields)

    def _meaning(self, node: fx.Node) -> Quantization | None:
        """Return what integers were quantized with, or else what they are all dequantized with."""
        val = graphs.val(node)
        if not isinstance(val, Tensor) or val.is_floating_point():
            return None
        if quantization.is_quantize(node):
            return self.quantization(node)
        readers = (u for u in node.users if quantization.is_dequantize(u) and u.args[0] is node)
        found = set(map(self.quantization, readers))
        return found.pop() if len(found) == 1 else None

    def _argument(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [self._argument(item) for item in given]
        return self.value(given) if isinstance(given, fx.Node) else given


def in_order(nodes: Iterable[fx.Node], units: Mapping[fx.Node, Node]) -> list[Node]:
    """Return the units of `nodes`. A pattern stands at its last part, when its inputs are ready."""
    return [units[node] for node in nodes if node in units and units[node].operators[-1].fx is node]


def describe(name: str, val: Any, **fields: Any) -> Value:
    """Return the `Value` for a tensor or a number in a node's metadata."""
    if not isinstance(val, Tensor):
        dtype = next(dtype for kind, dtype in _SCALAR_DTYPES.items() if isinstance(val, kind))
        return Value(name, dtype, is_scalar=True)
    return Value(name, val.dtype, tuple(map(_size, val.shape)), dim_order(val), **fields)


def _size(size: int | torch.SymInt) -> int | Dim:
    if isinstance(size, int) or str(size).isdigit():
        return int(size)
    return Dim(str(size), fakes.upper_bound(size))


def dim_order(val: Tensor) -> tuple[int, ...]:
    """Return the dimensions from outermost to innermost in memory."""
    sizes, strides = (
        [s if isinstance(s, int) else getattr(_size(s), "max", 1) for s in numbers]
        for numbers in (val.shape, val.stride())
    )
    moving = [stride for size, stride in zip(sizes, strides, strict=True) if size > 1 and stride]
    if moving == sorted(moving, reverse=True):
        return tuple(range(val.dim()))
    return tuple(sorted(range(val.dim()), key=lambda dim: -strides[dim]))


def _is_tensor_operator(node: fx.Node) -> bool:
    return isinstance(exir.unwrap(node.target), OpOverload)
