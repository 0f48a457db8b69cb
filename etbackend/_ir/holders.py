"""Reading and refilling anything that holds values: containers, objects, modules and functions."""

import contextlib
import functools
import gc
import sys
import sysconfig
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from etbackend import _compat

Contents = dict[Any, Any]

# Their objects are machinery, such as loggers, queues and graphs, which other threads may be using.
_MACHINERY = sys.stdlib_module_names - {"argparse", "collections", "types", "abc", "__main__"}
_MACHINERY |= {"etbackend", "executorch", "sympy", "torch", "_pytest"}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_ATOMS = (str, bytes, int, float, types.NoneType, Tensor, np.ndarray, types.ModuleType, type)


@dataclass(frozen=True)
class Holder:
    """One table of values, such as a list's items or an object's attributes."""

    owner: int
    """The id of the object that has it."""
    kind: str
    """Tells an object's tables apart, where they can have the same keys."""
    read: Callable[[], Contents]
    write: Callable[[Contents], None] | None = None
    hidden: Collection[str] = ()
    """Keys that are restored like the others, but hold nothing of the model's."""


def data_of(value: Any) -> Iterator[Holder]:
    """Yield the items and the attributes of anything but a tuple."""
    if isinstance(value, _ATOMS):
        return
    if isinstance(value, nn.Module):
        yield from (_table(table, value, "attribute") for table in _compat.module_tables(value))
        hidden = _compat.internal_attributes(value) | _compat.recomputed_attributes(value)
        yield _table(vars(value), value, "attribute", hidden)
        return
    if isinstance(value, types.MappingProxyType):
        value = gc.get_referents(value)[0]
    if isinstance(value, dict):
        yield _table(value, value, "item")
    elif isinstance(value, list | deque):
        write = functools.partial(_refill_sequence, value)
        yield Holder(id(value), "item", lambda: dict(enumerate(value)), write)
    elif isinstance(value, set):
        write = functools.partial(_refill_set, value)
        yield Holder(id(value), "member", lambda: {member: member for member in value}, write)
    elif isinstance(value, types.CellType):
        yield _fields(value, ["cell_contents"])
    if _has_data(type(value)):
        if hasattr(value, "__dict__"):
            yield _table(vars(value), value, "attribute")
        if slots := _slots(type(value)):
            yield _fields(value, slots)


def code_of(value: Any) -> Iterator[Holder]:
    """Yield what the code of `value` can reach: closures, globals, hooks and class attributes."""
    if isinstance(value, types.FunctionType):
        yield _table(vars(value), value, "attribute")  # A decorator keeps what it wraps here.
        if _package(value) not in _MACHINERY:
            cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            yield _fixed(value, cells)
            yield _fields(value, ["__defaults__", "__kwdefaults__"])
            if not value.__code__.co_filename.startswith(_INSTALLED):
                yield _globals(value)
    elif isinstance(value, types.MethodType | classmethod | staticmethod):
        yield _fixed(value, {"function": value.__func__, "self": getattr(value, "__self__", None)})
    elif isinstance(value, functools.partial):
        yield _fixed(value, {"func": value.func, "args": value.args, "keywords": value.keywords})
    elif isinstance(value, type):
        if _is_the_users(value):
            names = [name for name in vars(value) if name == "__call__" or name[:2] != "__"]
            yield _fields(value, names, functools.partial(type.__setattr__, value))
            yield _fixed(value, {"bases": value.__bases__})
    elif isinstance(value, nn.Module) or not isinstance(value, _ATOMS):
        if _is_the_users(type(value)):
            yield _fixed(value, {"__class__": type(value)})
        if isinstance(value, nn.Module):
            hooks = _compat.forward_hooks(value)
            yield from (_table(table, table, "hook") for table in hooks)


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _has_data(cls: type) -> bool:
    return _package(cls) not in _MACHINERY or cls.__module__.startswith("torch.distributions")


def _is_the_users(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return _package(cls) not in {*_MACHINERY, "types"} and not file.startswith(_INSTALLED)


def _slots(cls: type) -> list[str]:
    members = (vars(base).items() for base in cls.__mro__ if "__slots__" in vars(base))
    return [k for each in members for k, v in each if isinstance(v, types.MemberDescriptorType)]


def _fixed(owner: object, contents: Contents) -> Holder:
    return Holder(id(owner), "code", contents.copy)


def _table(table: Contents, owner: object, kind: str, hidden: Collection[str] = ()) -> Holder:
    # A subclass may be read-only.
    base: Any = OrderedDict if isinstance(table, OrderedDict) else dict

    def write(contents: Contents) -> None:
        if list(map(id, base.keys(table))) != list(map(id, contents)):
            base.clear(table)
        for key, value in contents.items():
            base.__setitem__(table, key, value)

    return Holder(id(owner), kind, lambda: dict(base.items(table)), write, hidden)


def _globals(function: types.FunctionType) -> Holder:
    table, names, codes = function.__globals__, {}, [function.__code__]
    for code in codes:  # It grows by the lambdas and comprehensions inside.
        names.update(dict.fromkeys(code.co_names))
        codes += [item for item in code.co_consts if isinstance(item, types.CodeType)]
    used = [name for name in names if name in table]
    return Holder(
        id(table), "item", lambda: {n: table[n] for n in used if n in table}, table.update
    )


def _fields(owner: Any, names: Iterable[str], put: Callable[..., None] | None = None) -> Holder:
    put = put or functools.partial(object.__setattr__, owner)  # A frozen dataclass has no setattr.

    def read() -> Contents:
        contents = {}
        for name in names:
            with contextlib.suppress(AttributeError, KeyError, ValueError):  # It is not set.
                is_class = isinstance(owner, type)
                contents[name] = vars(owner)[name] if is_class else getattr(owner, name)
        return contents

    def write(contents: Contents) -> None:
        now = read()
        for name in now.keys() - contents.keys():
            object.__delattr__(owner, name)
        for name, value in contents.items():
            if name not in now or now[name] is not value:
                put(name, value)

    return Holder(id(owner), "attribute", read, write)


def _refill_sequence(sequence: Any, contents: Contents) -> None:
    base: Any = deque if isinstance(sequence, deque) else list
    base.clear(sequence)
    base.extend(sequence, contents.values())


def _refill_set(members: set[Any], contents: Contents) -> None:
    members.clear()
    members.update(contents.values())
