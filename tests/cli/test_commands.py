import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from support import python

import etbackend
from etbackend._loading import find
from etbackend.cli import main
from etbackend.sample import SampleBackend

pytestmark = pytest.mark.once

SUBJECTS = Path(__file__).with_name("cli_subjects.py")
NET = f"{SUBJECTS}:net"
XNNPACK = "executorch.backends.xnnpack.partition.xnnpack_partitioner:XnnpackPartitioner"


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    """Run a command in an empty folder, and return its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda *argv: (main(argv), *capfd.readouterr())


def answer(run, *argv, status=0):
    got, out, err = run(*argv, "--json")
    assert got == status, err
    return json.loads(out)


def test_help_imports_no_torch():
    done = python("-X", "importtime", "-m", "etbackend", "compare", "--help")
    assert "--repro" in done.stdout
    assert "etbackend.cli" in done.stderr
    assert "torch" not in done.stderr


def test_lower_can_keep_zero_state_and_leave_constants_unfolded(run):
    def lower(*flags):
        model = NET.replace(":net", ":cached")
        return answer(
            run, "lower", model, "-b", "sample", "--exclude", "exp", "-o", "m.pte", *flags
        )

    plain, asked = lower(), lower("--keep-zero-state", "--no-fold")
    assert asked["files"]["m.pte"] > 65536 > plain["files"]["m.pte"]
    assert asked["host_operators"] == plain["host_operators"] + 1


def test_one_command_takes_a_pt2_to_a_legalized_xnnpack_program(run):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x = torch.randn(1, 32, 16)
    torch.export.save(torch.export.export(layer, (x,)), "layer.pt2")
    forecast = answer(run, "explain", "layer.pt2", "-b", "xnnpack")["methods"][0]["with_legalize"]
    data = answer(run, "lower", "layer.pt2", "-b", "xnnpack", "--legalize", "-o", "layer.pte")
    assert forecast == {"delegates": 1, "host_operators": 0} == {key: data[key] for key in forecast}
    torch.testing.assert_close(etbackend.runtime.load("layer.pte")(x), layer(x))


def test_lower_writes_a_program_that_runs_and_inspect_reads_it(run):
    model, args = find(NET)()
    torch.export.save(torch.export.export(model, args), "net.pt2")
    outputs = "-o", "a b.pte", "--data-path", "a.ptd"
    data = answer(run, "lower", "net.pt2", "-b", "sample", "--exclude", "sin", *outputs)
    assert (data["delegates"], data["host_operators"]) == (2, 1)
    assert data["files"] == {name: Path(name).stat().st_size for name in ("a b.pte", "a.ptd")}
    etbackend.runtime.register(SampleBackend())
    program = etbackend.runtime.load("a b.pte", data_path="a.ptd")
    torch.testing.assert_close(program(*args), model(*args))

    (method,) = answer(run, "inspect", "a b.pte")["methods"]
    assert [delegate["backend"] for delegate in method["delegates"]] == ["SampleBackend"] * 2
    assert answer(run, "compare", "net.pt2", "-b", "sample")["matches"]


def test_explain_gives_text_and_a_page(run):
    status, out, _ = run("explain", NET, "-b", "sample", "--exclude", "sin,tanh", "--html", "p")
    assert status == 0
    assert "it is excluded" in out
    assert "aten.tanh.default" in Path("p").read_text()


def test_the_passes_can_be_dumped(run):
    assert run("explain", NET, "-b", "sample", "--dump-passes", "passes")[0] == 0
    assert "aten.linear" in next(Path("passes").glob("*-convert_to_edge.txt")).read_text()


def test_backends_apply_in_order_and_may_be_stock_partitioners(run):
    (method,) = answer(run, "explain", NET, "-b", XNNPACK, "-b", "sample")["methods"]
    assert method["delegates"][0]["backend"] == "XnnpackBackend"


def test_what_a_model_prints_stays_out_of_the_json(run):
    status, out, err = run("explain", f"{SUBJECTS}:chatty", "-b", "sample", "--json")
    assert (status, list(json.loads(out))) == (0, ["methods"])
    assert "from Python" in err
    assert "from C" in err


@pytest.mark.parametrize(
    "argv",
    [
        [f"{SUBJECTS}:with_keywords"],
        [f"{SUBJECTS}:two_methods", "--method", "encode"],
        [f"{SUBJECTS}:shared_keywords", "--method", "encode"],
    ],
)
def test_compare_takes_keywords_and_methods(run, argv):
    data = answer(run, "compare", *argv, "-b", "sample", "--calls", "3")
    assert (data["matches"], data["calls"]) == (True, 3)


def test_compare_names_a_wrong_operator_and_writes_a_repro(run):
    backend = f"{SUBJECTS}:CliWrongTanh"
    data = answer(run, "compare", NET, "-b", backend, "--repro", "bug", status=1)
    assert [suspect["op"] for suspect in data["culprit"]["operators"]] == ["aten.tanh.default"]
    assert "reproduce" in runpy.run_path(data["repro"])


@pytest.mark.slow
def test_check_fails_a_wrong_backend(run):
    cases = "stray_attribute", "tanh_f32_single_dim"
    data = answer(run, "check", f"{SUBJECTS}:CliWrongTanh", *cases, "--suite", "all", status=1)
    assert [result["fault"] for result in data["results"]] == [None, "mismatch"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["inspect", "absent.pte"], "There is no file"),
        (["inspect", "junk.pt2"], ".pte"),
        (["explain", "absent.pt2", "-b", "sample"], "There is no file"),
        (["explain", "junk.pt2", "-b", "sample"], "Cannot load"),
        (["explain", "model.onnx", "-b", "sample"], "is not a model"),
        (["explain", f"{SUBJECTS}:bare", "-b", "sample"], "Return (model, args)"),
        (["explain", f"{SUBJECTS}:broken", "-b", "sample"], "ValueError: no weights"),
        (["explain", NET, "-b", "sampel"], "Did you mean 'sample'"),
        (["explain", NET, "-b", "sample", "--exclude", "sine"], "no operator 'sine'"),
        (["explain", NET, "-b", XNNPACK, "--exclude", "sin"], "cannot be told to exclude"),
        (["explain", NET, "-b", f"{SUBJECTS}:CliRaising"], "cli_subjects.py:"),
        (["lower", NET, "-b", "sample", "-o", "absent/a.pte"], "Cannot write"),
        (["lower", "junk.pt2", "-b", "sample", "-o", "junk.pt2"], "the model itself"),
        (["compare", NET, "-b", "sample", "--calls", "0"], "--calls"),
        (["compare", NET, "-b", "sample", "--tolerance", "nan"], "--tolerance"),
        (["compare", NET, "-b", "sample", "--method", "decode"], "no method 'decode'"),
        (["compare", NET, "-b", XNNPACK, "--native"], "no etbackend.Backend"),
        (["check", "sample", "--timeout", "-1"], "timeout"),
    ],
)
def test_a_mistake_is_one_line(run, argv, message):
    Path("junk.pt2").write_bytes(b"junk")
    status, out, err = run(*argv)
    assert (status, out, err.count("\n")) == (2, "", 1), err
    assert message in err


@pytest.mark.parametrize(
    "argv",
    [
        [],
        ["lower", NET],
        pytest.param(
            ["explain", f"{SUBJECTS}:unexportable", "-b", "sample"], marks=pytest.mark.slow
        ),
        pytest.param(["check", "sampel"], marks=pytest.mark.slow),
    ],
)
def test_a_mistake_is_one_line_in_a_new_process(argv):
    done = python("-m", "etbackend", *argv)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr


@pytest.mark.slow
def test_quantize_and_the_commands_that_take_its_options(run):
    subject = NET, "-b", f"{SUBJECTS}:integer_chip"
    torch.save(torch.randn(8, 4), "batch.pt")
    files = "--calibration", "batch.pt", "-o", "q.pt2", "--html", "noise.html"
    data = answer(run, "quantize", *subject, *files)
    assert data["layers"][0]["module"] == "linear" and "<svg" in Path("noise.html").read_text()
    assert data["accuracy"]["decibels"] > 20 and "<h2>Accuracy" in Path("noise.html").read_text()
    Path("measure.py").write_text("def nearness(got, want): return -(got - want).abs().max()")
    own = "--metric", "measure.py:nearness", "--goal", "-0.5", "--integer-io"
    found = answer(run, "quantize", *subject, "--calibration", "batch.pt", "-o", "m.pt2", *own)
    assert -0.5 < found["accuracy"]["figure"] < 0 and found["layers"]
    assert answer(run, "compare", "q.pt2", *subject[1:])["operators"][0]["steps"] <= 1

    given = *subject, "--calibration", f"{SUBJECTS}:samples"
    edges = answer(run, "lower", *given, "--integer-io", "-o", "m.pte")["edges"]
    assert edges["input"][0]["scale"] > 0
    status, out, _ = run("explain", *given, "--in-float", "linear")
    assert status == 0 and "'linear' was left in float" in out and "dB alone" in out
    for options, message in [
        (["--quantize"], "is empty"),
        (["--integer-io"], "--calibration"),
        (["--quantize", "--goal", "high"], "Give a number"),
        (["--quantize", "--prefer", "int7"], "Choose from"),
        (["--quantize", "--prefer", "int16"], "no operator in the scheme"),
        (["--calibration", "batch.pt", "--prefer", "liner=INT8"], "Did you mean 'linear'"),
    ]:
        status, _, err = run("explain", *subject, *options)
        assert status == 2 and message in err


def test_calibration_data_from_numpy(run, monkeypatch):
    def edges(name):
        options = "-b", f"{SUBJECTS}:integer_chip", "--integer-io", "-o", "~/m.pte"
        return answer(run, "lower", NET, "--calibration", name, *options)["edges"]

    monkeypatch.setenv("HOME", str(Path.cwd()))
    data = torch.randn(7, 4)
    torch.save(data, "data.pt")
    np.save("data.npy", data.double().numpy())
    np.savez("named.npz", x=data.numpy(), labels=np.arange(7))
    np.savez_compressed("plain.npz", *data.split(2))
    found = [edges(f"~/{name}") for name in ("data.pt", "data.npy", "named.npz", "plain.npz")]
    assert found == found[:1] * 4 and Path("m.pte").exists()


def test_lower_takes_a_cache_and_jobs_and_writes_artifacts(run):
    flags = "--cache", "cache", "--jobs", "2", "--artifacts", "out"
    command = "lower", NET, "-b", f"{SUBJECTS}:Listing", "--exclude", "sin", "-o", "m.pte", *flags
    first, second = run(*command), run(*command)
    assert (first[2].count("compiling"), second[2].count("compiling")) == (2, 0)
    assert first[:2] == second[:2] and Path("out/forward/1/listing.txt").read_text()
