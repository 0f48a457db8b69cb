import pytest
import torch

from etbackend.numerics import difference

pytestmark = pytest.mark.unit


def test_huge_elements_do_not_hide_small_errors():
    want = torch.tensor([-1e9, 1.0, 2.0, 3.0, -torch.inf])
    assert difference(want.clone(), want).problem is None
    assert "at [1]" in difference(want + torch.tensor([0, 0.1, 0, 0, 0]), want).problem
    assert difference(torch.tensor(2**60 + 1), torch.tensor(2**60)).problem


@pytest.mark.parametrize("value", [5e-5, 1e6, 3 + 4j, 5e-5j])
def test_the_tolerance_follows_the_size_of_the_result(value):
    want = torch.full((3,), value)
    assert difference(want * (1 + 1e-6), want).problem is None
    assert difference(want * (1 + 1e-2), want).problem
    assert difference(torch.zeros_like(want), want).problem


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_steady_bias_is_not_rounding(dtype):
    exact = torch.randn(64)
    want = exact.to(dtype)
    assert difference((exact * (1 + torch.randn(64) / 200)).to(dtype), want).problem is None
    assert "too large" in difference((exact * 1.02).to(dtype), want).problem
    assert "too small" in difference((exact * 0.98).to(dtype), want).problem
    assert "too high" in difference((exact + exact.abs() * 0.02).to(dtype), want).problem
    assert difference((exact * 1.02).to(dtype), want, tolerance=0.03).problem is None
