"""Calibration data as people have it gives the scales that clean data does."""

import pytest
import torch
from quantization.any_chip import npu
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import etbackend
from etbackend import EtBackendError
from etbackend.numerics import decibels
from etbackend.quantization.samples import calls_in

pytestmark = [pytest.mark.slow, pytest.mark.once]

X, DATA = torch.randn(4, 8), torch.randn(18, 8)
DATA[-1] *= 5


class Two(nn.Linear):
    def forward(self, x, y):
        return super().forward(x) + super().forward(y)


@pytest.fixture(scope="module")
def quantized():
    model = nn.Linear(8, 4).eval()

    def results(calibration):
        return etbackend.quantize(model, (X,), npu(), calibration=calibration).module()(DATA[-4:])

    clean = results([(rows,) for rows in (*DATA[:16].split(4), DATA[-4:])])
    assert decibels(clean, model(DATA[-4:])) > 25
    return results, clean


FORMS = {
    "a loader with a short last batch": lambda: DataLoader(DATA, 4),
    "a dataset of single rows": lambda: TensorDataset(DATA),
    "one array": DATA.numpy,
    "arrays of doubles": lambda: [(rows.double().numpy(),) for rows in DATA.split(5)],
    "dicts with labels": lambda: [{"input": rows, "label": 0} for rows in DATA.split(9)],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form(form, quantized):
    results, clean = quantized
    assert torch.equal(results(FORMS[form]()), clean)


def test_single_rows_fill_each_others_batches():
    program = etbackend.quantize(
        nn.Linear(8, 4).eval(), (X,), npu(), calibration=TensorDataset(DATA)
    )
    assert etbackend.diagnostics.accuracy_of(program).samples == 5


@pytest.mark.parametrize("sample", [{"y": 2 * X, "x": X}, (X, 2 * X), ((X,), {"y": 2 * X})])
def test_a_keyword_beside_a_positional_input(sample):
    model, example = Two(8, 4).eval(), {"y": torch.zeros(4, 8)}
    program = etbackend.quantize(model, (X,), npu(), kwargs=example, calibration=[sample])
    assert decibels(program.module()(X, y=2 * X), model(X, 2 * X)) > 25


def test_one_input_that_is_always_zeros():
    with pytest.raises(EtBackendError, match="Input 1 is all zeros"):
        etbackend.quantize(Two(8, 4).eval(), (X, X), npu(), calibration=[(X, X * 0)])


def test_a_large_batch_is_split_once():
    class Counting(torch.overrides.TorchFunctionMode):
        pieces = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.pieces += len(result) if isinstance(result, tuple) else 1
            return result

    program = torch.export.export(nn.Linear(8, 4), (X[:1],))
    with Counting() as counting:
        calls = calls_in([(torch.randn(500, 8),)], ((X[:1],), {}), program)
    assert len(calls) == 500 and counting.pieces < 5000
