"""Computes the conversions of torchao's `quantize_` in plain PyTorch, for want of such kernels.

Each function rounds at the same steps as torchao's own, and takes its operator's arguments by name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.nn import functional as F

from etbackend._ir import decomposition, graphs, programs, quantization


def expand_intx(program: ExportedProgram) -> None:
    """Compute the conversions of torchao's `quantize_` from operators that the host has.

    The weights stay integers, two to a byte if they fit. A lookup dequantizes only its own rows.
    """
    constants = {n: entry for n, entry in programs.stored(program).items() if not entry.is_state}
    replaced = []

    def replace(node: fx.Node, function: Callable[..., Any], given: dict[str, Any]) -> None:
        node.target, node.args, node.kwargs = function, (), given
        replaced.append(node)

    for node in filter(quantization.is_intx_lookup, graphs.operators(program.graph_module)):
        table = node.all_input_nodes[0]
        if quantization.arguments(table)["block_size"][0] == 1:
            replace(node, look_up, {"indices": node.args[1], **_arguments(table, constants)})
            if not table.users:
                node.graph.erase_node(table)
    for node in filter(quantization.is_intx, graphs.operators(program.graph_module)):
        replace(node, _function(node, node.args[0] in constants), _arguments(node, constants))
    decomposition.decompose(replaced)


def _function(node: fx.Node, reads_constant: bool) -> Callable[..., Any]:
    if quantization.is_dequantize(node):
        return dequantize_weight if reads_constant else dequantize
    return quantize if quantization.is_quantize(node) else choose_qparams


def _arguments(node: fx.Node, constants: Mapping[Any, programs.Stored]) -> dict[str, Any]:
    given = quantization.arguments(node)
    given["quant_min"], given["quant_max"] = quantization.limits(node)
    if (zero_point := constants.get(given.get("zero_point"))) and not zero_point.tensor.any():
        given["zero_point"] = None
    weight = constants.get(given["input"])
    if weight and (packed := pack_halves(weight.tensor)) is not None:
        given["input"] = graphs.add_attribute(node, f"{weight.name}_packed", packed)
        given["is_packed"] = True
    return given


def choose_qparams(
    input: Tensor,
    mapping_type: str,
    block_size: Sequence[int],
    quant_min: int,
    quant_max: int,
    target_dtype: torch.dtype,
    eps: float | None = None,
    scale_dtype: torch.dtype | None = None,
    zero_point_dtype: torch.dtype | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    blocks, counts, inside = _in_blocks(input, block_size)
    low, high = blocks.amin(inside).clamp(max=0), blocks.amax(inside).clamp(min=0)
    if mapping_type == "ASYMMETRIC":
        scale = _divide(high - low, quant_max - quant_min)
    elif mapping_type == "SYMMETRIC":
        scale = _divide(torch.maximum(-low, high), (quant_max - quant_min) / 2)
    else:
        scale = torch.maximum(_divide(low, quant_min), _divide(high, quant_max))
    scale = scale.clamp(min=torch.finfo(input.dtype).smallest_normal if eps is None else eps)
    if mapping_type == "ASYMMETRIC":
        zero_point = (quant_min - _divide(low, scale.double()).round()).clamp(quant_min, quant_max)
        zero_point_dtype = zero_point_dtype or torch.int32
    else:
        zero_point = torch.full_like(scale, int((quant_max + quant_min + 1) / 2))
    kept = [n for n, size in zip(counts, block_size, strict=True) if keepdim or size == 1 or n > 1]
    return (
        scale.reshape(kept).to(scale_dtype or input.dtype),
        zero_point.reshape(kept).to(zero_point_dtype or input.dtype),
    )


def quantize(
    input: Tensor,
    block_size: Sequence[int],
    scale: Tensor,
    zero_point: Tensor | None,
    output_dtype: torch.dtype,
    quant_min: int,
    quant_max: int,
) -> Tensor:
    blocks, _, inside = _in_blocks(input, block_size)
    steps = (blocks * _beside(scale, blocks, inside).reciprocal()).round()
    if zero_point is not None:
        steps = steps + _beside(zero_point, blocks, inside).to(steps.dtype)
    return steps.clamp(quant_min, quant_max).reshape(input.shape).to(output_dtype)


def pack_halves(integers: Tensor) -> Tensor | None:
    """Return each row's second half in the upper bits of its first, if they have four bits."""
    is_even = integers.dim() and integers.numel() and integers.shape[-1] % 2 == 0
    if not is_even or integers.dtype != torch.int8 or integers.min() < -8 or integers.max() > 7:
        return None
    low, high = (integers + 8).to(torch.uint8).chunk(2, -1)
    return low | high << 4


def dequantize(
    input: Tensor,
    block_size: Sequence[int],
    scale: Tensor,
    zero_point: Tensor | None,
    output_dtype: torch.dtype = torch.float32,
    is_packed: bool = False,
    **_: object,
) -> Tensor:
    if is_packed:
        both = input.float()
        high = (both * (1 / 16)).floor()
        input = torch.cat([both - 16 * high, high], -1) - 8
    blocks, _counts, inside = _in_blocks(input.to(output_dtype), block_size)
    if zero_point is not None:
        blocks = blocks - _beside(zero_point, blocks, inside).to(output_dtype)
    return (blocks * _beside(scale, blocks, inside)).reshape(input.shape).to(output_dtype)


def dequantize_weight(input: Tensor, **others: Any) -> Tensor:
    """A cast of stored integers may be folded into stored floats, and a dequantize never is."""
    whole = torch.iinfo(input.dtype)
    to_float = torch.ops.quantized_decomposed.dequantize_per_tensor
    return dequantize(to_float(input, 1.0, 0, whole.min, whole.max, input.dtype), **others)


def look_up(
    indices: Tensor,
    input: Tensor,
    block_size: Sequence[int],
    scale: Tensor,
    zero_point: Tensor | None,
    **others: Any,
) -> Tensor:
    """Dequantize some rows of a table whose blocks each lie within a row."""

    def rows(table: Tensor) -> Tensor:
        return F.embedding(indices, table if table.dim() == 2 else table.reshape(len(input), -1))

    block = [*[1] * indices.dim(), block_size[1]]
    zero_points = None if zero_point is None else rows(zero_point)
    return dequantize(rows(input), block, rows(scale), zero_points, **others)


def _divide(x: Tensor, divisor: Tensor | float) -> Tensor:
    """The host multiplies by a single divisor's reciprocal, and the last bit decides ties."""
    return (x.double() / divisor).to(x.dtype)


def _in_blocks(x: Tensor, block_size: Sequence[int]) -> tuple[Tensor, list[int], list[int]]:
    """Return a view of `x`, the blocks along each of its dimensions, and the view's inner ones."""
    shape, counts, inside = list[int](), [], []
    for whole, size in zip(x.shape, block_size, strict=True):
        counts.append(whole // size)
        shape.append(whole // size)
        if size != 1:
            inside.append(len(shape))
            shape.append(size)
    if not inside:  # To reduce over no dimension would reduce over all.
        inside, shape = [len(shape)], [*shape, 1]
    return x.reshape(shape), counts, inside


def _beside(numbers: Tensor, blocks: Tensor, inside: Sequence[int]) -> Tensor:
    """Return one number for each block, in a shape that broadcasts over the blocks."""
    return numbers.reshape([1 if dim in inside else n for dim, n in enumerate(blocks.shape)])
