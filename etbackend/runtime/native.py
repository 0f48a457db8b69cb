"""Builds and opens a backend's C++ runtime."""

import ctypes
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from etbackend._files import expanded
from etbackend.backend import Node
from etbackend.backend.base import Backend
from etbackend.errors import EtBackendError, warn
from etbackend.runtime import bridge, build, options
from etbackend.runtime.build import flatbuffers
from etbackend.serialization import schema_path

__all__ = ["LOADER", "SDK", "fallback_kernels", "flatbuffers"]

SDK = Path(__file__).with_name("native_sdk")
"""The folder of `etbackend/backend.h` and the other headers, and of their CMake project."""

LOADER = (schema_path(), *sorted(SDK.glob("etbackend/*.cpp")))
"""The sources behind `etbackend/plan.h`, for a backend that uses `etbackend.serialization`."""

_HEADERS = (".h", ".hpp", ".hh", ".inc")
_INCLUDED = (".fbs", *_HEADERS)

OPTIONS = ("-O3", "-DNDEBUG", "-DET_USE_THREADPOOL", "-lexecutorch_threadpool")
# Hidden, so that two backends in one process do not share the loader's functions and tables.
_AS_PLUGIN = ("-DETBACKEND_PYTHON", "-fvisibility=hidden")
_TABLE = Path(__file__).with_name("native_sdk") / "etbackend/signatures.cpp"
_GROUP = re.compile(r'\{\s*"[^"]*",\s*\d+,((?:\s*"[^"]*")+)\s*\}')  # {"TT", 1, "atan2 " "bmm"}


def library(backend: Backend) -> Path:
    """Return the library built from `backend.native_sources`."""
    sources = _sources(backend)
    includes = [*dict.fromkeys(path.parent for path in sources if path.suffix in _HEADERS), SDK]
    return build.shared_library("runtime", sources, (*OPTIONS, *_AS_PLUGIN), includes)


def open_runtime(backend: Backend) -> bridge.Runtime:
    """Return the runtime in the backend's library."""
    name, path = type(backend).__name__, library(backend)
    report = bridge.library().etb_report  # This also loads what the library links against.
    try:
        opened = ctypes.PyDLL(str(path))  # ctypes never closes a library.
        entry = opened.etbackend_runtime
    except OSError as error:
        raise EtBackendError(
            f"The C++ runtime of {name} does not load: {error}. Add the file that defines the "
            "symbol to native_sources. etbackend/plan.h needs etbackend.runtime.native.LOADER."
        ) from error
    except AttributeError:
        raise EtBackendError(
            f"{name}.native_sources define no runtime. Include etbackend/backend.h in one of "
            f'them, and end it with ETBACKEND_RUNTIME("{backend.id}", load).'
        ) from None
    entry.argtypes, entry.restype = (ctypes.c_void_p,), ctypes.c_void_p
    return bridge.Runtime(backend, entry(report), options.read(_declared_options(opened)))


def _declared_options(opened: ctypes.PyDLL) -> Iterator[options.Option]:
    find = opened.etbackend_option
    find.argtypes, find.restype = (ctypes.c_size_t,), ctypes.c_void_p
    for address in itertools.takewhile(bool, map(find, itertools.count())):
        option = options.Option()
        bridge.library().etb_read_option(address, option)
        yield option


def _sources(backend: Backend) -> list[Path]:
    name, given = type(backend).__name__, backend.native_sources
    sources = list(map(expanded, [given] if isinstance(given, str | os.PathLike) else given))
    if all(source.suffix in _INCLUDED for source in sources):
        raise EtBackendError(
            f"{name} has no C++ runtime. List its files in native_sources, or register it "
            "without native=True."
        )
    for source in sources:
        if not source.is_file():
            raise EtBackendError(
                f"{name}.native_sources names {str(source)!r}, which is not a file. Build each "
                "path from Path(__file__)."
            )
        if source.suffix not in (*build.LANGUAGES, *_INCLUDED):
            warn(
                f"{name}.native_sources names {source.name!r}, which is left out: only "
                f"{', '.join(build.LANGUAGES)} and .fbs files are built."
            )
    return sources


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
