"""Compiles C++ against the installed ExecuTorch wheel, once, into a cache."""

import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from etbackend import _progress
from etbackend._compat import exir
from etbackend._files import expanded
from etbackend.errors import EtBackendError

_CPP = ("-std=c++17",)
LANGUAGES = {".cpp": _CPP, ".cc": _CPP, ".cxx": _CPP, ".c": ("-x", "c"), ".S": (), ".s": ()}
"""The suffixes of the files that are compiled, with their options."""
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">\n]+)[">]', re.MULTILINE)


def require_supported_system() -> None:
    """Refuse Windows: these builds and the bridge assume a Unix toolchain and its loader."""
    if platform.system() == "Windows":
        raise EtBackendError(
            "etbackend cannot run a backend on Windows, with any compiler: its bridge to "
            "ExecuTorch's runtime is for Linux and macOS. Lower and save the model here, and run "
            "the .pte under WSL or on another machine."
        )


def executorch_root() -> Path:
    package = importlib.util.find_spec("executorch")
    for folder in map(Path, (package and package.submodule_search_locations) or ()):
        if any(folder.glob("lib/libexecutorch.*")):
            return folder
    raise EtBackendError(
        "This ExecuTorch has no runtime library to build against. Install a wheel from 1.5.1 on."
    )


def cache_folder() -> Path:
    base = expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "etbackend"
    return expanded(os.environ.get("ETBACKEND_CACHE") or base)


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


def flatbuffers() -> tuple[Path, Path]:
    """Return a `flatc` and the folder of its own headers, which its output needs.

    The one in ExecuTorch's wheel has no headers.
    """
    for folder in (*os.get_exec_path(), os.path.join(sys.prefix, "bin")):
        if found := shutil.which("flatc", path=folder):
            headers = Path(found).resolve().parent.parent / "include"
            if (headers / "flatbuffers/flatbuffers.h").exists():
                return Path(found), headers
    raise EtBackendError(
        "This C++ runtime needs FlatBuffers, and no flatc on PATH has its headers. Install both "
        "(`apt install flatbuffers-compiler libflatbuffers-dev`, `brew install flatbuffers` or "
        "`conda install flatbuffers`). The Python runtime needs neither."
    )


def shared_library(
    name: str, sources: Sequence[Path], options: Sequence[str] = (), includes: Sequence[Path] = ()
) -> Path:
    """Return the library built from `sources`, compiling it unless the cache has it.

    It has no search path: import `executorch.runtime` first, which loads what it links against.
    """
    digest = hashlib.sha256(repr((exir.VERSION, platform.machine(), options)).encode())
    for path in _with_headers(sources, includes):
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    folder, stem = cache_folder(), f"{name}-{digest.hexdigest()[:16]}-{_compiler_key()}"
    try:
        # The name ends with the hash of the contents, so one that was cut short is built again.
        for library in sorted(folder.glob(f"{stem}-*.so")):
            if library.stem.endswith(_hash(library.read_bytes())):
                return library
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch, _progress.showing("etbackend"):
            _progress.report(f"compiling the {name}")
            objects = compile_objects(sources, Path(scratch), options, includes)
            link(objects, built := Path(scratch, f"{name}.so"), ["-shared", *options])
            return built.replace(folder / f"{stem}-{_hash(built.read_bytes())}.so")
    except OSError as error:
        raise EtBackendError(
            f"Cannot build in {str(folder)!r}: {error.strerror}. "
            "Set ETBACKEND_CACHE to a writable folder."
        ) from error


def _compiler_key() -> str:
    """Return a name for the compiler and its flags. Without one, a pattern that any name fits."""
    try:
        command = compiler()
    except EtBackendError:
        return "*"
    path = Path(shutil.which(command[0]) or "").resolve()
    version = subprocess.run([*command, "--version"], capture_output=True, check=False).stdout
    return _hash(repr((command, str(path), version)).encode() + path.read_bytes())


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def compile_objects(
    sources: Sequence[Path], folder: Path, options: Sequence[str], includes: Sequence[Path]
) -> list[Path]:
    """Compile into `folder`, on every core. A schema `x.fbs` becomes the header `x_generated.h`."""
    root, driver = executorch_root(), compiler()
    if schemas := [source.resolve() for source in sources if source.suffix == ".fbs"]:
        flatc, headers = flatbuffers()
        _run([flatc, "--cpp", "--scoped-enums", "-o", folder, *schemas], "Running flatc")
        # Only this folder: the system's headers beside it may not suit the target.
        (folder / "flatbuffers").symlink_to(headers / "flatbuffers")
    flags = [
        *("-O2", "-fPIC"),
        *("-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"),
        *(f"-I{path.resolve()}" for path in (*includes, folder)),
        *("-isystem", f"{root}/include"),
        *("-isystem", f"{root}/include/executorch/runtime/core/portable_type/c10"),
        *(option for option in options if not option.startswith(("-l", "-L", "-Wl,"))),
    ]
    units = [source.resolve() for source in sources if source.suffix in LANGUAGES]
    objects = [folder / f"{number}.o" for number in range(len(units))]

    def compile_one(unit: Path, target: Path) -> None:
        _run(
            [*driver, *LANGUAGES[unit.suffix], *flags, "-c", unit, "-o", target],
            f"Compiling {unit.name}",
        )

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, units, objects))
    return objects


def link(objects: Sequence[Path], target: Path, options: Sequence[str]) -> None:
    libraries = f"-L{executorch_root() / 'lib'}", "-lexecutorch"
    lazily = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()
    _run([*compiler(), *objects, *libraries, *options, *lazily, "-o", target], "Linking")


def _with_headers(sources: Sequence[Path], includes: Sequence[Path]) -> list[Path]:
    """Return `sources`, and the headers that they include from beside them or from `includes`."""
    files = list(dict.fromkeys(source.resolve() for source in sources))
    for file in files:  # It grows as headers are found.
        for name in _INCLUDE.findall(file.read_bytes()):
            places = (folder / os.fsdecode(name) for folder in (file.parent, *includes))
            header = next((place.resolve() for place in places if place.is_file()), None)
            if header and header not in files:
                files.append(header)
    return files


def _run(command: Sequence[str | Path], doing: str) -> None:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        output = (done.stdout + done.stderr).strip()[:4000]
        raise EtBackendError(f"{doing} failed.\n{shlex.join(words)}\n{output}")
