import pytest
import torch

from etbackend import EtBackendError
from etbackend._compat import exir
from etbackend.backend.operators import resolve

aten, edge = torch.ops.aten, exir.edge_ops.aten


@pytest.mark.parametrize(
    "spelling",
    [
        aten.sin.default,
        aten.sin,
        edge.sin.default,
        edge.sin,
        "aten.sin.default",
        "aten::sin",
        "sin",
    ],
    ids=repr,
)
def test_every_spelling_gives_one_name(spelling):
    assert resolve([spelling]) == resolve(spelling) == {"aten.sin.default"}


def test_names_cover_what_the_edge_dialect_calls_them():
    assert "aten.view_copy.default" in resolve("view")
    assert "dim_order_ops._clone_dim_order.default" in resolve("clone")
    assert resolve("add") == {"aten.add.Tensor", "aten.add.Scalar"}
    assert resolve("aten::add.Tensor") == {"aten.add.Tensor"}
    assert "quantized_decomposed.quantize_per_channel.default" in resolve(
        "quantized_decomposed.quantize_per_channel"
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [("sigmod", "Did you mean 'sigmoid'"), ("add.Tensr", "'add.Tensor'"), (torch.sin, "not an op")],
)
def test_an_unknown_operator_is_an_error(given, message):
    with pytest.raises(EtBackendError, match=message):
        resolve([given])
