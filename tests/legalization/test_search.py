"""What the search finds for chips with different operators, run in ExecuTorch's runtime."""

import io
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from legalization.chips import OTHER, Run, Twenty, chip
from support import Model, weight
from torch import nn
from torch.export import Dim

from etbackend import Unsupported, rewrite
from etbackend.rewrites import LOSSY

pytestmark = pytest.mark.slow

X, IMAGE = torch.randn(3, 8), torch.randn(1, 4, 6, 6)
MOVES = "view permute "
NO_CLAMP = MOVES + "bmm _softmax add.Tensor mul.Tensor cat.default slice.Tensor"


def does(function, **attributes):
    return Model(lambda m, *inputs: function(*inputs), **attributes)


@pytest.mark.once
@pytest.mark.parametrize(
    ("model", "operators", "becomes"),
    [
        (nn.Linear(8, 5), MOVES + "bmm add.Tensor", "bmm add"),
        (nn.Linear(8, 5), MOVES + "convolution", "convolution"),
        (nn.Linear(8, 5), MOVES + "convolution bmm add.Tensor addmm", "addmm"),
        (does(lambda x: x.mean(1)), "sum.dim_IntList mul.Tensor", "sum mul"),
        (does(lambda x: x.mean(1)), "view avg_pool2d", "avg_pool2d"),
        (nn.ReLU(), "maximum", "maximum"),
        (nn.ReLU(), "clamp.default neg minimum", "clamp"),
        (does(lambda x: x / 3), "mul.Tensor", "mul"),
        (does(lambda x: 2 - x), "mul.Tensor add.Tensor", "mul add"),
    ],
)
def test_rules_run_both_ways_and_the_cheapest_chain_wins(model, operators, becomes):
    assert Run(chip(operators), model, (X,)).whole == becomes.split()


@pytest.mark.once
@pytest.mark.parametrize(
    ("model", "operators", "becomes"),
    [
        (nn.ReLU6(), "relu mul.Tensor add.Tensor", "mul add relu mul add relu"),
        (nn.Sigmoid(), "tanh mul.Tensor add.Tensor", "mul tanh mul add"),
        (nn.Tanh(), "sigmoid mul.Scalar add.Scalar", "mul sigmoid mul add"),
    ],
)
def test_lossy_rules_run_only_by_name(model, operators, becomes):
    assert not Run(chip(operators), model, (X,)).delegates
    assert Run(chip(operators), model, (X,), lossy_rules=LOSSY).whole == becomes.split()


def activations(x):
    plain = [F.gelu, F.silu, F.mish, F.softplus, F.elu, F.celu, F.selu, F.leaky_relu, F.hardswish]
    plain += [F.relu6, F.logsigmoid, torch.abs, torch.tanh]
    plain += [lambda x: F.prelu(x, torch.tensor([0.3]))]
    return [*(f(x) for f in plain), x.softmax(1), F.normalize(x), x.var(1), x / (x * x + 1)]


def movements(x):
    pads = [F.pad(x, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "circular")]
    sizes = [F.interpolate(x, scale_factor=2.0), F.interpolate(x, (9, 4), mode="bilinear")]
    picks = [x[:, [3, 0, 0]], x[..., 1::2], x[0, 1], x.roll((1, -2), (2, 3)), x.flip(2), x.tril()]
    shuffles = [F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)]
    copies = [x[:, :1].expand(2, 3, -1, -1), x.repeat(1, 2, 1, 3), *x.chunk(2, 1), F.unfold(x, 2)]
    return [each + 1 for each in (*pads, *sizes, *picks, *shuffles, *copies)]


def layers():
    model = nn.Sequential(
        *(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.BatchNorm2d(6), nn.GroupNorm(2, 6)),
        *(nn.ZeroPad2d(1), nn.Conv2d(6, 4, 3), nn.InstanceNorm2d(4), nn.BatchNorm2d(4)),
        *(nn.AvgPool2d(3, 2, 1, True, False), nn.MaxPool2d(2, 1), nn.AdaptiveAvgPool2d((4, 3))),
        nn.PReLU(4),
        *(nn.Flatten(2), nn.Conv1d(4, 4, 3, padding=1), nn.LayerNorm(12), nn.Linear(12, 3)),
    )
    model(IMAGE * 3 + 1)  # So that the batch norms have statistics.
    return model


@pytest.mark.parametrize(
    "backend", [Twenty, pytest.param(lambda: chip(OTHER), marks=pytest.mark.once)]
)
@pytest.mark.parametrize("family", ["activations", "movements", "layers"])
def test_each_family_is_one_delegate(backend, family):
    model = layers() if family == "layers" else does(globals()[family])
    assert Run(backend(), model, (IMAGE,), (IMAGE * 30,)).whole


@pytest.mark.parametrize("backend", [Twenty, lambda: chip(OTHER), lambda: chip(NO_CLAMP)])
def test_attention_gives_zeros_for_a_wholly_masked_row(backend):
    q, mask = torch.randn(1, 2, 4, 8), torch.ones(4, 4).tril(-1).bool()
    model = does(lambda q, mask: F.scaled_dot_product_attention(q, q + 1, q * 2, mask))
    run = Run(backend(), model, (q, mask), (q * 100, ~mask))
    assert (len(run.delegates), run.host) == (1, ["where"])


@pytest.mark.once
def test_a_llama_with_padding_on_the_left_is_one_delegate():
    hf = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    config = hf.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)

    def forward(m, ids, mask):
        return m.llama(ids, mask, use_cache=False).logits

    model, mask = Model(forward, llama=hf.LlamaForCausalLM(config)), (torch.arange(6) > 1).long()
    run = Run(Twenty(), model, (torch.randint(50, (1, 6)), mask[None]), tolerance=1e-5)
    assert len(run.delegates) == 1
    assert set(run.host) <= {"_to_dim_order", "index", "bitwise_and", "where"}


@pytest.mark.once
def test_a_masked_nan_stays_masked():
    def forward(m, x, mask):
        return (x + 1).masked_fill(mask, 0).tanh(), (x + 2).tril() * 2

    x, mask = X.clone(), torch.arange(8) > 4
    x[0, 5:] = torch.tensor([math.nan, math.inf, -math.inf])
    assert len(Run(Twenty(), Model(forward), (x, mask)).delegates) == 1


@pytest.mark.once
def test_a_batch_norm_folds_away_so_that_a_pattern_matches():
    from etbackend import pattern

    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.ReLU())
    model(IMAGE * 2)
    backend = chip("sin", fused=pattern("convolution", "relu")(lambda self, node: None))
    run = Run(backend, model, (IMAGE,))
    assert run.whole == ["convolution", "relu"]
    assert "aten.batch_norm.default: folded into its convolution" in run.report


@pytest.mark.once
def test_what_follows_from_the_shape_is_computed_ahead():
    def forward(m, x):
        angles = torch.arange(8) / 7 * torch.ones_like(x)
        return x * angles.cos() + torch.full((3, 8), -9.0).triu(1)

    assert Run(chip("mul.Tensor add.Tensor"), Model(forward), (X,)).whole == ["mul", "add"]


@pytest.mark.once
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits_do_not_overflow_in_a_norm(dtype):
    model = nn.Sequential(nn.LayerNorm(8), nn.GELU()).to(dtype)
    operators = "add.Tensor sub.Tensor mul.Tensor div.Tensor maximum amax rsqrt erf bmm view"
    run = Run(chip(operators, dtypes=[dtype]), model, ((X * 900).to(dtype),), tolerance=3e-2)
    assert run.whole


def test_channels_last_stays_the_layout_of_the_result():
    x = IMAGE.contiguous(memory_format=torch.channels_last)
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.ReLU(), nn.AvgPool2d(2))
    run = Run(Twenty(), model, (x,))
    assert len(run.delegates) == 1 and set(run.host) <= {"_clone_dim_order"}


@pytest.mark.once
def test_a_layout_that_no_copy_can_make_becomes_row_major():
    def forward(m, x):
        picked = x[:, :, torch.tensor([1, 0, 2])]  # Its axes lie in the order 0, 3, 2, 1.
        return picked, picked.sin()

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    run = Run(Twenty(), Model(forward), (x,))
    assert (len(run.delegates), run.host) == (1, ["sin"])


@pytest.mark.once
def test_a_kv_cache_is_written_in_the_delegate():
    def forward(m, key, place):
        m.cache[:, place] = key.tanh()
        return m.cache @ key.transpose(1, 2)

    model = Model(forward, cache=nn.Buffer(torch.zeros(2, 6, 8)))
    calls = [(torch.randn(2, 1, 8), torch.tensor([place])) for place in (0, 1, -1, 0)]
    assert len(Run(Twenty(), model, *calls).delegates) == 1


class TestForms:
    def test_more_dimensions_than_the_chip_has(self):
        def forward(m, x):
            x = (x.permute(4, 2, 0, 3, 1, 5) * m.w).softmax(2).sum(0)
            return torch.cat([x, x[:, 1:].tanh()], 1)

        run = Run(
            Twenty(), Model(forward, w=weight(2, 1, 5, 1, 2)), (torch.randn(2, 3, 2, 5, 3, 2),)
        )
        assert (len(run.delegates), run.host) == (1, ["view", "view"])

    @pytest.mark.once
    def test_a_chip_that_wants_exactly_four(self):
        def four(node):
            return all(len(value.shape) == 4 for value in (*node.inputs, node.output))

        backend = chip("view add.Tensor tanh _softmax", check=four)
        run = Run(backend, does(lambda x: (x + 1).tanh().softmax(0) + x), (X,))
        assert (run.delegates, run.host) == ([run.delegates[0]], ["view", "view"])

    NARROW = "embedding add.Tensor mul.Tensor clamp.default view cat.default _to_copy"

    def test_indices_and_bounded_integers_become_int32(self):
        def forward(m, ids, counts):
            return m.table(ids.view(2, 3)), (counts.clamp(-9, 9) * 1000 + 3) * 2

        model, ids = Model(forward, table=nn.Embedding(50, 8)), torch.randint(50, (6,))
        backend = chip(self.NARROW, dtypes=[torch.float32, torch.int32])
        run = Run(backend, model, (ids, torch.tensor([2**40, -(2**33) + 1, 4])))
        assert sorted(run.delegates[0]) == ["add", "embedding", "mul", "mul", "view"]
        assert sorted(run.host) == ["_to_dim_order"] * 3 + ["clamp"] * 2

    @pytest.mark.once
    def test_integers_that_may_not_fit_stay_wide(self):
        def forward(m, x):
            return x * 2 + 1, (x.clamp(0, 2**20) * 2**20 + 1) * 3

        backend = chip(self.NARROW, dtypes=[torch.float32, torch.int32])
        assert Run(backend, Model(forward), (torch.tensor([2**40, 5]),)).delegates == []


class TestDynamicShapes:
    ROWS = (({0: Dim("rows", max=9)},),)
    SIZES = "view permute bmm add.Tensor mul.Tensor sub.Tensor sum.dim_IntList rsqrt maximum"

    def test_rules_that_need_no_size_apply(self):
        model = nn.Sequential(nn.Linear(8, 6), nn.LayerNorm(6), nn.ReLU())
        calls = [(torch.randn(rows, 8),) for rows in (3, 2, 9)]
        assert Run(chip(self.SIZES, dynamic=True), model, *calls, dynamic_shapes=self.ROWS[0]).whole

    def test_a_rule_that_needs_the_size_says_so(self):
        model, calls = does(lambda x: x.relu().mean(0)), [(X,), (torch.randn(7, 8),)]
        run = Run(chip(self.SIZES, dynamic=True), model, *calls, dynamic_shapes=self.ROWS)
        assert (run.delegates, run.host) == ([["maximum"]], ["mean"])
        assert "a rewrite would need a size that is dynamic" in run.report

    @pytest.mark.once
    def test_a_static_size_that_is_written_as_minus_one_is_worked_out(self):
        model = does(lambda x: x.relu().view(x.shape[0], -1, 4).relu())
        calls = [(X,), (torch.randn(7, 8),)]
        assert Run(chip(self.SIZES, dynamic=True), model, *calls, dynamic_shapes=self.ROWS).whole

    @pytest.mark.once
    def test_a_rule_that_branches_on_the_size_declines_quietly(self, monkeypatch):
        log = logging.getLogger("torch.fx.experimental.symbolic_shapes")
        monkeypatch.setattr(log, "handlers", [logging.StreamHandler(logged := io.StringIO())])
        rule = rewrite("sin")(lambda x: x.sin() if x.shape[0] > 4 else NotImplemented)
        calls, backend = [(X,), (torch.randn(7, 8),)], chip(self.SIZES, dynamic=True)
        run = Run(backend, does(torch.sin), *calls, dynamic_shapes=self.ROWS, rewrites=[rule])
        assert "a rewrite would need a size that is dynamic" in run.report
        assert "evaluate_expr" not in logged.getvalue()

    def test_two_dynamic_sizes_come_from_the_inputs(self):
        model = does(lambda x: (x.tanh() @ x.transpose(1, 2))[:, None, None].relu().sum(1))
        shapes = (({0: Dim("batch", max=4), 1: Dim("rows", max=9)},),)
        calls = [(torch.randn(*shape, 8),) for shape in ((2, 3), (4, 9), (3, 2))]
        backend = chip(self.SIZES + " tanh", dynamic="sizes")
        run = Run(backend, model, *calls, dynamic_shapes=shapes)
        assert len(run.delegates) == 1 and set(run.host) <= {"sym_size", "mul"}


@pytest.mark.once
def test_rules_in_a_circle_end_and_say_what_is_missing():
    backend = chip("mul.Tensor add.Tensor", lossy_rules=list(LOSSY))
    run = Run(backend, does(lambda x: (x * x).sigmoid().tanh()), (X,))
    assert (run.delegates, run.host) == ([["mul"]], ["sigmoid", "tanh"])
    assert "a rewrite would need aten.exp.default or aten.tanh.default" in run.report


@pytest.mark.once
def test_a_check_that_goes_by_the_module_is_asked_in_each():
    backend = chip("maximum sin", check=lambda node: node.module != "2" or Unsupported("not there"))
    run = Run(backend, nn.Sequential(nn.ReLU(), nn.Identity(), nn.ReLU()), (X,))
    assert (run.delegates, run.host) == ([["maximum"]], ["relu"])
    assert "aten.maximum.default is refused, since not there" in run.report


@pytest.mark.once
def test_state_and_branches():
    def forward(m, x):
        old = m.total.clone()
        m.total.add_(x.relu())
        return torch.cond(x.sum() > 0, lambda v: F.gelu(v * m.w), torch.neg, (x,)) + old, old

    model = Model(forward, total=nn.Buffer(torch.ones(3, 8)), w=weight(8))
    run = Run(Twenty(), model, (X.abs(),), (-X.abs(),), (X.abs(),))
    assert not {"gelu", "neg", "relu"} & set(run.host)
