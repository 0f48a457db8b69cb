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
from etbackend.quantization import twins, weight_scales
from etbackend.quantization.accuracy.layers import Layer, layer_at
from etbackend.quantization.accuracy.running import Net, Run, Sample, in_step
from etbackend.quantization.places import Places, Weight
from etbackend.quantization.scales import RoundedWeight, Tensors

_ROWS, _ROWS_FOR_A_TAP = 1024, 6  # Of a layer's inputs to look at, if there are more.
_MOST_TAPS, _MOST_NUMBERS = 8192, 2**26  # The memory grows as the square of the taps.
_BLOCK = 64  # Taps whose errors reach the later ones in one product.
_OUTPUTS = 4096  # Channels that are rounded at a time.
_FEW_BITS, _SHRUNK = 6, (1, 0.94, 0.88, 0.82, 0.76, 0.7, 0.62, 0.54)  # Shares of a range to try.


def roundable(net: Net, places: Places) -> dict[Weight, list[Layer]]:
    """Return the weights with their layers, which are twins."""
    found = {}
    for weight in dict.fromkeys(places.weights.values()):
        readers = list(weight.node.users)
        layers = list(filter(None, map(layer_at, readers)))
        # A tied table's lookups lose a little by it, which is far less than its layer gains.
        may_change = len(twins.sets_of(x for x in readers if graphs.family(x) != "embedding")) == 1
        is_alike = all(places.weights.get((weight.node, x)) == weight for x in readers)
        if layers and may_change and is_alike and all(map(_is_plain, layers)):
            found[weight] = layers
    return found


def _is_plain(layer: Layer) -> bool:
    weight = graphs.val(layer.weight)
    if not 0 < weight.numel() <= _MOST_TAPS * weight.shape[layer.outputs] or layer.is_transposed:
        return False
    has_a_batch = graphs.val(layer.operand).dim() == weight.dim() or weight.dim() == 2
    return has_a_batch and not isinstance(binding.arguments(layer.node).get("padding"), str)


def round_weights(
    net: Net, layers: dict[Weight, list[Layer]], stored: Tensors, samples: Sequence[Sample]
) -> dict[Weight, RoundedWeight]:
    runs, rounded = [Run(net, stored, each) for each in samples], dict[Weight, RoundedWeight]()
    at = {layer.node: (weight, layer) for weight, each in layers.items() for layer in each}
    generator = torch.Generator().manual_seed(0)
    for stopped in in_step(runs, sorted(at)):
        _progress.report(f"rounding layer {len(rounded) + 1} of {len(layers)}")
        seen = [(at[node][1], run.values[at[node][1].operand]) for run, node in stopped.items()]
        weight, layer = at[max(stopped.values())]
        values = stored[weight.node]
        taps = values.numel() // values.shape[layer.outputs]
        wanted = max(_ROWS, min(_ROWS_FOR_A_TAP * taps, _MOST_NUMBERS // taps))
        total = sum(x.numel() for _, x in seen) or 1
        rows = [_rows(each, x, -(-wanted * x.numel() // total), generator) for each, x in seen]
        rounded[weight] = _rounded(weight, layer, values, torch.cat(rows, 1))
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
    real, scale, zero_point = map(by_group, (values, *form.spread(values.dim())))
    sizes = sizes.where(sizes > 0, 1)  # With inputs of one size, the damping is fair to each tap.
    order, shares = _order_and_shares(
        (scale[:, :: 1 + scale.shape[1] // _OUTPUTS] * sizes), rows / sizes
    )
    integers = torch.empty(scale.shape, dtype=form.dtype)
    for start in range(0, scale.shape[1], _OUTPUTS):
        x, step, zero = (each[:, start : start + _OUTPUTS] for each in (real, scale, zero_point))
        ends = form.min - zero.float(), form.max - zero.float()
        steps = _with_feedback(x * sizes, step * sizes, *ends, order, shares)
        integers[:, start : start + _OUTPUTS] = steps + zero
    return RoundedWeight(like_the_weight(integers).contiguous(), form, low, high)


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


def _order_and_shares(scale: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The taps whose steps weigh the most are rounded first."""
    _, count, taps = rows.shape
    order = scale.square().sum((0, 1)).argsort(descending=True, stable=True)
    rows = rows[..., order.flip(0)]
    damping = 0.01 + 0.5 * taps / max(count, 1)  # Few rows would be fitted too well.
    likeness = rows.mT @ rows + damping * torch.eye(taps)
    # With likeness = U Uᵀ for an upper U, a tap makes up for the errors before it by its column.
    upper = torch.linalg.cholesky(likeness).flip(1, 2)
    return order, upper / upper.diagonal(0, 1, 2)[:, None]


def _with_feedback(
    values: Tensor, scale: Tensor, low: Tensor, high: Tensor, order: Tensor, shares: Tensor
) -> Tensor:
    """Return the steps of each weight."""
    values, scale, low, high = (x.movedim(2, 0)[order] for x in (values, scale, low, high))
    steps, errors = torch.empty_like(values), torch.empty_like(values)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        owed = torch.einsum("tgo,gtb->bgo", errors[:start], shares[:, :start, block])
        wanted = values[block] + owed
        within = shares[:, block, block].permute(1, 2, 0)[..., None]
        for index, tap in enumerate(range(start, start + len(wanted))):
            torch.clamp((wanted[index] / scale[tap]).round_(), low[tap], high[tap], out=steps[tap])
            torch.addcmul(values[tap], steps[tap], scale[tap], value=-1, out=errors[tap])
            wanted.addcmul_(within[index], errors[tap])
    return steps[order.argsort()].movedim(0, 2)
