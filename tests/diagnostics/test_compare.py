import functools
import itertools
import json

import pytest
import torch
from executorch.exir.pass_base import ExportPass
from speed import script
from support import ROOT, Model, edge, weight
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError, serialization
from etbackend._compat import exir
from etbackend.backend import Node
from etbackend.sample import SampleBackend

pytestmark = pytest.mark.slow

X = torch.randn(2, 4, generator=torch.Generator().manual_seed(0))


class Buggy(SampleBackend):
    """The sample backend with one planted bug."""

    def __init__(self, bug=""):
        super().__init__(owns_state=True)
        self.bug = bug

    def compile(self, graph):
        for value in graph.constants if self.bug == "transposed" else ():
            if value.shape == (4, 4):
                object.__setattr__(value, "data", value.data.t().contiguous())
        swaps = {"operator": "aten.sigmoid.default", "nan": "aten.log.default"}
        for node in (part for n in graph.nodes for part in n.parts or (n,)):
            if node.op == "aten.tanh.default" and self.bug in swaps:
                assert isinstance(node, Node)
                object.__setattr__(node, "op", swaps[self.bug])
        return serialization.write(graph) + (b"F" if self.bug == "forgetful" else b"-")

    def load(self, blob, weights):
        fresh = functools.partial(super().load, blob[:-1], weights)
        return (lambda *xs: fresh()(*xs)) if blob[-1:] == b"F" else fresh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.square, self.last = nn.Linear(4, 6), nn.Linear(4, 4), nn.Linear(6, 4)

    def forward(self, x):
        x = self.last(self.first(x).abs()).sin()
        x = self.square(x * 2 + 1).neg()
        x = torch.tanh(x - 3)
        return x.exp() * 2


def compare(model, bug, calls=(X,), **options):
    first = calls if isinstance(calls, tuple) else calls[0]
    lowered = etbackend.lower(model, first, AutoTagPartitioner(Buggy(bug), exclude=["sin"]))
    return etbackend.compare(model, lowered, calls, **options)


def test_a_static_model_is_not_blamed_on_dynamic_shapes():
    class WrongOnlyWhole(SampleBackend):
        id = "Buggy"

        def load(self, blob, weights):
            run = super().load(blob, weights)
            error = next(loads) < 2  # The program, and the program with its values as outputs.
            return lambda *inputs: [x + error for x in run(*inputs)]

    model, loads = Model(lambda m, x: x.sin().cos().exp()), itertools.count()
    lowered = etbackend.lower(model, (X,), AutoTagPartitioner(WrongOnlyWhole()))
    comparison = etbackend.compare(model, lowered, (X,))
    assert not comparison and not comparison.culprit.is_dynamic
    assert "No smaller program shows it" in str(comparison)


def test_the_instance_that_compiled_is_run_unless_the_user_registered_one():
    class Offset(Buggy):
        id = "Buggy"

        def load(self, blob, weights):
            return lambda x: -x + len(self.bug)

    def matches(bug):
        lowered = etbackend.lower(model, (X,), AutoTagPartitioner(Offset(bug)))
        return etbackend.compare(model, lowered, (X,), narrow=False).matches

    model = Model(lambda m, x: -x)
    assert [matches(bug) for bug in ("", "off", "")] == [True, False, True]
    etbackend.runtime.register(Offset("off"))
    assert not matches("")


def test_a_right_backend_matches():
    comparison = compare(Net(), "")
    assert comparison and comparison.error < 1e-6 and str(comparison).startswith("Matches")
    with pytest.raises(EtBackendError, match="nothing to save"):
        comparison.save_repro("unused")


@pytest.mark.parametrize(
    ("bug", "op", "line"),
    [
        ("operator", "aten.tanh.default", "torch.tanh(x - 3)"),
        ("nan", "aten.tanh.default", "torch.tanh(x - 3)"),
        ("transposed", "aten.linear.default", "self.square(x * 2 + 1)"),
    ],
)
@pytest.mark.once
def test_a_planted_bug_is_narrowed_to_its_operator(bug, op, line):
    comparison = compare(Net(), bug)
    (suspect,) = comparison.culprit.operators
    assert not comparison and comparison.culprit.delegate == 1
    assert suspect.op == op and line in suspect.source and "test_compare.py" in suspect.source
    assert ("it is nan" in str(comparison)) == (bug == "nan")
    assert json.loads(comparison.to_json())["culprit"]["operators"][0]["op"] == op


def test_state_that_goes_wrong_on_the_second_call():
    def count(m, x):
        m.total.add_(x.abs().exp())
        return (m.total * m.w).neg().cos()

    model = Model(count, total=nn.Buffer(torch.ones(2, 4)), w=weight(4))
    comparison = compare(model, "forgetful", [(X,), (X,), (X,)])
    culprit = comparison.culprit
    assert (comparison.mismatches[0].call, culprit.call, culprit.state) == (1, 1, ("total",))
    assert [suspect.op for suspect in culprit.operators] == ["aten.add.Tensor", "aten.mul.Tensor"]
    assert torch.equal(model.total, torch.ones(2, 4))


def test_a_bug_inside_a_branch():
    model = Model(lambda m, x: torch.cond(x.sum() > 0, lambda v: v.tanh() * 2, torch.neg, (x,)))
    culprit = compare(model, "operator", (X.abs(),)).culprit
    assert [suspect.op for suspect in culprit.operators] == ["aten.tanh.default"]


def test_a_wrong_pass_is_not_blamed_on_the_backend():
    class Swap(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            return super().call_operator(exir.edge_ops.aten.cos.default, args, kwargs, meta)

    model = Model(lambda m, x: x.tanh())
    lowered = edge(model, (X,)).transform([Swap()]).to_backend(AutoTagPartitioner(Buggy()))
    comparison = etbackend.compare(model, lowered, (X,))
    assert comparison.culprit is None and "wrong in PyTorch too" in str(comparison)


@pytest.mark.once
def test_the_saved_program_fails_in_another_process(tmp_path):
    path = compare(Net(), "transposed").save_repro(tmp_path / "a 'folder'")
    assert path.read_text().count("torch.ops.aten.linear.default(") == 1
    done = script(path, "test_compare:Buggy", cwd=ROOT / "tests/diagnostics")
    assert done.returncode == 1 and "is wrong" in done.stdout, done.stderr


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_layer_that_is_two_percent_too_large(dtype):
    class Large(SampleBackend):
        id = "Buggy"

        def load(self, blob, weights):
            run = super().load(blob, weights)
            return lambda *inputs: [result * 1.02 for result in run(*inputs)]

    model, x = torch.nn.Linear(8, 16, dtype=dtype), torch.randn(4, 8, dtype=dtype)
    etbackend.runtime.register(Large())
    lowered = etbackend.lower(model, (x,), etbackend.AutoTagPartitioner(Large()))
    result = etbackend.compare(model, lowered, (x,))
    assert not result and "too large" in str(result) and "aten.linear" in str(result)
