"""Everything that a model holds, at any depth: listing it, replacing it, and undoing that.

Replacing happens in the model itself, as `torch.export` does for parameters. A copy would not do,
since a lambda, a partial or a hook goes on pointing at the original.
"""

import array
import contextlib
import enum
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from etbackend import _compat
from etbackend._ir import holders, tensors
from etbackend._ir.holders import Holder

Path = tuple[tuple[str, Any], ...]
_UNNAMED = ("cell_contents", "__class__")  # Steps of a path that say nothing to a reader.


class Attribute(NamedTuple):
    """A value in a model, and where it is."""

    value: Any
    path: Path
    """The keys that lead to it from the root. They still do after a container is replaced."""
    holder: Holder
    keys: tuple[Any, ...]
    """Its key in the holder, and then its index in each tuple on the way."""

    @property
    def place(self) -> Hashable:
        """Where it is, whatever the root."""
        return self.holder.owner, self.holder.kind, self.keys

    @property
    def is_replaceable(self) -> bool:
        return self.holder.write is not None and self.holder.kind != "member"

    @property
    def name(self) -> str:
        """Its dotted name, for people. Two attributes can have the same one."""
        return _dotted(self.path)


def place_of(module: nn.Module, attribute: str) -> Hashable:
    return id(module), "attribute", (attribute,)


def attributes(root: nn.Module) -> dict[Path, Attribute]:
    """Return every value, with those in closures, hooks, classes and the globals that they use."""
    return _Walk(root, with_code=True).found


def containers(root: nn.Module) -> dict[Path, Attribute]:
    """Return the containers and the objects that those values are in."""
    return _Walk(root, with_code=True).entered


def named_tensors(root: nn.Module) -> dict[str, Tensor]:
    """Return the parameters, buffers and then other tensors, under each name of their module."""
    named: dict[str, Tensor] = dict(root.named_parameters(remove_duplicate=False))
    named.update(root.named_buffers(remove_duplicate=False))
    first = {id(module): name for name, module in root.named_modules()}
    names = defaultdict(list)
    for name, module in root.named_modules(remove_duplicate=False):
        names[first[id(module)]].append(name)
    for path, found in _Walk(root, with_code=False).found.items():
        if isinstance(found.value, Tensor):
            depth = max(n for n in range(len(path)) if _dotted(path[:n]) in names)
            for prefix in names[_dotted(path[:depth])]:
                name = f"{prefix}.{_dotted(path[depth:])}".lstrip(".")
                while named.setdefault(name, found.value) is not found.value:
                    name += "_"
    return named


def substitute(root: nn.Module, replace: Callable[[Attribute], Any]) -> None:
    """Put `replace(found)` in the place of each tensor. Use it inside `restoring`."""
    held = (found for found in attributes(root).values() if isinstance(found.value, Tensor))
    assign((found, replace(found)) for found in held if found.is_replaceable)


def assign(values: Iterable[tuple[Attribute, Any]]) -> None:
    """Put each value in the place of its attribute, if that can be replaced."""
    edits: dict[int, tuple[Holder, dict[Any, Any]]] = {}
    for found, new in values:
        if found.is_replaceable and new is not found.value:
            if id(found.holder) not in edits:
                edits[id(found.holder)] = found.holder, found.holder.read()
            contents, (key, *indices) = edits[id(found.holder)][1], found.keys
            contents[key] = _with_item(contents[key], indices, new)
    for holder, contents in edits.values():
        assert holder.write
        holder.write(contents)


def _with_item(old: Any, indices: list[int], new: Any) -> Any:
    if not indices:
        return new
    items = list(old)
    items[indices[0]] = _with_item(items[indices[0]], indices[1:], new)
    return old._make(items) if hasattr(old, "_make") else type(old)(items)


@contextlib.contextmanager
def restoring(root: nn.Module) -> Iterator[None]:
    """Undo every change to what holds the model's values. Tensors and arrays are not copied."""
    saved = _Walk(root, with_code=True).saved
    unsaved = [_compat.unsaved_buffer_names(module) for module in root.modules()]
    saved += [(holder, holder.read()) for names in unsaved for holder in holders.data_of(names)]
    try:
        yield
    finally:
        for holder, contents in saved:
            now = holder.read()
            if holder.write and _identities(now) != _identities(contents):
                holder.write(contents)


def _identities(contents: dict[Any, Any]) -> list[Any]:
    return [(hash(key), id(value)) for key, value in contents.items()]


@contextlib.contextmanager
def restoring_arrays(root: nn.Module) -> Iterator[list[Attribute]]:
    """Undo writes to arrays, and to the tensors that cannot be replaced. Then list those."""
    found = [(each, _memory(each)) for each in attributes(root).values()]
    saved = [(each, memory, memory.copy()) for each, memory in found if memory is not None]
    changed: list[Attribute] = []
    try:
        yield changed
    finally:
        for each, memory, copy in saved:
            if memory.tobytes() != copy.tobytes():
                memory[...] = copy
                changed.append(each)


def _memory(found: Attribute) -> np.ndarray[Any, Any] | None:
    value = found.value
    if tensors.has_memory(value) and not found.is_replaceable:
        return torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
    if isinstance(value, bytearray | array.array):
        value = np.asarray(memoryview(value))
    return value if isinstance(value, np.ndarray) and value.flags.writeable else None


class _Walk:
    """Visits each object once. It keeps a stack of its own, so that no nest is too deep."""

    def __init__(self, root: nn.Module, with_code: bool) -> None:
        self.found: dict[Path, Attribute] = {}
        self.entered: dict[Path, Attribute] = {}
        self.saved: list[tuple[Holder, dict[Any, Any]]] = []
        self._submodules = set(map(id, root.modules()))
        self._seen = {id(root)}
        self._places: set[Hashable] = set()
        self._objects: list[tuple[Any, Path]] = [(root, ())]
        self._visit(holders.data_of(root), ())
        if with_code:  # It comes last, so that a tensor is named after an attribute if it has one.
            for value, path in self._objects:
                self._visit(holders.code_of(value), path)

    def _visit(self, tables: Iterator[Holder], path: Path) -> None:
        stack = [self._entries(tables, path)]
        while stack:
            found = next(stack[-1], None)
            if found is None:
                stack.pop()
            elif isinstance(found.value, tuple):
                self.entered[found.path] = found
                stack.append(_items(found))
            elif inner := self._enter(found):
                self.entered[found.path] = found
                stack.append(self._entries(iter(inner), found.path))
            else:
                self.found[found.path] = found

    def _enter(self, found: Attribute) -> list[Holder]:
        value, key = found.value, id(found.value)
        if key in self._seen or isinstance(value, Tensor | str | int | float | None):
            return []
        is_child = found.holder.owner in self._submodules and len(found.keys) == 1
        if key in self._submodules and not (is_child and found.holder.kind == "attribute"):
            return []  # It has a name of its own.
        self._seen.add(key)
        self._objects.append((value, found.path))
        return list(holders.data_of(value))

    def _entries(self, tables: Iterator[Holder], path: Path) -> Iterator[Attribute]:
        for holder in tables:
            contents = holder.read()
            self.saved.append((holder, contents))
            for key, value in contents.items():
                found = Attribute(value, (*path, (holder.kind, key)), holder, (key,))
                # Several functions can name one global.
                if key not in holder.hidden and found.place not in self._places:
                    self._places.add(found.place)
                    yield found


def _items(found: Attribute) -> Iterator[Attribute]:
    for index, item in enumerate(found.value):
        yield Attribute(item, (*found.path, ("item", index)), found.holder, (*found.keys, index))


def _dotted(path: Path) -> str:
    labels = (_label(key) for _, key in path if not (type(key) is str and key in _UNNAMED))
    return ".".join(labels)


def _label(key: object) -> str:
    is_plain = isinstance(key, str | int | float | tuple | enum.Enum)
    return re.sub(r'[."\\\x00-\x1f]', "_", str(key) if is_plain else type(key).__name__)
