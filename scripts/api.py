"""Lists the public API. As a script, it writes docs/api.md from the docstrings."""

import ast
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

PAGE = Path(__file__).resolve().parents[1] / "docs/api.md"
PACKAGES = """backend cli diagnostics errors fx lowering numerics partitioners partitioning
    quantization runtime runtime.native sample saving serialization simulation testing"""
MODULES = ["etbackend", *(f"etbackend.{name}" for name in PACKAGES.split())]
_SPECIAL = ("__bool__", "__call__", "__enter__", "__getitem__")


def names() -> Iterator[tuple[str, Any]]:
    """Yield each public name with its value."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def members(cls: type) -> dict[str, Any]:
    """Return the public fields, attributes and methods that etbackend gives a class."""
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("etbackend"):
            found |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    return {name: v for name, v in found.items() if name[0] != "_" or name in _SPECIAL}


def signature(value: Any) -> str:
    """Return how a function or a class is called, without annotations. Otherwise, nothing."""
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isfunction(function):
        return ""
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(plain))


def reference() -> str:
    """Return the page. A name that several packages offer is described under the first."""
    lines = ["# API reference", "", "`python scripts/api.py` writes this page from the docstrings."]
    first_names: dict[int, str] = {}
    last_module = ""
    for path, value in names():
        module, _, name = path.rpartition(".")
        if module != last_module:
            lines += ["", f"## `{module}`", "", _prose(importlib.import_module(module).__doc__)]
            last_module = module
        if first_names.setdefault(id(value), path) != path:
            lines += ["", f"`{name}` is `{first_names[id(value)]}`."]
            continue
        described = inspect.isclass(value) or inspect.isfunction(value)
        doc = value.__doc__ if described else _constant_doc(module, name)
        lines += ["", f"### `{name}{signature(value)}`", "", _prose(doc)]
        if inspect.isclass(value):
            lines += _member_table(value)
    return "\n".join(lines) + "\n"


def _member_table(cls: type) -> list[str]:
    docs, rows, bare = _attribute_docs(cls), [], []
    base = next((b for b in cls.__mro__[1:] if any(b is value for _, value in names())), object)
    for name, value in members(cls).items():
        if name not in members(base):
            is_code = inspect.isfunction(value) or isinstance(value, property)
            label = f"`{name}{signature(value)}`"
            if doc := value.__doc__ if is_code else docs.get(name):
                rows.append(f"| {label} | {' '.join(doc.split())} |")
            elif name not in signature(cls).strip("()").replace("=", ", ").split(", "):
                bare.append(label)
    lines = ["", "| Member | Meaning |", "| --- | --- |", *rows] if rows else []
    if base is not object and members(base):
        bare.append(f"the members of `{base.__name__}`")
    return [*lines, "", f"Also: {', '.join(bare)}."] if bare else lines


def _constant_doc(package: str, name: str) -> str:
    value = getattr(importlib.import_module(package), name)
    ours = (module for path, module in sys.modules.copy().items() if path.startswith("etbackend"))
    places = [module for module in ours if vars(module).get(name) is value]
    return next(docs[name] for docs in map(_attribute_docs, places) if name in docs)


def _attribute_docs(owner: Any) -> dict[str, str]:
    """Return the strings that follow the assignments in a class or a module."""
    tree: Any = ast.parse(inspect.getsource(owner))
    docs = {}
    for statement, after in pairwise(tree.body[0].body if inspect.isclass(owner) else tree.body):
        if isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(after, ast.Expr):
            docs[ast.unparse(statement).split()[0].rstrip(":")] = ast.literal_eval(after.value)
    return docs


def _prose(docstring: str | None) -> str:
    """Turn sections such as `Args:` into lists."""
    text, *sections = re.split(r"\n\n(?=\w+:\n)", inspect.cleandoc(docstring or ""))
    for section in sections:
        title, _, body = section.partition("\n")
        text += f"\n\n{title}\n\n" + re.sub(r"(?m)^(\w+):", r"- `\1`:", textwrap.dedent(body))
    return text


if __name__ == "__main__":
    PAGE.write_text(reference())
