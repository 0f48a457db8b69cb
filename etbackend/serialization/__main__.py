"""`python -m etbackend.serialization` regenerates `graph_generated.py` from the schema."""

import ast
import re
from pathlib import Path

from etbackend._files import write_texts
from etbackend.serialization import generate_python, schema_path

_UNCALLED = re.compile(
    r".*((?<!Scales)(?<!Points)AsNumpy|IsNone|Identifier|Trailer|SizeOf|Start(?!State).+|RootAs.+)"
)


def bindings() -> str:
    """Return what `flatc` writes, without the helpers that the reader and the writer never call."""
    tree = ast.parse(generate_python(schema_path()))
    for scope in (x for x in ast.walk(tree) if isinstance(x, ast.Module | ast.ClassDef)):
        scope.body = [x for x in scope.body if not _UNCALLED.fullmatch(getattr(x, "name", ""))]
    return f"# Written by `python -m etbackend.serialization`.\n{ast.unparse(tree)}\n"


if __name__ == "__main__":
    write_texts({Path(__file__).with_name("graph_generated.py"): bindings()})
