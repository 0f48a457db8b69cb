"""A copy of a module tree that shares its tensors, so that exporting cannot touch the original."""

import copy
import re
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from etbackend import _compat

_OPAQUE = (type, types.ModuleType, types.FunctionType, Tensor)


@dataclass(frozen=True)
class Slot:
    """A place in the tree that holds a tensor or a number, under its dotted name."""

    name: str
    holder: Any  # A list or a dict; attributes are reached through `__dict__`.
    key: Any
    is_buffer: bool = False

    def get(self) -> Any:
        try:
            return self.holder[self.key]
        except LookupError:
            return None

    def set(self, value: Any) -> None:
        self.holder[self.key] = value


def mirror(root: nn.Module, stray: Callable[[Tensor], Tensor]) -> nn.Module:
    """Copy the modules and containers of `root`. `stray` replaces each unregistered tensor."""
    memo: dict[int, Any] = {}
    registered = {id(tensor) for tensor in (*root.parameters(), *root.buffers())}

    def visit(value: Any) -> Any:
        if id(value) in memo:
            return memo[id(value)]
        if isinstance(value, Tensor):
            return value if id(value) in registered else stray(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, visit(value.__self__))
        if isinstance(value, tuple) and _holds_tensors(value):
            items = [visit(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, list | dict | set):
            memo[id(value)] = copy.copy(value)
            result = memo[id(value)]
            for key, item in _items(value):
                if (new := visit(item)) is not item:
                    result[key] = new
            return result
        if isinstance(value, nn.Module) or _holds_tensors(value):
            is_module = isinstance(value, nn.Module)  # Some of these refuse to be copied.
            result = memo[id(value)] = (
                object.__new__(type(value)) if is_module else copy.copy(value)
            )
            vars(result).update({key: visit(item) for key, item in vars(value).items()})
            return result
        return value

    for module in root.modules():
        if isinstance(module, fx.GraphModule):  # Their metadata holds tensors without data.
            memo.update({id(module.graph): module.graph, id(module.meta): module.meta})
    return visit(root)


def slots(root: nn.Module) -> Iterator[Slot]:
    """Yield every buffer, and every attribute or container entry that may hold a tensor."""
    seen: set[int] = set()

    def visit(name: str, holder: Any, key: Any) -> Iterator[Slot]:
        value = holder[key]
        yield Slot(name, holder, key)
        if id(value) not in seen and not isinstance(value, nn.Module) and _holds_tensors(value):
            seen.add(id(value))
            inner = value if isinstance(value, list | tuple | dict) else vars(value)
            for key, _ in _items(inner):
                yield from visit(name + "." + re.sub(r"\W", "_", str(key)), inner, key)

    for path, module in root.named_modules():
        prefix = f"{path}." if path else ""
        for key in _compat.own_buffers(module):
            yield Slot(prefix + key, _compat.own_buffers(module), key, is_buffer=True)
        skipped = _compat.MODULE_INTERNALS | _compat.recomputed_attributes(module)
        for key in [key for key in vars(module) if key not in skipped]:
            yield from visit(prefix + key, vars(module), key)


def _items(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, dict):
        return list(container.items())
    return list(enumerate(container)) if isinstance(container, list | tuple) else []


def _holds_tensors(value: object, depth: int = 4) -> bool:
    """Look a few levels into a container or plain object. Tokenizers and the like stay shared."""
    if depth == 0 or isinstance(value, (*_OPAQUE, nn.Module)):
        return False
    inner = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", None)
    return any(isinstance(v, Tensor) or _holds_tensors(v, depth - 1) for _, v in _items(inner))
