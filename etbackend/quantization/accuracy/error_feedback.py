"""Rounds a layer's weights one tap at a time, and lets the later taps make up for each error.

This is GPTQ (Frantar and others, 2022). Taps that see like inputs can stand in for each other, so
the layer's result has less error than if each were rounded to the nearest.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from etbackend import _progress
from etbackend._ir import binding, graphs, traits
from etbackend._ir.integers import Quantization
from etbackend.quantization import weight_scales
from etbackend.quantization.accuracy.layers import Layer, layer_at
from etbackend.quantization.accuracy.running import Net, Run, Sample
from etbackend.quantization.places import Places, Weight
from etbackend.quantization.scales import RoundedWeight, Tensors

_ROWS, _ROWS_FOR_A_TAP = 1024, 6  # Of a layer's inputs to look at, if there are more.
_MOST_TAPS, _MOST_NUMBERS = 8192, 2**26  # The memory grows as the square of the taps.
_BLOCK = 64  # Taps whose errors reach the later ones in one product.
_FEW_BITS, _SHRUNK = 6, (1, 0.94, 0.88, 0.82, 0.76, 0.7, 0.62, 0.54)  # Shares of a range to try.


def roundable(net: Net, places: Places) -> dict[Weight, Layer]:
    layers = {weight: layer_at(node) for (_, node), weight in places.weights.items()}
    own = {weight: layer for weight, layer in layers.items() if layer and net.is_own(weight.node)}
    return {weight: layer for weight, layer in own.items() if _is_plain(layer)}


def _is_plain(layer: Layer) -> bool:
    weight = graphs.val(layer.weight)
    if not 0 < weight.numel() <= _MOST_TAPS * weight.shape[layer.outputs] or layer.is_transposed:
        return False
    has_a_batch = graphs.val(layer.operand).dim() == weight.dim() or weight.dim() == 2
    return has_a_batch and not isinstance(binding.arguments(layer.node).get("padding"), str)


def round_weights(
    net: Net, layers: dict[Weight, Layer], stored: Tensors, samples: Sequence[Sample]
) -> dict[Weight, RoundedWeight]:
    """The samples run in step, so that only one layer's inputs are held at a time."""
    runs, rounded = [Run(net, stored, each) for each in samples], dict[Weight, RoundedWeight]()
    weights = {layer.node: weight for weight, layer in layers.items()}
    generator = torch.Generator().manual_seed(0)
    for node in net.steps[: net.steps.index(max(weights)) + 1]:
        if weight := weights.get(node):
            _progress.report(f"rounding layer {len(rounded) + 1} of {len(layers)}")
            layer, values = layers[weight], stored[weight.node]
            taps = values.numel() // values.shape[layer.outputs]
            wanted = max(_ROWS, min(_ROWS_FOR_A_TAP * taps, _MOST_NUMBERS // taps))
            count = math.ceil(wanted / len(runs))
            rows = [_rows(layer, run.values[layer.operand], count, generator) for run in runs]
            rounded[weight] = _rounded(weight, layer, values, torch.cat(rows, 1))
        for run in runs:
            run.keep(node, run.compute(node))
            run.release(node)
    return rounded


def _rows(layer: Layer, x: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return what the taps see at `count` places, as [groups, places, taps]."""
    if traits.has(layer.node, traits.Trait.CONVOLUTION):
        x = _windows(layer.node, x)
        outer = -layer.axis
    else:
        x, outer = x.reshape(-1, x.shape[-1]), 1
    places = torch.randperm(math.prod(x.shape[:outer]), generator=generator)[:count]
    rows = x[torch.unravel_index(places, x.shape[:outer])].nan_to_num(0, 0, 0)
    return rows.flatten(1).unflatten(1, (layer.groups, -1)).transpose(0, 1)


def _windows(convolution: fx.Node, x: Tensor) -> Tensor:
    """Return a view of [batch, *places, channels, *kernel]."""
    args = binding.arguments(convolution)
    kernel = args["weight"].meta["val"].shape[2:]
    stride, padding, dilation = (
        list(args[name]) * (len(kernel) // len(args[name]))
        for name in ("stride", "padding", "dilation")
    )
    x = torch.nn.functional.pad(x, [size for size in reversed(padding) for _ in range(2)])
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True)):
        x = x.unfold(2 + axis, (size - 1) * gap + 1, step)[..., ::gap]
    return x.movedim(1, 1 + len(kernel))


def _rounded(weight: Weight, layer: Layer, values: Tensor, rows: Tensor) -> RoundedWeight:
    def by_group(x: Tensor) -> Tensor:
        """From the weight's shape to [groups, outputs, taps]."""
        by_output = x.expand(values.shape).movedim(layer.outputs, 0)
        return by_output.reshape(len(rows), -1, rows.shape[2])

    def like_the_weight(x: Tensor) -> Tensor:
        return x.reshape(values.movedim(layer.outputs, 0).shape).movedim(0, layer.outputs)

    sizes = rows.square().sum(1, keepdim=True).sqrt()
    low, high = _ranges(weight, values, like_the_weight(sizes.expand_as(by_group(values))))
    form = weight_scales.spanning(weight.form, weight.encoding.integers.symmetric, low, high)
    scale, zero_point = map(by_group, form.spread(values.dim()))
    ends = form.min - zero_point.float(), form.max - zero_point.float()
    sizes = sizes.where(sizes > 0, 1)  # With inputs of one size, the damping is fair to each tap.
    steps = _with_feedback(by_group(values) * sizes, scale * sizes, *ends, rows / sizes)
    return RoundedWeight(like_the_weight(steps * scale).contiguous(), low, high)


def _ranges(weight: Weight, values: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """With few bits, a range pays for leaving out its largest weights."""
    form, integers = weight.form, weight.encoding.integers
    low, high = weight_scales.ranges(values, form)
    if integers.bits > _FEW_BITS:
        return low, high

    def error(shrunk: Quantization) -> Tensor:
        return weight_scales.grouped((shrunk.rounded(values) - values) * sizes, form).norm(dim=-1)

    forms = (weight_scales.spanning(form, integers.symmetric, low * x, high * x) for x in _SHRUNK)
    share = torch.tensor(_SHRUNK)[torch.stack(list(map(error, forms))).argmin(0)]
    return low * share, high * share


def _with_feedback(
    values: Tensor, scale: Tensor, low: Tensor, high: Tensor, rows: Tensor
) -> Tensor:
    """Return the steps of each weight. The taps whose steps weigh the most are rounded first."""
    _, count, taps = rows.shape
    order = scale.square().sum((0, 1)).argsort(descending=True, stable=True)
    values, scale, low, high = (x.movedim(2, 0)[order] for x in (values, scale, low, high))
    rows = rows[..., order.flip(0)]
    damping = 0.01 + 0.5 * taps / max(count, 1)  # Few rows would be fitted too well.
    likeness = rows.mT @ rows + damping * torch.eye(taps)
    # With likeness = U Uᵀ for an upper U, a tap makes up for the errors before it by its column.
    upper = torch.linalg.cholesky(likeness).flip(1, 2)
    shares = upper / upper.diagonal(0, 1, 2)[:, None]
    steps, errors = torch.empty_like(values), torch.empty_like(values)
    for start in range(0, taps, _BLOCK):
        block = slice(start, start + _BLOCK)
        owed = torch.einsum("tgo,gtb->bgo", errors[:start], shares[:, :start, block])
        wanted = values[block] + owed
        within = shares[:, block, block].permute(1, 2, 0)[..., None]
        for index, tap in enumerate(range(start, start + len(wanted))):
            torch.clamp((wanted[index] / scale[tap]).round_(), low[tap], high[tap], out=steps[tap])
            torch.addcmul(values[tap], steps[tap], scale[tap], value=-1, out=errors[tap])
            wanted.addcmul_(within[index], errors[tap])
    return steps[order.argsort()].movedim(0, 2)
