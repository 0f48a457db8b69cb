"""Tensors without data, and their symbolic sizes."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from executorch.exir.sym_util import eval_upper_bound
from executorch.exir.tensor import dim_order_from_stride
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, _ShapeEnvGuardError

from etbackend._compat import FakeTensorMode, OpOverload, pytree

GUARD_ERRORS = (_ShapeEnvGuardError, GuardOnDataDependentSymNode)


def fake(like: torch.Tensor, graph: torch.fx.Graph) -> torch.Tensor:
    """Return a tensor without data, to stand for `like` in the metadata of `graph`."""
    return fake_mode(graph).from_tensor(like, static_shapes=True)


@contextlib.contextmanager
def faking(graph: torch.fx.Graph) -> Iterator[None]:
    """Run operators on the metadata of `graph`, leaving its dynamic sizes dynamic."""
    with fake_mode(graph), enable_python_dispatcher():
        yield


def fake_empty(mode: Any, like: torch.Tensor) -> torch.Tensor:
    """Return a new fake with the shape, the strides and the dtype of `like`."""
    shape, strides = (list(map(simplified, sizes)) for sizes in (like.shape, like.stride()))
    if all(isinstance(size, int) for size in shape + strides):
        empty = torch.empty_strided(shape, strides, dtype=like.dtype, device="meta")
        return FakeTensor(mode, empty, torch.device("cpu"))
    with mode:
        return torch.empty_strided(shape, strides, dtype=like.dtype)


def fake_call(mode: Any, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Call an operator on fakes. The meta device is ten times as quick, for plain operands."""
    leaves = pytree.tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    sizes = [*leaves, *(size for tensor in tensors for size in tensor.shape)]
    is_plain = tensors and not any(isinstance(x, torch.SymInt | torch.device) for x in sizes)
    if not is_plain or not all(tensor.is_contiguous() for tensor in tensors):
        with mode:
            return op(*args, **kwargs)

    def on_meta(x: torch.Tensor) -> torch.Tensor:
        return torch.empty(x.shape, dtype=x.dtype, device="meta")

    args, kwargs = pytree.tree_map_only(torch.Tensor, on_meta, (args, kwargs))
    return pytree.tree_map_only(torch.Tensor, lambda x: fake_empty(mode, x), op(*args, **kwargs))


@contextlib.contextmanager
def forbidding_guards(mode: Any) -> Iterator[None]:
    """Raise one of `GUARD_ERRORS` where code would go on as if a dynamic size had one value."""
    shapes = mode.shape_env
    frozen = shapes.error_on_new_guards() if shapes else contextlib.nullcontext()
    log = logging.getLogger("torch.fx.experimental.symbolic_shapes")

    def is_news(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("failed during evaluate_expr")

    log.addFilter(is_news)
    try:
        with frozen, enable_python_dispatcher():
            yield
    finally:
        log.removeFilter(is_news)


def simplified(size: Any) -> Any:
    """Return a symbolic size that can have only one value as that value."""
    is_fixed = isinstance(size, torch.SymInt) and size.node.expr.is_Integer
    return int(size.node.expr) if is_fixed else size


def bounds(size: torch.SymInt) -> tuple[float, float]:
    """Return a range that holds a symbolic size, and is symmetric about zero.

    The traced lower bound would not do: a size is traced as at least 2, and may still be 0 or 1.
    """
    found = size.node.shape_env.bound_sympy(size.node.expr)
    most = max(abs(float(found.lower)), abs(float(found.upper)))
    return -most, most


def dim_order(val: torch.Tensor) -> tuple[int, ...]:
    """Return the layout that the `.pte` will state, which kernels compare even at a size of 1."""
    if val.dim() < 2 or any(isinstance(step, int) and step == 0 for step in val.stride()):
        return tuple(range(val.dim()))
    return tuple(map(int, dim_order_from_stride(val.stride())))


def largest_shape(val: torch.Tensor) -> list[int]:
    return [upper_bound(size) for size in val.shape]


def upper_bound(size: int | torch.SymInt) -> int:
    try:
        return eval_upper_bound(size)
    except RuntimeError:  # ExecuTorch reports a size without a bound when it plans memory.
        return 2**63 - 1


def may_be_negative(value: Any) -> bool:
    """Whether this is an integer that is below zero at some of the program's sizes."""
    if isinstance(value, torch.SymInt):
        return bool(value.node.shape_env.bound_sympy(value.node.expr).lower < 0)
    return isinstance(value, int) and value < 0


def stated_maximum(size: torch.SymInt) -> int | None:
    """Return None for a size without one, where `upper_bound` gives that of the example."""
    most = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(most) if most.is_Integer else None


def fake_mode(graph: torch.fx.Graph) -> Any:
    modes = (getattr(node.meta.get("val"), "fake_mode", None) for node in graph.nodes)
    return next(filter(None, modes), None) or FakeTensorMode()
