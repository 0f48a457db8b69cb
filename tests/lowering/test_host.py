"""What is left to the host gives PyTorch's numbers, or the user is told before the file exists."""

import pytest
import torch
import torch.nn.functional as F
from etbackend.partitioners import SamplePartitioner
from support import ROUTES, Model, assert_runs_like, lower_by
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
        return *sums, x > 0.8, x == 0.8, x <= 0.8, x % 0.8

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


def test_what_has_no_workaround_is_named_with_its_line():
    model = Model(lambda m, x: F.interpolate(x, (2, 2), mode="bilinear", antialias=True))
    lowered = etbackend.lower(model, (torch.ones(1, 1, 4, 4, dtype=torch.uint8),))
    with pytest.warns(EtBackendWarning, match=r"_aa.* at .*\.py:\d+.*Resize floats"):
        lowered.to_executorch()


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
