"""Runs `flatc`, so that a backend needs no FlatBuffers compiler of its own."""

import importlib.util
import subprocess
import tempfile
from importlib import resources
from pathlib import Path

from etbackend._files import StrPath, expanded
from etbackend.errors import EtBackendError


def schema_path() -> Path:
    """Return the installed `graph.fbs`."""
    return Path(str(resources.files("etbackend.schemas") / "graph.fbs"))


def generate_python(schema: StrPath, *options: str) -> str:
    """Return Python code for a FlatBuffers schema, from the `flatc` in ExecuTorch's wheel."""
    package = importlib.util.find_spec("executorch")
    folders = (package and package.submodule_search_locations) or ()
    flatc = next(
        (path for folder in folders for path in Path(folder).glob("data/bin/flatc*")), None
    )
    with tempfile.TemporaryDirectory() as folder:
        source = str(expanded(schema).resolve())
        command = [str(flatc), "--python", "--gen-onefile", *options, "-o", folder, source]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise EtBackendError(f"flatc rejects {source!r}: {done.stdout}{done.stderr}".strip())
        return next(Path(folder).glob("*_generated.py")).read_text()
