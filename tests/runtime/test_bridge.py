import gc
import os
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from support import ROOT, Model, assert_runs_like, load, python, weight

import etbackend
from etbackend import AutoTagPartitioner, Backend, EtBackendError, op
from etbackend.runtime import build

X = torch.randn(2, 4)


class Scripted(Backend):
    """Takes `sin`, and runs whatever function it was given."""

    def __init__(self, function=torch.sin):
        self.function = function

    @op("sin")
    def sin(self, node): ...

    def compile(self, graph):
        return b"sin"

    def load(self, blob, weights):
        def executor(x):
            return self.function(x)

        self.loaded = weakref.ref(executor)
        return executor


@pytest.fixture(scope="module")
def sine():
    lowered = etbackend.lower(Model(lambda m, x: x.sin()), (X,), AutoTagPartitioner(Scripted()))
    return lowered.to_executorch().buffer


def test_two_backends_in_one_program():
    model = Model(lambda m, x: (x * m.w).sin() + m.w, w=weight(4))
    lowered = etbackend.lower(model, (X,), [AutoTagPartitioner(Scripted()), SamplePartitioner()])
    assert_runs_like(model, lowered, (X,), backends=[Scripted(), etbackend.sample.SampleBackend()])


def test_the_authors_exception_arrives_with_its_traceback(sine):
    def fragile(x):
        return x.sin() if x.sum() else 1 / 0

    program = load(sine, Scripted(fragile))
    with pytest.raises(ZeroDivisionError) as caught:
        program(X * 0)
    assert traceback.extract_tb(caught.tb)[-1].name == "fragile"
    torch.testing.assert_close(program(X), X.sin())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.double(), r"returned float64\[2, 4\] as output 0"),
        (lambda x: x[:1], r"returned float32\[1, 4\]"),
        (lambda x: x.numpy(), "must return 1 tensor"),
        (lambda x: (x, x), "must return 1 tensor"),
    ],
)
def test_a_wrong_result_is_not_cast_or_broadcast(sine, function, message):
    with pytest.raises(EtBackendError, match=message):
        load(sine, Scripted(function))(X)


def test_inputs_are_checked_and_laid_out(sine):
    program = load(sine, Scripted())
    strided = torch.randn(4, 2, requires_grad=True).t()
    torch.testing.assert_close(program(strided), strided.sin())
    for args, message in [((X.double(),), r"must be float32\[2, 4\]"), ((X, X), "takes 1 input")]:
        with pytest.raises(EtBackendError, match=message):
            program(*args)
    with pytest.raises(EtBackendError, match="Did you mean 'forward'"):
        program["foward"]


def test_a_mutated_input_is_written_back():
    model, x = Model(lambda m, x: x.add_(1) * 2), X.clone()
    result = load(etbackend.lower(model, (X,), SamplePartitioner()))(x)
    torch.testing.assert_close((x, result), (X + 1, (X + 1) * 2))


def test_an_executor_goes_with_its_program(sine):
    program = load(sine, backend := Scripted())
    assert backend.loaded() is not None
    del program
    gc.collect()
    assert backend.loaded() is None


def test_separate_programs_run_side_by_side(sine):
    meeting = threading.Barrier(2, timeout=60)  # It breaks unless both are running at once.

    def meet(x):
        meeting.wait()
        return x.sin()

    programs = [load(sine, Scripted(meet)) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda program: program(X), programs))
    torch.testing.assert_close(results, [X.sin()] * 2)


def test_calls_to_one_program_take_turns(sine):
    inside = threading.Lock()

    def alone(x):
        assert inside.acquire(blocking=False)
        time.sleep(0.002)
        inside.release()
        return x.sin()

    inputs = [X + number for number in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(load(sine, Scripted(alone)), inputs))
    torch.testing.assert_close(results, [x.sin() for x in inputs])


@pytest.mark.filterwarnings("ignore:The host has no kernel")
def test_bad_programs_are_named(sine, tmp_path):
    unknown = type("NeverRegistered", (Scripted,), {})()
    lowered = etbackend.lower(Model(lambda m, x: x.sin()), (X,), AutoTagPartitioner(unknown))
    unsorted = etbackend.lower(Model(lambda m, x: x.sort()[0]), (X,))
    for source, message in [
        (lowered.to_executorch().buffer, "backend 'NeverRegistered', which is not registered"),
        (unsorted.to_executorch().buffer, "no kernel for aten::sort.values"),
        (sine[:-2], "truncated or corrupt"),
        (sine[:100], "truncated or corrupt"),
        (b"not a program", "is not a .pte file"),
        (tmp_path / "absent.pte", "Cannot read"),
    ]:
        with pytest.raises(EtBackendError, match=message):
            etbackend.runtime.load(source)


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("ETBACKEND_CACHE", str(tmp_path))
    etbackend.save(etbackend.lower(torch.nn.ReLU(), (X,), SamplePartitioner()), tmp_path / "m.pte")
    with pytest.raises(EtBackendError, match="apt install g"):
        build.shared_library("bridge", [ROOT / "etbackend/runtime/bridge.cpp"])


@pytest.mark.slow
def test_threads_and_exit_with_the_stock_runtime(tmp_path):
    model = Model(lambda m, x: (x @ m.w).sin() @ m.w, w=weight(64, 64))
    x = torch.randn(64, 64) / 8
    etbackend.save(etbackend.lower(model, (x,), SamplePartitioner(["sin"])), tmp_path / "m.pte")
    torch.save((x, model(x).detach()), tmp_path / "data.pt")
    script = """if True:
        from concurrent.futures import ThreadPoolExecutor
        import torch, etbackend
        from executorch.runtime import Runtime
        etbackend.runtime.register(etbackend.sample.SampleBackend())
        x, want = torch.load("data.pt")
        shared = etbackend.runtime.load("m.pte")  # Still loaded when the interpreter exits.

        def work(number):
            program = Runtime.get().load_program("m.pte")
            method = program.load_method("forward")
            for _ in range(200):
                got = shared(x) if number % 2 else method.execute([x])[0]
                torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)

        print(len(list(ThreadPoolExecutor(6).map(work, range(6)))))
    """
    environment = {**os.environ, "PYTHONPATH": ""}
    done = python("-c", script, cwd=tmp_path, env=environment, timeout=300)
    assert (done.returncode, done.stdout.strip()) == (0, "6"), done.stderr
