"""Tiny models that ask who owns a tensor. A module is a group, and its functions are the cases."""

import functools
import importlib
import pkgutil

from etbackend.testing.case import Builder, build_seeded

CASES: dict[str, Builder] = {
    f"{group.name}/{name}": functools.partial(build_seeded, value)
    for group in pkgutil.iter_modules(__path__)
    for name, value in vars(importlib.import_module(f"{__name__}.{group.name}")).items()
    if getattr(value, "__module__", None) == f"{__name__}.{group.name}" and name[0] != "_"
}
