import gc
import io
import os
import weakref

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from speed import script
from support import (
    ROOT,
    Model,
    assert_runs_like,
    delegated_ops,
    delegates,
    host_ops,
    load,
    owned,
    python,
    weight,
)
from torch import nn
from torch.nn import functional as F

import etbackend
from etbackend import EtBackendError

X = torch.randn(2, 4)
Q = torch.ops.quantized_decomposed
GRID = (0.05, 0, -128, 127, torch.int8)


def lower(model, *exclude, **options):
    return etbackend.lower(model, (X,), SamplePartitioner(exclude, **options))


def test_the_model_is_unchanged_and_tensors_keep_their_names():
    terms, tied = {"the.big gain": torch.randn(4)}, weight(4)
    model = Model(lambda m, x: x * m.terms["the.big gain"] + m.y * x + m.b, a=tied, b=tied)
    model.terms, model.y = terms, torch.randn(4)
    before = dict(vars(model))
    assert owned(lower(model)) == [["a", "terms.the_big gain", "y"]]
    assert vars(model) == before and not list(model.buffers()) and not model._forward_hooks


def test_register_stray_tensors():
    model = Model(None, y=torch.ones(1), inner=Model(None, z=torch.ones(2), n=3, w=weight(1)))
    assert etbackend.register_stray_tensors(model) == ["y", "inner.z"]
    assert list(dict(model.named_buffers())) == ["y", "inner.z"]
    assert list(model.state_dict()) == ["inner.w"] and not etbackend.register_stray_tensors(model)


def test_a_program_and_keyword_inputs():
    class Scaled(nn.Linear):
        def forward(self, input, *, gain, shift):
            return {"out": super().forward(input) * gain - shift}

    model, kwargs = Scaled(4, 4), {"gain": X + 1, "shift": X}
    program = torch.export.export(model, (X,), kwargs)
    for lowered in (
        etbackend.lower(program, partitioner=SamplePartitioner()),
        etbackend.lower(model, (X,), SamplePartitioner(), kwargs=kwargs),
    ):
        torch.testing.assert_close(load(lowered)(X, shift=X, gain=X + 1), model(X, **kwargs))
    torch.testing.assert_close(program.module()(X, **kwargs), model(X, **kwargs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.ReLU(), X), r"write \(x,\) rather than x"),
        ((nn.ReLU(), (X,), SamplePartitioner), "is not a partitioner"),
        ((nn.ReLU(), {"input": X}), "as `kwargs`"),
        ((torch.relu, (X,)), "Give an nn.Module"),
        ((nn.Linear(3, 3), (X,)), "torch.export cannot trace Linear.forward"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(EtBackendError, match=message):
        etbackend.lower(*arguments)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("normed", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
def test_a_normed_weight_reaches_the_backend_as_a_constant(normed):
    model = Model(lambda m, x: m.layer(x) @ m.w.t(), layer=normed(nn.Linear(4, 4)), w=weight(3, 4))
    lowered = lower(model)
    assert delegated_ops(lowered) == [["aten.linear.default", "aten.matmul.default"]]
    assert len(owned(lowered)[0]) == 3 and "w_folded" in owned(lowered)[0]
    assert_runs_like(model, lowered, (X,))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x @ m.w + x @ m.w.t(),
        lambda m, x: x @ (m.w * 2) + x @ m.w.exp(),
        lambda m, x: x @ m.w.repeat(1, 8),
    ],
    ids=["would untie", "would double", "would grow"],
)
def test_folding_never_costs_space(forward):
    lowered = lower(model := Model(forward, w=weight(4, 4)))
    assert [name for name in owned(lowered)[0] if name.startswith("w")] == ["w"]
    assert_runs_like(model, lowered, (X,))


def test_folding_counts_every_method():
    w = weight(4, 4)
    models = {"a": Model(lambda m, x: x @ m.w, w=w), "b": Model(lambda m, x: x @ m.w.t(), w=w)}
    assert owned(etbackend.lower(models, (X,), SamplePartitioner()), "b") == [["w"]]


def test_an_operator_that_nobody_can_run_gets_a_remedy():
    model = Model(lambda m, x: m.norm(x), norm=nn.BatchNorm1d(4)).train()
    with pytest.raises(EtBackendError, match=r"batch_norm.*Delegate it, avoid it"):
        lower(model).to_executorch()


def test_examples_that_are_one_tensor_or_transposed():
    model, x = Model(lambda m, a, b: a.sin() * 2 - b), X.t()
    lowered = etbackend.lower(model, (x, x), SamplePartitioner(["sin"]))
    assert_runs_like(model, lowered, (x, x + 1))


def test_an_unread_tensor_is_not_in_the_file():
    model = Model(lambda m, x: x.sin(), spare=nn.Buffer(torch.randn(64)))
    assert model.spare.numpy().tobytes() not in lower(model).to_executorch().buffer


def snap(x):
    return Q.dequantize_per_tensor(Q.quantize_per_tensor(x, *GRID), *GRID)


def test_only_integers_cross_a_cut():
    def forward(m, x):
        w = Q.dequantize_per_tensor(m.codes, 0.0371, *GRID[1:]).t()  # No sum is halfway.
        trunk = snap(F.linear(snap(x), w))
        return snap(F.linear(snap(trunk.sin()), w) + trunk)

    model = Model(forward, codes=nn.Buffer(torch.randint(-99, 99, (4, 4), dtype=torch.int8)))
    lowered = lower(model, "sin")
    first, second = (delegate.original_module for delegate in delegates(lowered))
    crossing = [*first.graph.output_node().args[0], *second.graph.find_nodes(op="placeholder")]
    assert {node.meta["val"].dtype for node in crossing} == {torch.int8}
    names = [name.split(".")[1] for name in host_ops(lowered)]
    assert names == ["dequantize_per_tensor", "sin", "quantize_per_tensor"]
    assert lowered.to_executorch().buffer.count(model.codes.numpy().tobytes()) == 1
    assert_runs_like(model, lowered, (X,))


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files in /proc")
def test_weights_live_in_one_nameless_file_for_as_long_as_the_program(tmp_path, monkeypatch):
    def spools():
        gc.collect()
        paths = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return sum(path.startswith(str(tmp_path)) for path in paths)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = Model(lambda m, x: (x @ m.a).sin() @ m.b, a=weight(4, 1 << 18), b=weight(1 << 18, 4))
    lowered, alive = lower(model, "sin"), weakref.ref(model.a)
    lowered.to_executorch()
    assert spools() == 1 and not [path for path in tmp_path.iterdir() if path.is_file()]
    del lowered, model
    assert spools() == 0 and alive() is None


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_while_lowering(monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **options: io.FileIO("/dev/full", "r+"))
    with pytest.raises(EtBackendError, match=r"No space left.*TMPDIR"):
        lower(Model(lambda m, x: x @ m.w, w=weight(4, 1 << 18)))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_only(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr("etbackend._progress._DELAY", 0)
    lower(nn.Linear(4, 4))
    assert ("etbackend.lower: " in stream.getvalue()) == bool(stream.getvalue()) == is_terminal


@pytest.mark.slow
@pytest.mark.once
def test_the_same_model_gives_the_same_bytes(tmp_path):
    code = """if True:
        import hashlib, etbackend
        from etbackend.partitioners import SamplePartitioner
        from random_models import RandomModel
        from support import ROUTES, lower_by
        for seed in range(3, 6):
            model = RandomModel(seed, everywhere=True)
            partitioner = SamplePartitioner(["sin", "tanh", "cos"])
            lowered = lower_by(ROUTES[seed % 3], model, model.calls[0], partitioner)
            print(hashlib.sha256(lowered.to_executorch().buffer).hexdigest())
    """
    (tmp_path / "digests.py").write_text(code)
    environment = {**os.environ, "PYTHONHASHSEED": "1", "PYTHONPATH": str(ROOT / "tests")}
    first, second = (
        python(tmp_path / "digests.py", env=environment),
        script(tmp_path / "digests.py"),
    )
    assert len(first.stdout.split()) == 3 and first.stdout == second.stdout, first.stderr
