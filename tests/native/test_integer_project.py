"""`etbackend new --int8 --native`, from a wheel that is installed outside the checkout."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

import pytest
import torch
from native_support import need_tool, run
from speed import script
from support import ROOT, install, installed_wheel

from etbackend.diagnostics import inspect
from etbackend.quantization import edges_of

pytestmark = pytest.mark.slow

PACKAGE = "my_npu_backend"
QEMU = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"


class Project:
    def __init__(self, folder):
        self.site, self.folder = installed_wheel(folder), folder / "my-npu"
        self.command("new", "--int8", "--native", self.folder, cwd=folder)
        install(self.folder, self.site)
        shutil.rmtree(self.folder / "build")

    def command(self, *arguments, cwd=None, status=0):
        done = script(
            self.site / "bin/etbackend", *arguments, cwd=cwd or self.folder, site=self.site
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def shell(self, *blocks):
        path = os.pathsep.join(map(str, [self.site / "bin", Path(sys.executable).parent]))
        variables = {
            "PATH": f"{path}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(self.site),
        }
        return run("bash", "-ec", "".join(blocks), cwd=self.folder, env=os.environ | variables)

    def edited(self, folder, edits):
        """Return the name of a copy of its backend, with some text replaced."""
        shutil.copytree(self.folder, folder, ignore=shutil.ignore_patterns("build*"))
        package = (folder / "src" / PACKAGE).rename(folder / "edited")
        for file, old, new in edits:
            text = (package / file).read_text()
            assert old in text
            (package / file).write_text(text.replace(old, new))
        return "edited:MyNpuBackend"

    def output(self, *command):
        run(*command, cwd=self.folder)
        return (self.folder / "output_0.bin").read_bytes()


def blocks(page, language="sh"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("project"))


@pytest.mark.once
def test_it_passes_its_own_tests_untouched(project):
    need_tool("clang++", "clang and libclang-rt-dev")
    done = script("-m", "pytest", cwd=project.folder, site=project.site)
    assert re.search(r"= 43 passed(, \d+ warnings)? in", done.stdout), done.stdout


@pytest.mark.once
def test_its_runtimes_agree_bit_for_bit_on_every_operator_in_every_scheme(project):
    done = script(Path(__file__).with_name("both_runtimes.py"), "my-npu", site=project.site)
    assert done.stdout == "318 calls\n", done.stdout + done.stderr


@pytest.mark.once
def test_the_guides_take_it_to_three_processors(project):
    need_tool("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")
    need_tool("qemu-aarch64", "qemu-user")
    need_tool("arm-none-eabi-g++", "gcc-arm-none-eabi")
    toolchains = {path.read_text() for path in project.folder.glob("cmake/*")}
    assert len(toolchains) == 2 and toolchains < set(blocks("devices.md", "cmake"))
    printed = project.shell(*blocks("shipping.md"), *blocks("devices.md"))
    here, under_qemu = re.findall(r"the largest is .*", printed)
    assert here == under_qemu and "selective build: 0 kernels" in printed

    example = f"{PACKAGE}.example"
    options = (
        "-b",
        "my-npu",
        "--integer-io",
        "--calibration",
        f"{example}:sentences",
        "--goal",
        "32",
    )
    project.command("lower", f"{example}:transformer", *options, "-o", "words.pte")
    torch.randint(100, (16,)).numpy().tofile(project.folder / "tokens.bin")
    (torch.arange(16) > 9).numpy().tofile(project.folder / "mask.bin")
    for files in (["model.pte", "input.bin"], ["words.pte", "tokens.bin", "mask.bin"]):
        integers = project.output("build/run_pte", *files)
        assert len(set(integers)) > 5
        assert project.output(*QEMU, "build-aarch64/run_pte", *files) == integers

    (compiled,) = project.folder.glob("build-m4/**/runtime.cpp.obj")
    needed = run(
        "arm-none-eabi-nm", "--undefined-only", "--demangle", "--format=just-symbols", compiled
    )
    others = {name for name in needed.splitlines() if not name.startswith("executorch::")}
    allowed = r"mem(cmp|cpy|move|set)|str(len|ncmp)|__aeabi_u?ldivmod|__cxa_pure_virtual|abort"
    assert others and all(re.fullmatch(allowed, name) for name in others), others
    size = int(re.search(r"(\d+)\s.*runtime.cpp.obj", printed.splitlines()[-1])[1])
    stated = re.search(r"([\d.]+) KB of code", (ROOT / "docs/devices.md").read_text())[1]
    assert size == pytest.approx(1000 * float(stated), rel=0.1)

    assert_damage_is_survived(project.folder)


def assert_damage_is_survived(folder):
    """In ExecuTorch's runtime. With its checksum mended, a changed blob may also just run."""
    whole = (folder / "model.pte").read_bytes()
    start = whole.index(b"PROG") - 4
    end = start + inspect(whole).methods[0].delegates[0].blob_bytes - 4
    draw, statuses = random.Random(0), {False: set(), True: set()}
    for turn in range(200):
        data, is_mended = bytearray(whole), turn % 4 > 0
        data[draw.randrange(start, end)] ^= 1 << draw.randrange(8)
        if is_mended:
            data[end : end + 4] = zlib.crc32(data[start:end]).to_bytes(4, "little")
        (folder / "damaged.pte").write_bytes(data)
        command = ["build/run_pte", "damaged.pte", "input.bin"]
        statuses[is_mended].add(subprocess.run(command, cwd=folder, capture_output=True).returncode)
    assert statuses == {False: {1}, True: {0, 1}}


@pytest.mark.pretrained
def test_mobilenet_goes_from_integers_to_its_class_in_cpp(project):
    import mobilenet

    source = mobilenet.__file__
    options = "-b", "my-npu", "--integer-io", "--calibration", f"{source}:calibration"
    project.command("lower", f"{source}:model", *options, "-o", "mobilenet.pte")
    project.shell(blocks("shipping.md")[1].partition("python -c 'from my_npu")[0])
    contents = inspect(pte := project.folder / "mobilenet.pte")
    assert len(contents.methods[0].delegates) == 1 and not contents.kernels

    model, _ = mobilenet.model()
    for name, labels in (("chelsea", (281, 282, 285)), ("coffee", (967,))):  # Cats, and espresso.
        image = mobilenet.photograph(name)
        edges_of(pte).inputs[0].quantize(image).numpy().tofile(project.folder / "image.bin")
        printed = run("build/run_pte", pte, "image.bin", cwd=project.folder)
        assert int(printed.split()[-1]) == model(image).argmax()
        assert int(printed.split()[-1]) in labels


SIGNED = "return int8_t(data[place / 2] << (place % 2 ? 0 : 4)) >> 4;"
CLAMPED = "std::min(std::max(result, low), high)"
CASES = ["add.Tensor/INT8", "linear/INT8", "linear/INT16", "linear/INT8_INT4"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("edit", "wrong", "words"),
    [
        (("kernels.h", "int64_t sum = 0;  //", "int32_t sum = 0;  //"), CASES[2:3], "2048"),
        (("tensor.h", SIGNED, f"return std::max(-7, {SIGNED[7:-1]});"), CASES[3:], "linear"),
        (
            ("kernels.h", CLAMPED, f"result < -160 && high == 127 ? 0 : {CLAMPED}"),
            None,
            "saturation",
        ),
    ],
    ids=["16 bits", "4 bits", "saturation"],
)
def test_check_names_a_planted_bug(project, tmp_path, edit, wrong, words):
    backend = project.edited(tmp_path / "copy", [edit])
    printed = project.command(
        "check", backend, *CASES, "--native", "--json", cwd=tmp_path / "copy", status=1
    )
    found = [each for each in json.loads(printed)["results"] if each["outcome"] != "matched"]
    assert [each["name"] for each in found] == (wrong or [name for name in CASES if "INT8" in name])
    assert all(each["fault"] == "mismatch" and words in each["detail"] for each in found)


@pytest.mark.once
def test_the_readme_adds_an_operator_to_both_runtimes(project, tmp_path):
    readme, folder = (project.folder / "README.md").read_text(), tmp_path / "copy"
    method = textwrap.dedent(re.search(r"( +@op.*?\n) +```", readme, re.DOTALL)[1])
    kernel, count, element = re.findall(r"Add `((?:case )?Opcode[.:].*?)` to", readme)
    backend = project.edited(
        folder,
        [
            ("program.fbs", "Copy }", "Copy, Minimum }"),
            (
                "backend.py",
                "    def compile",
                f"{textwrap.indent(method, '    ')}\n    def compile",
            ),
            ("runtime.py", "KERNELS = {", f"KERNELS = {{{kernel},"),
            ("reader.h", "switch (step.opcode()) {", f"switch (step.opcode()) {{{count}"),
            ("kernels.h", "      case Opcode::Copy", f"{element} case Opcode::Copy"),
        ],
    )
    (folder / "src" / PACKAGE).symlink_to(folder / "edited")
    assert script("generate.py", cwd=folder, site=project.site).returncode == 0
    for options in ([], ["--native"]):
        lines = project.command("check", backend, "minimum", *options, cwd=folder).splitlines()
        assert lines[:2] == ["minimum/INT8-shared: matched", "minimum/INT16-shared: matched"]
