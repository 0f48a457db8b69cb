"""`pack` and `unpack`, and the host's forms of torchao's conversions, with no export."""

import pytest
import torch
from torchao.quantization import quant_primitives  # noqa: F401  # Registers torch.ops.torchao.

from etbackend import EtBackendError
from etbackend.host import intx
from etbackend.quantization import Quantization, pack, unpack

AO = torch.ops.torchao


def test_the_first_integer_is_lowest_and_a_row_starts_a_byte():
    integers = torch.tensor([[1, -2, 7], [-8, 0, -1]], dtype=torch.int8)
    assert pack(integers, 4).tolist() == [[0xE1, 0x07], [0x08, 0x0F]]
    assert pack(torch.tensor([1, 2, 3, 0, 1], dtype=torch.uint8), 2).tolist() == [0b00111001, 1]


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("shape", [(3, 37), (2, 3, 16), (0, 5), (4, 0)])
def test_unpack_undoes_pack(bits, dtype, shape):
    low = -(1 << bits - 1) if dtype.is_signed else 0
    integers = torch.randint(low, low + (1 << bits), shape, dtype=dtype).mT.contiguous().mT
    packed = pack(integers, bits)
    assert packed.is_contiguous() and packed.shape[-1] == -(-shape[-1] * bits // 8)
    assert torch.equal(unpack(packed, bits, shape[-1], dtype), integers)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack(torch.tensor([8], dtype=torch.int8), 4), "8 do not fit in 4 bits"),
        (lambda: pack(torch.tensor([-9], dtype=torch.int8), 4), "do not fit in 4 bits"),
        (lambda: pack(torch.tensor([1], dtype=torch.int8), 3), "1, 2, 4 or 8"),
        (lambda: pack(torch.ones(2), 4), "not torch.float32"),
        (lambda: pack(None, 4), "weight's `data`"),
        (lambda: unpack(torch.ones(2, dtype=torch.uint8), 4, 5), "are 3 bytes"),
    ],
)
def test_what_cannot_be_packed_is_refused(call, message):
    with pytest.raises(EtBackendError, match=message):
        call()


def test_scales_by_block_whatever_the_granularity():
    scale = torch.tensor([1.0, 2.0], dtype=torch.float64)
    channels = Quantization(torch.int8, scale, scale.long(), -8, 7, axis=0)
    assert channels.blocks((2, 6)) == (1, 6)
    assert channels.per_block((2, 6), (1, 3))[0].tolist() == [[1, 1], [2, 2]]
    blocks = Quantization(torch.int8, scale[None], scale[None].long(), -8, 7, block_size=(1, 4))
    assert blocks.per_block((1, 8), (1, 2))[1].tolist() == [[1, 1, 2, 2]]
    for size in ((1, 8), (1, 3), (1, 0), (4,)):
        with pytest.raises(EtBackendError, match=r"blocks of \[1, 4\]"):
            blocks.per_block((1, 8), size)


@pytest.mark.parametrize("mapping", ["ASYMMETRIC", "SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("block", [[1, 1, 12], [1, 1, 4], [2, 1, 3], [2, 5, 12]], ids=str)
@pytest.mark.parametrize("keepdim", [False, True])
def test_the_hosts_conversions_are_exactly_torchaos(mapping, dtype, block, keepdim):
    x = torch.randn(2, 5, 12, dtype=dtype)
    x[0, 1], x[1, 2] = 0, x[1, 2].abs()
    given = {"target_dtype": torch.int8, "quant_min": -8, "quant_max": 7, "keepdim": keepdim}
    given["zero_point_dtype"] = torch.int8
    chosen = AO.choose_qparams_affine(x, mapping, block, **given)
    integers = AO.quantize_affine(x, block, *chosen, torch.int8, -8, 7)
    real = AO.dequantize_affine(integers, block, *chosen, torch.int8, -8, 7, dtype)
    got = (
        intx.choose_qparams(x, mapping, block, **given),
        intx.quantize(x, block, *chosen, torch.int8, -8, 7),
        intx.dequantize_weight(
            integers, block_size=block, scale=chosen[0], zero_point=chosen[1], output_dtype=dtype
        ),
    )
    torch.testing.assert_close(got, (chosen, integers, real), atol=0, rtol=0)
