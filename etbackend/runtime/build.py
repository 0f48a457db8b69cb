"""Compiles C++ against the installed ExecuTorch wheel, once, into a cache."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from etbackend import _progress
from etbackend._compat import exir
from etbackend.errors import EtBackendError


def executorch_root() -> Path:
    package = importlib.util.find_spec("executorch")
    for folder in map(Path, (package and package.submodule_search_locations) or ()):
        if any(folder.glob("lib/libexecutorch.*")):
            return folder
    raise EtBackendError(
        "This ExecuTorch has no runtime library to build against. Install its wheel, 1.5.1 or later."
    )


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "etbackend"
    return Path(os.environ.get("ETBACKEND_CACHE") or base)


def compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else (["c++"], ["g++"], ["clang++"]):
        if shutil.which(command[0]):
            return command
    missing = f"CXX is {chosen[0]!r}, which does not exist" if chosen else "there is none on PATH"
    raise EtBackendError(
        f"Running a backend needs a C++17 compiler the first time, and {missing}. Install one "
        "(`apt install g++`, or `xcode-select --install` on macOS). Exporting needs none."
    )


def shared_library(name: str, sources: Sequence[Path], options: Sequence[str] = ()) -> Path:
    """Return the library built from `sources`, compiling it unless the cache has it.

    It has no search path: import `executorch.runtime` first, which loads what it links against.
    """
    digest = hashlib.sha256(repr((exir.VERSION, platform.machine(), options)).encode())
    for source in sources:
        digest.update(source.read_bytes())
    library = cache_folder() / f"{name}-{digest.hexdigest()[:16]}.so"
    if library.exists():
        return library
    root = executorch_root()
    command = [
        *compiler(),
        *("-std=c++17", "-O2", "-shared", "-fPIC"),
        *("-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"),
        f"-I{root / 'include'}",
        f"-I{root / 'include/executorch/runtime/core/portable_type/c10'}",
        *(str(source.resolve()) for source in sources if source.suffix != ".h"),
        *(f"-L{root / 'lib'}", "-lexecutorch"),
        *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
        *options,
    ]
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            built = Path(folder) / library.name
            run([*command, "-o", str(built)], f"compiling the {name}")
            built.replace(library)
    except OSError as error:
        raise EtBackendError(
            f"Cannot build in {str(library.parent)!r}: {error.strerror}. "
            "Set ETBACKEND_CACHE to a writable folder."
        ) from error
    return library


def run(command: Sequence[str], doing: str) -> None:
    with _progress.showing("etbackend"):
        _progress.report(doing)
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        output = (done.stdout + done.stderr).strip()[-4000:]
        raise EtBackendError(f"{doing.capitalize()} failed.\n{shlex.join(command)}\n{output}")
