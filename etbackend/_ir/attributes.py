"""What a model holds in its attributes and containers: listing it, replacing it, and undoing that.

Replacing happens in the model itself, as `torch.export` does for parameters. A copy would not do,
since a lambda, a partial or a hook goes on pointing at the original.
"""

import contextlib
import re
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from etbackend import _compat

_OPAQUE = (type, types.ModuleType, types.FunctionType, Tensor, nn.Module)
_SEQUENCES = (list, tuple, deque)


@dataclass(frozen=True)
class Attribute:
    """A tensor or a number, under its dotted name."""

    name: str
    value: Any
    place: tuple[int, str]
    """The module that holds it and the path from there, which no root changes."""


def place_of(module: nn.Module, attribute: str) -> tuple[int, str]:
    return id(module), f".{attribute}"


def attributes(root: nn.Module) -> dict[str, Attribute]:
    """Return every tensor and number, under the first name by which it is reached."""
    by_name: dict[str, Attribute] = {}
    substitute(root, lambda found: by_name.setdefault(found.name, found).value)
    return by_name


def named_tensors(root: nn.Module) -> dict[str, Tensor]:
    """Return the parameters, buffers and then other tensors, under each name of their module."""
    tensors: dict[str, Tensor] = dict(root.named_parameters(remove_duplicate=False))
    tensors.update(root.named_buffers(remove_duplicate=False))
    paths = defaultdict(list)
    for path, module in root.named_modules(remove_duplicate=False):
        paths[id(module)].append(path)
    for found in attributes(root).values():
        if isinstance(found.value, Tensor):
            names = [(path + found.place[1]).lstrip(".") for path in paths[found.place[0]]]
            tensors.update(dict.fromkeys(names or [found.name], found.value))
    return tensors


def substitute(root: nn.Module, replace: Callable[[Attribute], Any]) -> None:
    """Put `replace(found)` in the place of each tensor and number. Use it inside `restoring`."""
    _Walk(replace).visit(root, "", (0, ""))


@contextlib.contextmanager
def restoring(root: nn.Module) -> Iterator[None]:
    """Undo every change to the model's attributes and containers. Tensors are not copied."""
    walk = _Walk(lambda found: found.value)
    walk.visit(root, "", (0, ""))
    saved = [(holder, _contents(holder)) for holder in walk.holders]
    try:
        yield
    finally:
        for holder, contents in saved:
            now = _contents(holder)
            if list(now) != list(contents) or any(now[key] is not contents[key] for key in now):
                _refill(holder, contents)


class _Walk:
    def __init__(self, replace: Callable[[Attribute], Any]) -> None:
        self.replace = replace
        self.holders: list[Any] = []
        self.seen: set[int] = set()

    def visit(self, value: Any, name: str, place: tuple[int, str]) -> Any:
        if isinstance(value, Tensor | int | float):
            return self.replace(Attribute(name, value, place))
        if isinstance(value, tuple):
            items = list(value)
            if not self.entries(items, name, place):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if id(value) in self.seen:
            return value
        if isinstance(value, nn.Module):
            self.seen.add(id(value))
            self.module(value, name)
        elif isinstance(value, list | dict | deque) or _holds_tensors(value):
            self.seen.add(id(value))
            self.holders.append(value)
            self.entries(value, name, place)
        return value

    def module(self, module: nn.Module, name: str) -> None:
        tables, attributes = _compat.module_tables(module), vars(module)
        self.holders += [attributes, *tables, _compat.unsaved_buffer_names(module)]
        for table in tables:
            self.entries(table, name, (id(module), ""))
        skipped = _compat.internal_attributes(module) | _compat.recomputed_attributes(module)
        self.entries(attributes, name, (id(module), ""), skipped)

    def entries(self, holder: Any, name: str, place: tuple[int, str], skipped: Any = ()) -> bool:
        contents, changed = _contents(holder), False
        for key, item in contents.items():
            if key not in skipped and not isinstance(item, str | None):
                label = re.sub(r'[."\\\x00-\x1f]', "_", str(key))
                while label != str(key) and label in contents:
                    label += "_"
                path = f"{name}.{label}" if name else label
                contents[key] = self.visit(item, path, (place[0], f"{place[1]}.{label}"))
                changed = changed or contents[key] is not item
        if changed:
            _refill(holder, contents)
        return changed


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(holder.items())
    if isinstance(holder, set):
        return dict.fromkeys(sorted(holder))
    if isinstance(holder, _SEQUENCES):
        return dict(enumerate(holder))
    slots = [key for key, value in vars(type(holder)).items() if _is_slot(value)]
    fields = {key: getattr(holder, key) for key in slots if hasattr(holder, key)}
    return {**fields, **getattr(holder, "__dict__", {})}


def _is_slot(member: object) -> bool:
    return isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(
        member.__objclass__
    )


def _refill(holder: Any, contents: dict[Any, Any]) -> None:
    if isinstance(holder, dict):
        if list(holder) != list(contents):
            holder.clear()
        for key, value in contents.items():
            holder[key] = value
    elif isinstance(holder, set):
        holder.clear()
        holder.update(contents)
    elif isinstance(holder, list | deque):
        holder.clear()
        holder.extend(contents.values())
    else:
        for key in _contents(holder).keys() - contents.keys():
            object.__delattr__(holder, key)
        for key, value in contents.items():
            object.__setattr__(holder, key, value)  # A frozen dataclass refuses setattr.


def _holds_tensors(value: object, depth: int = 4) -> bool:
    """Look a few levels into an object. Tokenizers, loggers and the like are left alone."""
    if depth == 0 or isinstance(value, (*_OPAQUE, set, str, int, float, types.NoneType)):
        return False
    items = _contents(value).values()
    return any(isinstance(item, Tensor) or _holds_tensors(item, depth - 1) for item in items)
