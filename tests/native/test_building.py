"""The other ways to build the same sources: CMake, and a cross-compiler."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from native_support import documented_bare_runtime, merged, need, need_tool, run
from quantization.intx_models import quantized
from quantization.npus import chip
from speed import script
from support import ROOT, Model, weight
from torch.nn import functional as F

import etbackend
from etbackend.cli import main
from etbackend.quantization import INT16, UINT8, edges_of
from etbackend.runtime import build, native
from etbackend.sample import SampleBackend, packed

pytestmark = [pytest.mark.slow, pytest.mark.once]

CROSS = "aarch64-linux-gnu-g++"
KERNELS = ROOT / "etbackend/sample/native"
SOURCE_BUILD = Path(__file__).with_name("source_build")
UNITY = "-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"
AS_FOR_A_MICROCONTROLLER = "-DCMAKE_CXX_FLAGS=-fno-exceptions -fno-rtti"


def floats(data):
    return torch.frombuffer(bytearray(data), dtype=torch.float32)


def cmake_build(source, folder, *options, prefix=None):
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    cmake = shutil.which("cmake", path=path)
    version = re.findall(r"\d+", run(cmake, "--version"))[:2] if cmake else []
    need(list(map(int, version)) >= [3, 28], "CMake 3.28 is missing. Run `pip install cmake`.")
    prefix = prefix or build.executorch_root() / "share/cmake"
    run(cmake, "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}", *options)
    run(cmake, "--build", folder, "--parallel", os.cpu_count())


def cmake_build_on_source(source, folder, *options):
    wheel = f"-DWHEEL={build.executorch_root()}"
    cmake_build(source, folder, wheel, AS_FOR_A_MICROCONTROLLER, *options, prefix=SOURCE_BUILD)


@pytest.mark.parametrize("executorch", ["wheel", "source"])
def test_the_standalone_program_runs_with_no_python(tmp_path, executorch):
    example = ROOT / "examples/standalone"
    if executorch == "wheel":
        cmake_build(example, tmp_path, *UNITY)
    else:
        cmake_build_on_source(example, tmp_path, *UNITY, "-DCMAKE_CXX_FLAGS_RELEASE=-O0")
        assert "get_thread_count" in run("nm", "--undefined-only", tmp_path / "run_pte")
    assert script(example / "export.py", cwd=tmp_path).returncode == 0

    program = tmp_path / "run_pte"
    assert not re.search(r"libpython|libtorch|libc10", run("ldd", program))
    assert run(program, "model.pte", "input.bin", cwd=tmp_path, env={}).endswith("Float 1 10\n")
    got, want = (floats((tmp_path / f).read_bytes()) for f in ("output_0.bin", "expected.bin"))
    torch.testing.assert_close(got, want)
    with pytest.raises(AssertionError, match="must have 12288 bytes"):
        run(program, "model.pte", "expected.bin", cwd=tmp_path)
    for scheme in (UINT8, INT16):
        converts_with_the_scales_in_the_file(program, tmp_path, scheme)


def converts_with_the_scales_in_the_file(program, folder, scheme):
    model, x = torch.nn.Linear(8, 5).eval(), torch.randn(3, 8)
    options = {"calibration": [(x / 2,)], "integer_io": True, "goal": None}  # Some of x saturates.
    integers = etbackend.quantize(model, (x,), chip("linear", schemes=scheme), **options)
    etbackend.save(etbackend.lower(integers, partitioner=SamplePartitioner()), folder / "ints.pte")
    (given,), (returned,) = vars(edges_of(integers)).values()
    want = returned.dequantize(integers.module()(given.quantize(x))).flatten()
    for data in (x, given.quantize(x)):
        data.numpy().tofile(folder / "x.bin")
        printed = run(program, "ints.pte", "x.bin", cwd=folder)
        got = floats((folder / "output_0.float.bin").read_bytes())
        torch.testing.assert_close(got, want, rtol=0, atol=1.01 * float(returned.scale))
        assert printed.endswith(f", at {got.argmax()}\n")
    with pytest.raises(AssertionError, match="or 96 in float32"):
        run(program, "ints.pte", "expected.bin", cwd=folder)


def test_the_sdk_follows_a_source_tree_and_needs_no_flatbuffers(tmp_path):
    (tmp_path / "executorch").mkdir()
    shutil.copy(SOURCE_BUILD / "executorch-config.cmake", tmp_path / "executorch/CMakeLists.txt")
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.28)
        project(firmware CXX)
        add_subdirectory(executorch)
        add_subdirectory("{native.SDK}" sdk)
        add_library(backend OBJECT {documented_bare_runtime(tmp_path).name})
        target_link_libraries(backend PRIVATE etbackend::sdk)
    """)
    options = "-DCMAKE_DISABLE_FIND_PACKAGE_executorch=ON", "-DFLATBUFFERS_INCLUDE=OFF"
    cmake_build_on_source(tmp_path, tmp_path / "build", *options)
    assert list(tmp_path.glob("build/**/bare.cpp.o"))
    with open(tmp_path / "CMakeLists.txt", "a") as file:
        file.write(
            "add_library(user SHARED bare.cpp)\ntarget_link_libraries(user etbackend::loader)"
        )
    with pytest.raises(AssertionError, match="apt install flatbuffers-compiler"):
        cmake_build_on_source(tmp_path, tmp_path / "build", *options)


def test_the_sources_compile_for_aarch64_and_its_loops_match_pytorch(tmp_path, monkeypatch):
    need_tool(CROSS, "g++-aarch64-linux-gnu")
    need_tool("qemu-aarch64", "qemu-user")
    monkeypatch.setenv("CXX", CROSS)
    sources = [KERNELS / "simd.cpp", Path(__file__).with_name("run_loops.cpp")]
    sources += merged([s for s in SampleBackend.native_sources if s.name != "simd.cpp"], tmp_path)
    objects = build.compile_objects(sources, tmp_path, native.OPTIONS, [native.SDK, KERNELS])
    # The wheel's libraries are for this machine, so only the loops can be linked and run.
    run(CROSS, "-static", *objects[:2], "-o", tmp_path / "loops")
    command = ["qemu-aarch64", tmp_path / "loops"]
    name, width = run(*command).split()
    assert name == "neon"

    torch.manual_seed(0)
    rows, columns, depth = 17, 401, 803
    a, b = torch.randn(rows, depth), torch.randn(depth, columns) / 10
    bias, residual = torch.randn(columns), torch.randn(rows, columns)
    panels = F.pad(b, (0, -columns % int(width))).view(depth, -1, int(width)).transpose(0, 1)
    given, packed_products, x = [a, panels, bias, residual], [], a[:, :800]
    for bits in (4, 8):
        layer = quantized(torch.nn.Linear(800, columns, bias=False), bits, 8, dynamic=True)
        weight = layer.weight
        given += map(packed._in_panels, (packed._words(weight.qdata, bits, 8), weight.scale))
        packed_products += [x @ weight.dequantize().T, layer(x)]
    command += map(str, (rows, columns, depth))
    data = b"".join(tensor.contiguous().numpy().tobytes() for tensor in given)
    got = floats(subprocess.check_output(command, input=data))
    c = a @ b + bias + residual
    want = [c.relu(), F.gelu(c), F.gelu(c, approximate="tanh"), F.silu(c), c.sigmoid(), c.tanh()]
    want += [residual.softmax(1), F.layer_norm(residual, (columns,), bias, bias), *packed_products]
    torch.testing.assert_close(got, torch.stack(want).flatten(), atol=1e-4, rtol=1e-4)


def test_a_new_project_passes_on_its_own_runtime_and_builds_with_cmake(tmp_path):
    folder = tmp_path / "my chip's"
    assert main(["new", str(folder), "--native"]) == 0
    assert "20 passed" in script("-m", "pytest", cwd=folder).stdout
    cmake_build(folder, tmp_path / "wheel", f"-DETBACKEND_SDK={native.SDK}")
    cmake_build_on_source(folder, tmp_path / "source", f"-DETBACKEND_SDK={native.SDK}")
    assert len(list(tmp_path.glob("*/CMakeFiles/**/runtime.cpp.o"))) == 2


def test_the_documented_runtime_reuses_the_loader(tmp_path, monkeypatch):
    page = (ROOT / "docs/native-runtime.md").read_text()
    (tmp_path / "runtime.cpp").write_text(re.search(r"(?s)\n```cpp\n(.*?)```", page)[1])
    monkeypatch.setenv("ETBACKEND_CACHE", str(tmp_path / "cache"))

    class Documented(SampleBackend):
        id = "Negator"
        native_sources = (*merged(native.LOADER, tmp_path), tmp_path / "runtime.cpp")

    model, x = Model(lambda m, x: (-x).sin() * m.w, w=weight(3)), torch.randn(2, 3)
    lowered = etbackend.lower(model, (x,), etbackend.AutoTagPartitioner(Documented()))
    etbackend.runtime.register(Documented(), native=True)
    torch.testing.assert_close(etbackend.runtime.load(lowered.to_executorch().buffer)(x), model(x))
