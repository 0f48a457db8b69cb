"""What the tests of the C++ runtime share."""

import copy
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support import ROOT
from torch.utils._pytree import tree_leaves

from etbackend.runtime import build, native


def need(present, reason):
    """Skip for want of a tool, except in CI, where that would hide a test that never runs."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_tool(name, package):
    need(shutil.which(name), f"{name} is missing. Install {package}.")


def run(*command, **options):
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


def program_from(source, folder, *further):
    """Build a program from a file in this folder, and further objects or options."""
    (scratch := folder / "objects").mkdir()
    objects = build.compile_objects(
        [Path(__file__).parent / source], scratch, ["-O0"], [native.SDK]
    )
    search = f"-Wl,-rpath,{build.executorch_root() / 'lib'}"
    libraries = "-Wl,--no-as-needed", "-lexecutorch_threadpool", search, "-ldl"
    build.link(objects, folder / "program", [*further, *libraries])
    return folder / "program"


def documented_bare_runtime(folder):
    page = (ROOT / "docs/devices.md").read_text().partition("## Microcontrollers")[2]
    (folder / "bare.cpp").write_text(re.search(r"(?s)```cpp\n(.*?)```", page)[1])
    return folder / "bare.cpp"


def merged(sources, folder):
    """Join the C++ files of each folder into one, since most of a build is parsing headers."""
    groups = {}
    for source in sources:
        groups.setdefault(source.parent, []).append(source)
    for number, group in enumerate(groups.values()):
        lines = [f'#include "{source}"\n' for source in group if source.suffix == ".cpp"]
        (folder / f"all{number}.cpp").write_text("".join(lines))
        yield from (folder / f"all{number}.cpp", *(s for s in group if s.suffix != ".cpp"))


def assert_matches(program, example):
    model = copy.deepcopy(example.model)
    for call in example.calls:
        with torch.no_grad():
            wanted = tree_leaves(model(*call))
        for index, (got, want) in enumerate(zip(tree_leaves(program(*call)), wanted, strict=True)):
            tolerance = 2e-2 if want.element_size() == 2 else 1e-4
            bounds = {"atol": tolerance, "rtol": tolerance} if want.is_floating_point() else {}
            torch.testing.assert_close(
                got, want, **bounds, equal_nan=True, msg=lambda text, i=index: f"Output {i}: {text}"
            )
