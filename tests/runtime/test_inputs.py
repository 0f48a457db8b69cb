"""A loaded program refuses the inputs that export ruled out, and takes the others."""

import collections
import io

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.runtime import Runtime
from support import ROUTES, Model, load, lower_by
from torch import ones
from torch.export import Dim

import etbackend
from etbackend import EtBackendError

pytestmark = pytest.mark.slow

N, M = Dim("n", min=3, max=8), Dim("m", max=4)


def loaded(function, example, shapes=None, route="lower"):
    model = Model(lambda m, *args: function(*args))
    dynamic = shapes and (shapes,)
    lowered = lower_by(route, model, example, SamplePartitioner(), dynamic_shapes=dynamic)
    etbackend.save(lowered, stream := io.BytesIO())
    return load(stream.getvalue())


@pytest.mark.parametrize("route", ROUTES)
def test_static_axes_minimums_and_shared_dimensions(route):
    shapes = ({0: N}, {0: N})
    program = loaded(lambda x, y: x.sum(1) * y, (ones(4, 6), ones(4)), shapes, route)
    assert program(ones(3, 6), ones(3)).tolist() == [6, 6, 6]
    for call, message in [
        ((ones(4, 5), ones(4)), "dimension 1 of input 0 must be 6, not 5"),
        ((ones(2, 6), ones(2)), "dimension 0 of input 0 must be at least 3, not 2"),
        ((ones(4, 6), ones(1)), r"input 1 must be 4 \(dimension 0 of input 0\), not 1"),
    ]:
        with pytest.raises(EtBackendError, match=message):
            program(*call)


def test_a_size_of_one_is_refused_only_if_the_dim_rules_it_out():
    assert loaded(torch.neg, (ones(3),), ({0: M},))(ones(1)) == -1
    with pytest.raises(EtBackendError, match="at least 2, not 1"):
        loaded(torch.neg, (ones(3),), ({0: Dim("k", min=2, max=4)},))(ones(1))


def test_a_derived_dimension():
    program = loaded(lambda x: x.view(-1, 2).sum(1), (ones(6),), ({0: 2 * M},))
    assert program(ones(4)).tolist() == [2, 2]
    with pytest.raises(EtBackendError, match=r"must be 2\*n for a whole number n, not 5"):
        program(ones(5))


def test_a_branch_on_automatic_sizes():
    def forward(x, y):
        return x.sum() + y.sum() if x.shape[0] > y.shape[0] else x.sum()

    program = loaded(forward, (ones(6), ones(4)), ({0: Dim.AUTO(max=8)},) * 2)
    assert program(ones(4), ones(1)) == 5
    with pytest.raises(EtBackendError, match="Export assumed that"):
        program(ones(3), ones(4))


def test_numbers_that_export_built_in():
    program = loaded(lambda x, *numbers: x * sum(numbers), (ones(1), 1e-5, 2, True))
    torch.testing.assert_close(program(ones(1), 1e-5, 2, True), ones(1) * 3.00001)
    for numbers in [(5e-5, 2, True), (1e-5, 3, True), (1e-5, 2, False)]:
        with pytest.raises(EtBackendError):
            program(ones(1), *numbers)


def test_a_dict_in_another_order():
    example = collections.defaultdict(int, a=ones(1), b=ones(1) * 5)
    program = loaded(lambda given: given["a"] - given["b"], (example,))
    assert program(collections.defaultdict(int, b=ones(1) * 5, a=ones(1))) == -4


def test_the_constraints_stay_in_the_pte_and_a_stock_runtime_ignores_them(tmp_path):
    lowered = etbackend.lower(torch.nn.ReLU(), (ones(4),), dynamic_shapes=({0: N},))
    etbackend.save(lowered, tmp_path / "m.pte", data_path=tmp_path / "m.ptd")
    with pytest.raises(EtBackendError, match="at least 3"):
        etbackend.runtime.load(tmp_path / "m.pte")(ones(2))
    stock = Runtime.get().load_program(tmp_path / "m.pte")
    assert stock.load_method("forward").execute([ones(2)])[0].tolist() == [1, 1]
