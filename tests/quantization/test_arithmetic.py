"""The sums for integer backends, against exact ones."""

import math
from fractions import Fraction

import pytest
import torch

from etbackend import EtBackendError
from etbackend.backend import Node, Quantization, Value, Window
from etbackend.quantization import activation_bounds, fixed_point, lookup_table, rescale


def grid(scale, zero_point=0):
    return Quantization(
        torch.int8, torch.tensor(scale).double(), torch.tensor(zero_point), -128, 127
    )


@pytest.mark.parametrize("bits", [31, 15])
def test_a_multiplier_is_as_near_as_its_bits_allow(bits):
    reals = torch.cat([2.0 ** torch.randn(200).mul(4).clamp(max=12), torch.tensor([1, 0.25])])
    reals = torch.cat([reals.double(), torch.tensor([1 - 1e-12, -0.3], dtype=torch.float64)])
    for real, multiplier, shift in zip(
        reals.tolist(), *(x.tolist() for x in fixed_point(reals, bits)), strict=True
    ):
        assert 2 ** (bits - 1) <= abs(multiplier) < 2**bits and shift >= 1
        assert abs(Fraction(real) * 2**shift - multiplier) <= Fraction(1, 2)


@pytest.mark.parametrize(("bits", "dtype"), [(31, torch.int32), (47, torch.int64)])
def test_rescale_rounds_the_exact_product(bits, dtype):
    integers = torch.cat([torch.randint(-(2**bits), 2**bits, (100,)), torch.arange(-4, 5)])
    integers = integers.to(dtype)
    for real in (0.5, 3.7e-4, -0.3, 200.0, 1e-7, 1e-30, 0.0):
        multiplier, shift = map(int, fixed_point(real))
        exact = [Fraction(x * multiplier, 2**shift) + Fraction(1, 2) for x in integers.tolist()]
        assert rescale(integers, multiplier, shift).tolist() == list(map(math.floor, exact))
    for real in (math.nan, 2.0**29):
        with pytest.raises(EtBackendError, match="Refuse such scales"):
            fixed_point(real)


def test_a_table_has_an_entry_for_each_integer():
    table = lookup_table(torch.log, grid(0.5, -2), grid(0.125, 3))
    assert (table.dtype, len(table)) == (torch.int8, 256)
    # Undefined, minus infinity, log(1) and log(4), which is 11.09 steps.
    assert [int(table[128 + x]) for x in (-3, -2, 0, 6)] == [3, -128, 3, 14]


@pytest.mark.parametrize(
    ("steps", "bounds"),
    [
        (["add.Tensor"], (-128, 127)),
        (["add.Tensor", "relu.default"], (-8, 127)),
        (["relu6.default"], (-8, 16)),
        (["relu.default", "add.Tensor"], (-128, 127)),
        (["add.Tensor", "relu.default", "hardtanh.default"], (-8, 0)),
        (["clamp.default"], (-128, 127)),
    ],
)
def test_the_bounds_of_a_fused_activation(steps, bounds):
    args = {"min_val": -1, "max_val": 2, "min": None, "max": 1e9}
    outputs = (Value("y", torch.int8, quantization=grid(0.25, -8)),)
    parts = tuple(Node(f"aten.{step}", args, outputs) for step in steps)
    assert (
        activation_bounds(Node("", args, outputs, parts=parts) if steps[1:] else parts[0]) == bounds
    )


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "padding", "ceil_mode", "wanted"),
    [
        (8, 3, 2, 1, False, (3, 2, (1, 0))),
        (8, 3, 2, 0, True, (3, 2, (0, 1))),
        (2, 320, 320, 0, True, (2, 2, (0, 0))),
    ],
)
def test_a_window_has_the_padding_that_is_read(size, kernel, stride, padding, ceil_mode, wanted):
    result = torch.max_pool2d(torch.ones(1, 1, size, size), kernel, stride, padding, 1, ceil_mode)
    x, y = (Value("x", torch.int8, (1, n, n, 5)) for n in (size, result.shape[2]))
    args = {
        "self": x,
        "kernel_size": [kernel] * 2,
        "stride": [stride] * 2,
        "padding": [padding] * 2,
    }
    window = Window.of(Node("aten.max_pool2d.default", args, (y,), channels_last=True))
    assert (window.kernel[1], window.stride[1], window.padding[1]) == wanted
