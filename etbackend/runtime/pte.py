"""Reads a `.pte`'s description of itself, without loading its weights or running a backend."""

import contextlib
import json
import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from etbackend import edges
from etbackend._compat import exir
from etbackend._files import StrPath, expanded
from etbackend.constraints import KEY, Constraints
from etbackend.edges import Edges
from etbackend.errors import EtBackendError
from etbackend.serialization.format import DTYPES

_INT, _DOUBLE, _TENSOR = 2, 4, 5  # In the union of value types.
_GRADIENTS = "__et_training_gradients_index_"  # A method that ExecuTorch adds for training.


@dataclass(frozen=True)
class TensorType:
    dtype: torch.dtype
    sizes: tuple[int, ...]
    dim_order: tuple[int, ...]
    is_dynamic: bool


@dataclass(frozen=True)
class Signature:
    """How a method is called."""

    inputs: tuple[TensorType | None, ...]
    """None for an input that is not a tensor."""
    mutated: tuple[int | None, ...]
    """For each output, the input that it is the new value of, if any."""
    input_tree: Any
    output_tree: Any
    backends: tuple[str, ...]
    operators: tuple[str, ...]
    """The kernels that the host needs, as `aten::add.out`."""
    floats: Mapping[int, float]
    """The inputs that are Python floats, with the values that export built into the program."""
    constraints: Constraints | None
    is_training: bool
    """Whether gradients and weights follow the model's own outputs."""
    changed_inputs: int
    """How many outputs are the new values of inputs. They come ahead of the model's own."""
    edges: Edges
    """For the model's own outputs."""


def name_of(source: StrPath | bytes) -> str:
    return "The program" if isinstance(source, bytes) else repr(os.fspath(source))


@contextlib.contextmanager
def opened(source: StrPath | bytes) -> Iterator[tuple[Any, Any]]:
    """Yield the root table of a program, and its bytes."""
    name = name_of(source)
    with contextlib.ExitStack() as stack:
        try:
            data: Any = source
            if not isinstance(source, bytes):
                file = stack.enter_context(expanded(source).open("rb"))
                data = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            if data[4:6] != b"ET":
                raise EtBackendError(f"{name} is not a .pte file. Write one with etbackend.save().")
            program = exir.pte_table("Program").GetRootAs(data)
            ends = [each.Offset() + each.Size() for each in items(program, "Segments")]
            stated = _u64(data, 32) if data[8:10] == b"eh" else 0
            if segment_base(data) + max([stated, *ends]) > len(data):
                raise ValueError("its segments are cut short")
            yield program, data
        except OSError as error:
            raise EtBackendError(f"Cannot read {name}: {error.strerror}.") from error
        except (struct.error, AttributeError, LookupError, TypeError, ValueError) as error:
            raise EtBackendError(
                f"{name} is truncated or corrupt. Copy or export it again."
            ) from error


def segment_base(data: Any) -> int:
    """Return where the segments start, from the header that follows the file identifier."""
    return _u64(data, 24) if data[8:10] == b"eh" else 0


def _u64(data: Any, offset: int) -> int:
    return struct.unpack_from("<Q", data, offset)[0]


def items(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(index) for index in range(getattr(table, f"{field}Length")())]


def member(union: Any, kind: str) -> Any:
    """Return the table that a union holds."""
    table = exir.pte_table(kind)()
    table.Init(union.Bytes, union.Pos)
    return table


def tensor_type(value: Any) -> TensorType | None:
    if value.ValType() != _TENSOR:
        return None
    tensor = member(value.Val(), "Tensor")
    sizes, order = tuple(items(tensor, "Sizes")), tuple(items(tensor, "DimOrder"))
    return TensorType(DTYPES[tensor.ScalarType()], sizes, order, tensor.ShapeDynamism() != 0)


def operators(plan: Any) -> tuple[str, ...]:
    names = ((op.Name(), op.Overload()) for op in items(plan, "Operators"))
    return tuple(b".".join(filter(None, parts)).decode() for parts in names)


def segment(program: Any, data: Any, index: int) -> bytes:
    entry = program.Segments(index)
    start = segment_base(data) + entry.Offset()
    return data[start : start + entry.Size()]


def signatures(source: StrPath | bytes) -> dict[str, Signature]:
    with opened(source) as (program, data):
        plans = {plan.Name().decode(): plan for plan in items(program, "ExecutionPlan")}
        named = {entry.Key(): entry.SegmentIndex() for entry in items(program, "NamedData")}
        index = named.get(KEY.encode())
        stated = {} if index is None else json.loads(segment(program, data, index))
        numbers = edge_constants(program)
        return {
            name: _signature(plan, stated.get(name), f"{_GRADIENTS}{name}" in plans, numbers)
            for name, plan in plans.items()
        }


def edge_constants(program: Any) -> dict[str, float]:
    """Return the constant methods that say what integer inputs and outputs stand for."""
    found = {}
    for plan in items(program, "ExecutionPlan"):
        name = plan.Name().decode()
        if edges.NAME.fullmatch(name) and not plan.InputsLength() and plan.OutputsLength() == 1:
            value = plan.Values(plan.Outputs(0))
            if value.ValType() == _INT:
                found[name] = member(value.Val(), "Int").IntVal()
            elif value.ValType() == _DOUBLE:
                found[name] = member(value.Val(), "Double").DoubleVal()
    return found


def edges_of(plan: Any, constants: Mapping[str, float]) -> Edges:
    """Return them for all that a method takes and returns in the runtime."""
    counts = plan.InputsLength(), plan.OutputsLength()
    return edges.from_constants(constants, plan.Name().decode(), *counts)


def _leaves(tree: Any) -> int:
    return 1 if tree["type"] is None else sum(map(_leaves, tree["children_spec"]))


def _signature(
    plan: Any, constraints: Constraints | None, is_training: bool, constants: Mapping[str, float]
) -> Signature:
    inputs, trees = items(plan, "Inputs"), plan.ContainerMetaType()
    encoded = (trees.EncodedInpStr(), trees.EncodedOutStr()) if trees else (None, None)
    input_tree, output_tree = (json.loads(text)[1] if text else None for text in encoded)
    values = [plan.Values(index) for index in inputs]
    doubles = {index: value for index, value in enumerate(values) if value.ValType() == _DOUBLE}
    mutated = tuple(inputs.index(i) if i in inputs else None for i in items(plan, "Outputs"))
    changed = len(mutated) - _leaves(output_tree) if output_tree else 0
    if is_training:
        changed = mutated.index(None)
    ends = edges_of(plan, constants)
    return Signature(
        inputs=tuple(map(tensor_type, values)),
        mutated=mutated,
        input_tree=input_tree,
        output_tree=output_tree,
        backends=tuple(delegate.Id().decode() for delegate in items(plan, "Delegates")),
        operators=operators(plan),
        floats={i: member(value.Val(), "Double").DoubleVal() for i, value in doubles.items()},
        constraints=constraints,
        is_training=is_training,
        changed_inputs=changed,
        edges=Edges(ends.inputs, ends.outputs[changed:]),
    )
