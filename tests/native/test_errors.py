"""What is wrong with a blob, a file or an input reaches the caller as a readable error."""

from dataclasses import replace

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.runtime import Runtime
from native_models import MODELS
from support import Model, weight
from torch import nn

import etbackend
from etbackend import EtBackendError, serialization
from etbackend.sample import SampleBackend
from etbackend.serialization import format

pytestmark = pytest.mark.slow

X = torch.randn(2, 4)


def lower_with(compile, function=lambda m, x: x.cumsum(1) @ m.w):
    class Tampering(SampleBackend):
        id = "SampleBackend"

        def compile(self, graph):
            return compile(graph)

    model = Model(function, w=weight(4, 3))
    lowered = etbackend.lower(model, (X,), etbackend.AutoTagPartitioner(Tampering()))
    return lowered.to_executorch().buffer


def with_first_node(change):
    return lambda g: serialization.write(replace(g, nodes=(change(g.nodes[0]), *g.nodes[1:])))


def with_arguments(**arguments):
    return with_first_node(lambda node: replace(node, args={**node.args, **arguments}))


def flipped(graph):
    blob = bytearray(serialization.write(graph))
    blob[len(blob) // 2] ^= 1
    return blob


def newer(graph):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(format, "FIRST_VERSION", format.VERSION + 1)
        return serialization.write(graph)


def with_longer_weight(graph):
    object.__setattr__(graph.constants[0], "shape", (4, 4))
    return serialization.write(graph)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("compile", "message"),
    [
        (flipped, "checksum does not match"),
        (lambda graph: serialization.write(graph)[:-9], "checksum does not match"),
        (lambda graph: b"ab", "checksum does not match"),
        (lambda graph: b"somebody else's bytes", "not written by etbackend.serialization"),
        (newer, "format version 4, .* Upgrade etbackend"),
        (lambda g: serialization.write(replace(g, nodes=g.nodes[::-1])), "before it is defined"),
        (with_longer_weight, "Cannot load 'w'. The weight .* has 48 bytes"),
        (with_first_node(lambda node: replace(node, op="aten.mystery.default")), "aten.mystery"),
    ],
)
def test_both_runtimes_refuse_a_bad_blob_at_load(compile, message, native):
    pte = lower_with(compile)
    etbackend.runtime.register(SampleBackend(), native=native)
    with pytest.raises(EtBackendError, match=message):
        etbackend.runtime.load(pte)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(("compile", "code"), [(newer, "30"), (flipped, "23")])
def test_only_a_newer_blob_gives_the_compatibility_code(compile, code, native):
    pte = lower_with(compile)
    etbackend.runtime.register(SampleBackend(), native=native)
    with pytest.raises(RuntimeError, match=f"0x:?{code}"):
        Runtime.get().load_program(pte).load_method("forward")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dim": "one"}, "'dim' must be a real number"),
        ({"dim": 1.0}, "'dim' must be an integer"),
        ({"dim": 2}, "'dim' cannot be 2"),
        ({"self": [1]}, "'self' must be"),
        ({"largest": "yes"}, "'largest' must be a real number"),
        ({"extra": 1}, "it takes 5 arguments"),
    ],
)
def test_a_wrong_type_never_reaches_a_kernel_in_the_registry(arguments, message):
    pte = lower_with(with_arguments(**arguments), lambda m, x: x.topk(2, 1).values)
    with pytest.raises(EtBackendError, match=f"cannot load aten.topk.default .*{message}"):
        etbackend.runtime.load(pte)


@pytest.mark.parametrize("native", [True, False])
def test_a_damaged_size_is_refused_before_it_is_allocated(native):
    pte = lower_with(with_arguments(size=[1 << 30, 2, 4]), lambda m, x: x.expand(3, 2, 4) + 1)
    etbackend.runtime.register(SampleBackend(), native=native)
    with pytest.raises(EtBackendError, match=r"expand_copy.* failed at .*\[1073741824, 2, 4\]"):
        etbackend.runtime.load(pte)(X)


@pytest.mark.parametrize("native", [True, False])
def test_the_memory_limit_can_be_set(native, monkeypatch):
    pte = lower_with(serialization.write, lambda m, x: x.repeat(1, 1000).sum(1))
    etbackend.runtime.register(SampleBackend(), native=native)
    monkeypatch.setenv("ETBACKEND_MEMORY_LIMIT", "30000")
    with pytest.raises(EtBackendError, match=r"needs 32\d+ bytes or more, and its limit is 30000"):
        etbackend.runtime.load(pte)(X)
    monkeypatch.setenv("ETBACKEND_MEMORY_LIMIT", "40000")
    torch.testing.assert_close(
        etbackend.runtime.load(pte)(X), X.sum(1) * 1000, rtol=1e-4, atol=0.01
    )


def test_an_operator_with_no_kernel_is_named_at_load():
    def forward(m, x):
        return x.to(torch.float8_e4m3fn).sort().values.float()

    pte = lower_with(serialization.write, forward)
    with pytest.raises(EtBackendError, match=r"(?s)aten.sort.default .*no.* kernel.*exclude="):
        etbackend.runtime.load(pte)


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (lambda x, n: x.long() % n, 0, "divides an integer by zero"),
        (lambda x, n: x.long() // n, 0, "divides an integer by zero"),
        (lambda x, n: x.gather(1, n), 4, "index 4 is out of range"),
        (lambda x, n: x.scatter(1, n, x), -1, "index -1 is out of range"),
        (lambda x, n: x.scatter_reduce(0, n, x, "amax"), 2, "index 2 is out of range"),
        (
            lambda x, n: torch.ops.aten.max_pool2d_with_indices_backward(
                x[None], x[None], [1, 1], [1, 1], [0, 0], [1, 1], False, n[None]
            ),
            8,
            "index 8 is out of range",
        ),
    ],
)
def test_a_bad_integer_is_an_error(function, bad, message):
    good = torch.ones(2, 4, dtype=torch.long)
    lowered = etbackend.lower(Model(lambda m, *a: function(*a)), (X, good), SamplePartitioner())
    program = etbackend.runtime.load(lowered.to_executorch().buffer)
    with pytest.raises(EtBackendError, match=message):
        program(X, good * bad)
    torch.testing.assert_close(program(X, good), function(X, good))


def test_weights_come_from_a_ptd_and_a_missing_one_is_named(tmp_path):
    model, pte, ptd = nn.Linear(4, 3), tmp_path / "model.pte", tmp_path / "model.ptd"
    etbackend.save(etbackend.lower(model, (X,), SamplePartitioner()), pte, data_path=ptd)
    torch.testing.assert_close(etbackend.runtime.load(pte, data_path=ptd)(X), model(X))
    with pytest.raises(EtBackendError, match=r"Cannot load '(weight|bias)'.*\.ptd"):
        etbackend.runtime.load(pte)


def test_a_bad_index_is_an_error_that_leaves_the_state_alone():
    def forward(m, ids, picks):
        m.calls.add_(1)
        return m.table(ids).index_select(1, picks) + m.calls

    model = Model(forward, table=nn.Embedding(5, 3), calls=nn.Buffer(torch.zeros(1)))
    good, bad = (torch.tensor([1, 2]), torch.tensor([0, 2])), torch.tensor([1, 5])
    lowered = etbackend.lower(model, good, SamplePartitioner(own_state=True))
    program = etbackend.runtime.load(lowered.to_executorch().buffer)
    with pytest.raises(EtBackendError, match=r"at 'table/.*index 5 .* 5 rows of 'table.weight'"):
        program(bad, good[1])
    with pytest.raises(EtBackendError, match=r"index_select.* failed at .*out of range"):
        program(good[0], bad)
    torch.testing.assert_close(program(*good), model(*good))


def test_a_cache_that_is_written_in_place_is_put_back_when_a_call_fails():
    def forward(m, x, places, ids):
        m.cache[:, places] = x
        return m.cache.sum(0) + m.table(ids).sum()

    model = Model(forward, table=nn.Embedding(5, 3), cache=nn.Buffer(torch.randn(2, 6)))
    x, places, ids = torch.randn(2, 2), torch.tensor([1, 4]), torch.tensor([0])
    lowered = etbackend.lower(model, (x, places, ids), SamplePartitioner(own_state=True))
    program = etbackend.runtime.load(lowered.to_executorch().buffer)
    with pytest.raises(EtBackendError, match="index 6 is out of range for the 6 places of 'cache'"):
        program(x, torch.tensor([0, 6]), ids)
    with pytest.raises(EtBackendError, match="index 5 is out of range"):
        program(x, torch.tensor([3, 3]), ids + 5)
    torch.testing.assert_close(program(x, places, ids), model(x, places, ids))


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("row", [-1, 21])
def test_the_padding_of_a_packed_table_cannot_be_looked_up(row, native):
    example = MODELS["packed_weights"]()
    x, tokens = example.calls[0]
    etbackend.runtime.register(SampleBackend(), native=native)
    with pytest.raises(EtBackendError, match="out of range for the 21 rows"):
        etbackend.runtime.load(example.pte)(x, torch.full_like(tokens, row))
