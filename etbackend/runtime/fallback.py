"""The kernels that the loader's `fall_back` looks up, read from its own table in signatures.cpp."""

import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from etbackend.backend import Node

_TABLE = Path(__file__).with_name("native_sdk") / "etbackend/signatures.cpp"
_GROUP = re.compile(r'\{\s*"[^"]*",\s*\d+,((?:\s*"[^"]*")+)\s*\}')  # {"TT", 1, "atan2 " "bmm"}


def fallback_kernels(nodes: Iterable[Node]) -> set[str]:
    """Return the kernels, as `aten::add.out`, that `fall_back` in C++ looks up for these nodes."""
    table = kernels_by_operator()
    return {table[part.op] for node in nodes for part in node.operators if part.op in table}


@functools.cache
def kernels_by_operator() -> Mapping[str, str]:
    """Expand the table as `expand_groups` does."""
    table = {}
    for literals in _GROUP.findall(_TABLE.read_text()):
        for word in "".join(re.findall(r'"([^"]*)"', literals)).split():
            op, _, kernel = word.partition("=")
            kernel = kernel or (f"{op}_out" if "." in op else f"{op}.out")
            if not op.startswith(("dim_order_ops.", "quantized_decomposed.")):
                op = f"aten.{op}"
            if op.count(".") == 1:
                op = f"{op}.default"
            table[op] = kernel if "::" in kernel else f"aten::{kernel}"
    return table
