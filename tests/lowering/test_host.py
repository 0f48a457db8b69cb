"""What is left to the host gives PyTorch's numbers, or the user is told before the file exists."""

import functools
from math import inf as INF
from math import nan as NAN

import pytest
import torch
import torch.nn.functional as F
from etbackend.partitioners import SamplePartitioner
from support import ROUTES, Model, assert_runs_like, load, lower_by
from torch import nn, randn
from torch.export import Dim

import etbackend
from etbackend.errors import EtBackendWarning

pytestmark = pytest.mark.slow

aten, Q = torch.ops.aten, torch.ops.quantized_decomposed
INTEGERS = torch.tensor([-7, -4, -1, 0, 3, 5])


def channels_last(*shape):
    return randn(shape).contiguous(memory_format=torch.channels_last)


def on_the_host(function, *calls, tolerance=1e-4, **options):
    model = Model(lambda m, *args: function(*args))
    assert_runs_like(
        model, etbackend.lower(model, calls[0], **options), *calls, tolerance=tolerance
    )


def kernels(final):
    plan = final.executorch_program.execution_plan[0]
    calls = [step.instr_args for step in plan.chains[0].instructions]
    return [plan.operators[c.op_index].name.split("::")[1] for c in calls if hasattr(c, "op_index")]


def test_channels_last_operands():
    def forward(x, y):
        mixed = x * y + x[:, :1]
        return x.flip(3), torch.cat([x, y], 1), F.pad(x, (1, 2)), x.amax(2), x.flatten(1), mixed

    on_the_host(forward, (channels_last(2, 3, 4, 5), randn(2, 3, 4, 5)))


@pytest.mark.parametrize("route", ROUTES)
def test_a_run_of_host_operators_between_delegates_is_copied_once_each_way(route):
    model = Model(lambda m, x: m.conv(x).flip(3).flip(1).relu(), conv=nn.Conv2d(3, 4, 1))
    x = channels_last(2, 3, 4, 5)
    lowered = lower_by(route, model, (x,), SamplePartitioner(exclude=["flip"]))
    final = lowered.to_executorch()
    assert kernels(final) == ["_clone_dim_order", "flip", "flip", "_clone_dim_order"]
    assert_runs_like(model, final.buffer, (x,))


def test_kernels_that_take_channels_last_get_no_copies():
    conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    model, x = nn.Sequential(conv, nn.ReLU()), channels_last(2, 3, 4, 5)
    lowered = etbackend.lower(model, (x,))
    assert kernels(lowered.to_executorch()) == ["convolution", "relu"]
    assert_runs_like(model, lowered, (x,))


def test_nonzero_of_any_rank_and_size():
    def forward(x):
        return x.nonzero() + 1, *torch.where(x[0] < 1), x.argwhere().float()

    calls = [(randn(3, 4, 2).relu(),), (randn(3, 7, 2).relu(),), (torch.zeros(3, 2, 2),)]
    on_the_host(forward, *calls, dynamic_shapes=(({1: Dim("n", max=8)},),))


def test_integer_division():
    def forward(x, y):
        huge = x * 2**58 + 1
        return x % 3, x % -3, x % y, huge % 7, huge.fmod(7), huge.div(y, rounding_mode="trunc")

    on_the_host(forward, (INTEGERS, torch.tensor([3, -3, 2, 5, -2, 5])), tolerance=0)


def test_integer_powers_keep_their_digits_and_wrap_round():
    def forward(x, n):
        return x**23, 3**n, x**n, (x.int() * 1000) ** 3, (x**0).to(torch.int8) ** n.to(torch.int8)

    on_the_host(forward, (INTEGERS, torch.tensor([39, 70, -3, 0, -1, 2])), tolerance=0)


def test_shifts_and_rounding_of_integers():
    def forward(x, count):
        left, right = torch.bitwise_left_shift(x, count), torch.bitwise_right_shift(x, count)
        return left, right, (x + 2**24).floor()

    counts = torch.tensor([40, 33, 1, 2, 32, -1], dtype=torch.int32)
    on_the_host(forward, (INTEGERS.int(), counts), tolerance=0)


def test_long_and_off_centre_sums():
    def forward(x):
        norms = F.group_norm(x, 2), F.instance_norm(x)
        return x.mean(), x.var((2, 3)), x.flatten(1).cumsum(1), F.avg_pool2d(x, 256), *norms

    on_the_host(forward, (torch.rand(1, 2, 256, 512) * 8 + 100,))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_sums_and_comparisons(dtype):
    def forward(x):
        sums = x.cumsum(1), x.var(1), F.linear(x, x, x[:, 0]), F.conv1d(x, x[None])
        return *sums, x > 0.8, x == 0.8, x <= 0.8, x % 0.8, 1.003 ** (x * 200)

    x = torch.cat([torch.rand(2, 3000), torch.full((2, 1), 0.8)], 1)
    on_the_host(forward, (x.to(dtype),), tolerance=2e-2)


def test_the_gradient_of_a_max_pool_starts_from_zero_on_every_call():
    def forward(x):
        pooled, indices = F.max_pool2d(x, 2, return_indices=True)
        window = [2, 2], [2, 2], [0, 0], [1, 1], False
        return aten.max_pool2d_with_indices_backward(pooled, x, *window, indices) + 1

    on_the_host(forward, (randn(1, 2, 4, 4),), (randn(1, 2, 4, 4),))


def test_quantization_parameters_of_small_values():
    def forward(x):
        scale, zero_point = Q.choose_qparams.tensor(x, -128, 127, 2**-12, torch.int8)
        scales, zero_points = Q.choose_qparams_per_token_asymmetric(x, torch.int8)
        return scale * 1e4, zero_point, scales * 1e6, zero_points

    on_the_host(forward, (randn(2, 8) / 1000,), (randn(2, 8),))


def test_a_short_layer_norm_far_from_zero_and_a_product_of_nothing():
    def forward(x):
        return F.layer_norm(x, [64]), x.exp()[:, :0] @ x[:0]

    on_the_host(forward, (randn(3, 64) + 300,))


def test_sums_of_doubles_and_large_integers_keep_their_digits():
    on_the_host(
        lambda x: ((x * 2**40 + 1).sum(0), (x.double() + 1e9).sum(0)), (INTEGERS,), tolerance=0
    )


@pytest.mark.parametrize("antialias", [False, True])
def test_a_resize_of_bytes_rounds_as_pytorch_does(antialias):
    def forward(x):
        ways = [{"size": (4, 23)}, {"size": (9, 5), "align_corners": True}, {"scale_factor": 0.6}]
        return [F.interpolate(x, mode="bilinear", antialias=antialias, **way) for way in ways]

    on_the_host(forward, (torch.randint(256, (2, 3, 9, 17), dtype=torch.uint8),), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_an_antialiased_resize_of_any_size(dtype):
    calls = [(torch.randint(256, (1, 3, *size)).to(dtype),) for size in ((20, 9), (6, 40), (3, 7))]
    if dtype.is_floating_point:
        calls[1][0][0, 0, 3, 11] = NAN
    sizes = {2: Dim("height", min=2, max=32), 3: Dim("width", min=2, max=40)}
    resize = functools.partial(F.interpolate, size=(6, 7), mode="bilinear", antialias=True)
    on_the_host(resize, *calls, dynamic_shapes=((sizes,),))


@pytest.mark.parametrize("x", [channels_last(2, 3, 4, 5), torch.arange(120).view(2, 3, 4, 5)])
def test_negative_padding_crops(x):
    def forward(x):
        return F.pad(x, (2, -2, -1, 1), value=7), F.pad(x, (-1, -2)), F.pad(x, (0, 0, -4, 2))

    on_the_host(forward, (x,), tolerance=0)


@pytest.mark.parametrize("traced", [4, 9])
def test_a_dynamic_number_of_either_sign(traced):
    def forward(x):
        spare = 8 - x.shape[1]
        return F.pad(x, (1, spare)), F.pad(x, (spare, -1)), x % (spare - 7)

    calls = [(torch.arange(2 * n).view(2, n),) for n in (traced, 12, 8, 3)]
    on_the_host(forward, *calls, dynamic_shapes=(({1: Dim("n", max=12)},),), tolerance=0)


def test_an_integer_range_of_fractions():
    on_the_host(lambda x: torch.arange(-1.5, 7.2, 1.5, dtype=torch.int32) + x[0], (INTEGERS,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_max_pooling_keeps_a_nan_and_its_index(dtype):
    def forward(x):
        return F.max_pool2d(x, 3, 2, 1, return_indices=True), F.max_pool1d(x[0], 2)

    x = randn(2, 2, 20, 20).where(torch.rand(2, 2, 20, 20) > 0.1, NAN)
    on_the_host(forward, (x.to(dtype),))


def test_nans_and_infinities_in_other_kernels():
    def forward(x):
        distances = F.pdist(x, 0), F.pdist(x, INF), torch.cdist(x, x, 0), torch.cdist(x, x, INF)
        resized = F.interpolate(x[None, None], (4, 2), mode="bilinear", antialias=True)
        dropped, _ = aten.native_dropout(x, 1.0, True)
        return x.sign(), *distances, resized, dropped, x[1, 1].log_softmax(0)

    on_the_host(forward, (torch.tensor([[1, NAN, 2], [0, INF, -3], [1, 2, 3], [0, 2, 5]]),))


def test_a_division_by_one_tiny_element():
    on_the_host(lambda x: (x / x.sum(), x[:1] / x[1]), (torch.tensor([6e-42, 2e-42]),))


def test_dropout_scales_up_what_it_keeps():
    model, x = Model(lambda m, x: aten.native_dropout(x, 0.75, True)[0]), torch.ones(400)
    assert load(etbackend.lower(model, (x,)))(x).unique().tolist() == [0, 4]


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
def test_a_quantize_saturates_however_large_its_input(dtype):
    def forward(x):
        ends = torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
        channels = Q.quantize_per_channel(x, scales, torch.tensor([0, 3]), 0, *ends)
        return Q.quantize_per_tensor(x, 0.01, 3, *ends), channels

    scales = torch.tensor([1e-3, 0.5], dtype=torch.float64)
    on_the_host(forward, (torch.tensor([[INF, 3e38, 1e18, -INF, -1e25, 0.3]] * 2),), tolerance=0)


def test_rotary_embeddings_in_complex_numbers():
    def forward(m, x, angles):
        pairs = torch.view_as_complex(x.float().reshape(1, 5, 2, -1, 2))
        made = torch.polar(torch.ones_like(angles), angles) * 1.5
        turns = m.table[1:6].view(1, 5, 1, 4), made[None, :, None]
        return [torch.view_as_real(pairs * turn).flatten(3).type_as(x) for turn in turns]

    model = Model(forward, table=torch.polar(torch.ones(8, 4), randn(8, 4)))
    call = randn(1, 5, 2, 8), randn(5, 4)
    lowered = etbackend.lower(model, call, SamplePartitioner())
    assert not etbackend.explain(lowered).methods[0].unrunnable
    assert_runs_like(model, lowered, call)


def test_complex_arithmetic_that_would_overflow_or_broadcast():
    def forward(z, w, x):
        made = torch.complex(x, x.flip(0))
        return z.abs(), z / w, z / w[:1], z * w[:1], z + w[:1], z - x, z * x, made, (1j * x).exp()

    z = torch.tensor([[3e30 + 4e30j, 1e-30j, 0], [1 + 2j, -3, 2j]])
    w = torch.tensor([[1e30 - 2e30j, 1e-25 + 1e-25j, 1], [2 - 1j, 1j, 4]])
    on_the_host(lambda z, w, x: forward(z, w, x)[:3], (z, w, randn(3)))
    on_the_host(forward, (z.roll(1, 0)[:1].repeat(2, 1), w.flip(0), randn(3)))


def test_an_infinite_part_of_a_complex_number_leaves_the_other_alone():
    pairs = torch.tensor([[1, INF], [-INF, 2], [3, NAN], [INF, -INF]])
    on_the_host(lambda x: torch.view_as_real(torch.view_as_complex(x)[1:]), (pairs,))


def test_lazy_conjugates_and_negations_are_read_by_their_values():
    def forward(m, z, x):
        return z * m.turn, z.conj() * z, z.conj().imag + z.imag + x + m.shift

    z, x = torch.randn(4, dtype=torch.complex64), randn(4)
    model = Model(forward, turn=z.flip(0).conj(), shift=torch._neg_view(randn(4)))
    calls = [(z, x), (z.conj(), torch._neg_view(x))]
    for example in calls:
        program = load(etbackend.lower(model, example))
        for call in calls:
            torch.testing.assert_close(program(*call), model(*call))


def test_a_workaround_inside_a_branch():
    def forward(x):
        return torch.cond(x.sum() < 0, lambda v: v % 3, lambda v: v % -2, (x,))

    on_the_host(forward, (INTEGERS,), (-INTEGERS,))


def test_an_operator_without_a_kernel_is_named_first_and_before_the_file_is_written(tmp_path):
    model = Model(lambda m, x: x.sin().sort().values.cos())
    lowered = etbackend.lower(model, (randn(4),), SamplePartitioner(exclude=["sort", "cos"]))
    explanation = etbackend.explain(lowered)
    assert [entry.ops for entry in explanation.methods[0].unrunnable] == [{"aten.sort.default": 1}]
    assert str(explanation).index("sort") < str(explanation).index("cos")
    with pytest.raises(EtBackendWarning, match=r"no kernel for aten.sort.* used at .*\.py:\d+"):
        etbackend.save(lowered, tmp_path / "model.pte")
    assert not list(tmp_path.iterdir())
