import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from support import Model, assert_runs_like, host_ops
from torch.nn import functional as F

import etbackend
from etbackend import _compat
from etbackend.backend.operators import is_decomposed, overload, resolve, spellings
from etbackend.sample.operators import CORE, WHOLE

# Numbers and sizes are the host's, and these mutate or have a size that depends on the data.
NOT_FOR_A_DELEGATE = resolve(
    ["_local_scalar_dense", "_native_batch_norm_legit.default", "nonzero", "resize_", "atan2.out"]
)


def test_it_covers_the_core_aten_operators():
    names = [name.replace("::", ".") for name in _compat.dispatcher_names()]
    ops = [overload(n if n.count(".") == 2 else f"{n}.default") for n in names if n[:5] == "aten."]
    core = [op for op in ops if torch.Tag.core in op.tags and not str(op).startswith("aten.sym_")]
    arriving = {spellings(op)[-1] for op in core if not is_decomposed(op)}
    assert len(arriving) > 150 and not arriving - CORE - WHOLE - NOT_FOR_A_DELEGATE


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "bfloat16"])
def test_dtypes(dtype):
    x, w = ((torch.rand(2, 4) * 9 - 1).clamp(min=0).to(getattr(torch, dtype)) for _ in "xw")
    model = Model(lambda m, x: torch.cat([x * m.w, x]).flip(0), w=w)
    lowered = etbackend.lower(model, (x,), SamplePartitioner())
    assert not host_ops(lowered)
    assert_runs_like(model, lowered, (x,))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_attention_with_dynamic_shapes(dtype):
    def forward(m, x):
        return F.scaled_dot_product_attention(m.query(x), x, x, is_causal=True).flatten(1, 2)

    model = Model(forward, query=torch.nn.Linear(4, 4, dtype=dtype))
    calls = [(torch.randn(1, 2, tokens, 4, dtype=dtype),) for tokens in (3, 8, 2)]
    shapes = (({2: torch.export.Dim("tokens", min=2, max=8)},),)
    lowered = etbackend.lower(model, calls[0], SamplePartitioner(), dynamic_shapes=shapes)
    assert set(host_ops(lowered)) <= {"aten.sym_size.int", "mul"}
    assert_runs_like(model, lowered, *calls)


def test_a_complex_operator_that_the_cpp_runtime_lacks_is_refused():
    model = Model(lambda m, x: torch.fft.rfft(x).sin().abs())
    lowered = etbackend.lower(model, (torch.randn(8),), SamplePartitioner())
    assert list(host_ops(lowered)) == ["aten.sin.default"]
    assert "no complex kernel" in str(etbackend.explain(lowered))
