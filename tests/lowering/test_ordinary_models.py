"""Models that people really have either run, or are refused with a remedy that helps."""

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from support import ROUTES, Model, assert_runs_like, host_ops, load, lower_by, owned
from torch import nn
from torch.export import Dim
from torch.export.experimental import _export_forward_backward

import etbackend
from etbackend import EtBackendError

pytestmark = pytest.mark.slow

X = torch.randn(2, 4)


def lower(model, *args, **options):
    return etbackend.lower(model, args, SamplePartitioner(), **options)


def test_complex_operators_that_the_backend_takes():
    def forward(m, x):
        return torch.stft(x, 16, 4, window=m.window, return_complex=True).abs()

    model, x = Model(forward, window=torch.hann_window(16)), torch.randn(1, 64)
    assert_runs_like(model, lower(model, x), (x,))


def test_the_larger_of_a_dynamic_size_and_a_number():
    model = Model(lambda m, x: x * max(x.shape[0], 3))
    lowered = lower(model, X, dynamic_shapes=(({0: Dim("n", max=8)},),))
    assert_runs_like(model, lowered, (X,), (torch.randn(7, 4),))


def test_numbers_and_strides_that_to_edge_would_spoil():
    def forward(m, x):
        window = (x * 2)[:, 1:].as_strided((2, 2, 2), (4, 1, 1))
        steps = (torch.arange(64) * 0.3 + x[0, :1] * 0).half() // 0.3
        return steps, (x / 1000).half() * 1e5, x.double() * 1e-60 * 1e60, window + 1

    assert_runs_like(model := Model(forward), lower(model, X), (X,), tolerance=2e-3)


@pytest.mark.parametrize("route", ROUTES)
def test_a_cache_is_read_before_a_custom_operator_overwrites_it(route):
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401

    def forward(m, x):
        past = m.cache * 2
        torch.ops.llama.update_cache(x, m.cache, 0)
        return past, m.cache + x

    model, x = Model(forward, cache=nn.Buffer(torch.ones(1, 2, 1, 2))), torch.randn(1, 1, 1, 2)
    assert_runs_like(model, lower_by(route, model, (x,), SamplePartitioner()), (x,), (x * 2,))


def test_a_training_graph_returns_its_loss_and_keeps_its_weights_trainable():
    model = Model(lambda m, x: m.layer(x).square().mean(), layer=nn.Linear(4, 3))
    joint = _export_forward_backward(torch.export.export(model, (X,)))
    lowered = etbackend.lower(joint, None, SamplePartitioner())
    assert not any("layer" in name for names in owned(lowered) for name in names)
    program, loss = load(lowered), model(X)
    torch.testing.assert_close(program(X), loss.detach())
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    wanted = [loss, *gradients, *model.parameters()]
    torch.testing.assert_close(list(program["forward"].execute([X])), wanted)


def test_a_string_argument_is_built_in_and_checked():
    model = Model(lambda m, x, mode: x * 2 if mode == "double" else x)
    program = load(lower(model, X, "double"))
    torch.testing.assert_close(program(X, "double"), X * 2)
    with pytest.raises(EtBackendError, match="must be 'double', not 'other'"):
        program(X, "other")


def test_a_named_result_of_torch_is_a_tuple():
    lowered = lower(model := Model(lambda m, x: x.max(1)), X)
    assert not host_ops(lowered)
    assert_runs_like(model, lowered, (X,))


@pytest.mark.parametrize("length", [Dim("length", max=8), Dim.AUTO])
def test_a_dynamic_length_for_an_lstm(length):
    model = Model(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(4, 2))
    with pytest.raises(EtBackendError, match=r"unrolls an LSTM|must be 3, not 2"):
        load(lower(model, torch.randn(3, 4), dynamic_shapes=(({0: length},),)))(X)


@pytest.mark.parametrize(
    ("model", "x", "remedy"),
    [
        (nn.Linear(4, 2, device="meta"), X, "assign=True"),
        (nn.Linear(4, 2, device="meta"), X.to("meta"), "assign=True"),
        (nn.ReLU(), X.to_sparse(), "to_dense"),
        (nn.LazyLinear(2), X, "Call the model once"),
    ],
)
def test_tensors_without_dense_values(model, x, remedy):
    with pytest.raises(EtBackendError, match=remedy):
        lower(model, x)


@pytest.mark.once
def test_transformers_defaults_get_the_option_that_works(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    tokens = torch.tensor([[1, 2, 3]])

    def mixtral(use_cache, **options):
        config = transformers.MixtralConfig(**sizes, **heads, use_cache=use_cache)
        return transformers.AutoModelForCausalLM.from_config(config, **options).eval()

    with pytest.raises(EtBackendError, match="use_cache=False"):
        lower(mixtral(True, experts_implementation="batched_mm"), tokens)
    with pytest.raises(EtBackendError, match='experts_implementation="batched_mm"'):
        etbackend.save(lower(mixtral(False), tokens), tmp_path / "model.pte")
    model = mixtral(False, experts_implementation="batched_mm")
    assert_runs_like(model, lower(model, tokens), (tokens,))
