"""Small models that between them reach every kernel of the C++ runtime.

The sizes are not multiples of any tile, and some are larger than one block.
"""

import copy
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Registers torch.ops.quantized_decomposed.
from quantization.intx_models import quantized
from support import Model
from torch import nn, randn
from torch.export import Dim
from torch.nn import functional as F

import etbackend
from etbackend.sample import SampleBackend

attend = F.scaled_dot_product_attention
MODELS = {}


@dataclass
class Example:
    model: nn.Module
    calls: list[tuple]
    dynamic_shapes: Any = None

    def lower(self, backend):
        shapes = self.dynamic_shapes and (self.dynamic_shapes,)
        partitioner = etbackend.AutoTagPartitioner(backend)
        return etbackend.lower(self.model, self.calls[0], partitioner, dynamic_shapes=shapes)

    @functools.cached_property
    def lowered(self):
        return self.lower(SampleBackend(owns_state=True))

    @functools.cached_property
    def pte(self):
        return self.lowered.to_executorch().buffer


def example(build, name=None):
    @functools.cache
    def seeded():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return build()

    MODELS[name or build.__name__] = seeded
    return build


def of(function, *inputs, **attributes):
    return Example(Model(function, **attributes), [inputs])


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


@example
def linear_layers():
    def forward(m, x, deep):
        fused = [f(m.wide(x)) for f in (F.relu, F.gelu, F.silu, F.relu6, torch.tanh, torch.sigmoid)]
        residual = F.gelu(m.square(x) + x, approximate="tanh")
        rows = [m.square(x[0, :count]) for count in range(1, 10)]
        return *fused, residual, *rows, m.deep(deep).relu(), m.square(x[0, 0])

    layers = {"wide": nn.Linear(19, 1061), "square": nn.Linear(19, 19), "deep": nn.Linear(1601, 37)}
    return of(forward, randn(2, 77, 19), randn(7, 1601), **layers)


@example
def matrix_products():
    def forward(m, a, b, v):
        square, empty = a[0, 0, :, :5], a[0, 0, :, :0]
        return (
            *(a @ b, a @ b[0], a[0, 0] @ b, a @ v, v @ b, v @ v, a @ a.transpose(-1, -2)),
            torch.bmm(b.transpose(1, 2), b),
            *(torch.addmm(bias, square, square) for bias in (v[:5], square, square[:, :1], v[0])),
            torch.addmm(square, square, square, beta=0.5, alpha=2),
            F.linear(a, v),
            empty @ empty.T,
        )

    return of(forward, randn(2, 1, 5, 7), randn(3, 7, 35), randn(7))


@example
def attention():
    def forward(m, q, k, v, keep, bias):
        return (
            attend(q, k, v),
            attend(q, k, v, keep, scale=0.3),
            attend(q, k, v, bias),
            attend(q, k, v, bias[..., :1]),
            attend(q, k, v, is_causal=True),
            attend(k, q, q, is_causal=True),
            attend(q, k[:, :2], v[:, :2], keep, enable_gqa=True),
            attend(q, k[:1, :1], v[:1, :1]),
            attend(q[0, 0], k[0, 0], v[0, 0]),
        )

    keep = torch.rand(2, 1, 53, 21) > 0.3
    keep[:, :, 4] = False  # A query that may see no key.
    q, k, v = randn(2, 4, 53, 9), randn(2, 4, 21, 9), randn(2, 4, 21, 18)
    return of(forward, q, k, v, keep, randn(4, 1, 21))


@example
def convolutions():
    def forward(m, x, line, volume):
        block = F.relu(m.norm(m.same(x)) + x)
        depthwise = F.silu(m.depthwise(block) + x)
        return depthwise, *(layer(block) for layer in m.layers), m.line(line), m.volume(volume)

    layers = nn.ModuleList(
        [
            nn.Conv2d(6, 37, 1),
            nn.Conv2d(6, 4, 1, stride=2, bias=False),
            nn.Conv2d(6, 4, 1, groups=2),
            nn.Conv2d(6, 9, (3, 2), (2, 1), (2, 0), (1, 3), groups=3),
            nn.Sequential(nn.Conv2d(6, 6, 3, 2, 1, groups=6), batch_norm(6), nn.ReLU6()),
            nn.Conv2d(6, 12, 3, groups=6),
            nn.Sequential(nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2), batch_norm(4)),
        ]
    )
    others = {
        "depthwise": nn.Conv2d(6, 6, 3, padding=1, groups=6),
        "line": nn.Conv1d(3, 5, 4, 2, 1),
        "volume": nn.Conv3d(2, 3, 2, padding=1),
    }
    inputs = randn(2, 6, 13, 11), randn(2, 3, 17), randn(1, 2, 3, 4, 5)
    same = nn.Conv2d(6, 6, 3, padding=1)
    return of(forward, *inputs, same=same, norm=batch_norm(6), layers=layers, **others)


@example
def convolutions_in_tiles():
    def forward(m, x):
        return F.relu(m.norm(m.same(x)) + x), m.valid(x), F.silu(m.padded(x))

    layers = {"valid": nn.Conv2d(32, 48, 3), "padded": nn.Conv2d(32, 32, 3, padding=(2, 0))}
    same = nn.Conv2d(32, 32, 3, padding=1, bias=False)
    return of(forward, randn(3, 32, 13, 10), same=same, norm=batch_norm(32), **layers)


@example
def packed_weights():
    def forward(m, x, tokens):
        fused = F.gelu(m.square(x) + x)
        return fused, *(layer(x) for layer in m.layers), *(table(tokens) for table in m.tables)

    forms = [(4, 32, True), (8, 0, True), (3, 20, False), (8, 16, False)]
    layers, tables = nn.ModuleList(), nn.ModuleList()
    for bits, group, symmetric in forms:
        layer, table = nn.Linear(160, 67, bias=symmetric), nn.Embedding(21, 160)
        if bits == 4:  # Its scales then have 16 bits.
            layer, table = layer.bfloat16().float(), table.bfloat16().float()
        for dynamic in (False, True):
            own = copy.deepcopy(layer)
            layers.append(quantized(own, bits, group, dynamic=dynamic, symmetric=symmetric))
        tables.append(quantized(table, bits, group, symmetric=symmetric))
    square = quantized(nn.Linear(160, 160), dynamic=True)
    x, tokens = randn(155, 160), torch.tensor([[20, 0, 16], [15, 3, 3]], dtype=torch.int32)
    x[1], x[2], x[3], x[4, 7] = 0, x[2].abs(), -x[3].abs(), math.nan
    return of(forward, x, tokens, square=square, layers=layers, tables=tables)


@example
def packed_halves():
    def forward(m, x):
        return m.brain(x.bfloat16()), m.half_(x.half()), m.half_((x / 4096).half()) * 4096

    brain, half = (nn.Linear(64, 40, bias=False).to(t) for t in (torch.bfloat16, torch.float16))
    layers = {"brain": quantized(brain, dynamic=True), "half_": quantized(half, dynamic=True)}
    return of(forward, randn(9, 64) * 3, **layers)


@example
def grouped_cache():
    def forward(m, x, positions):
        def repeated(cache):
            return cache[:, :, None].expand(1, 2, 3, 40, 20).reshape(1, 6, 40, 20)

        m.keys.index_copy_(2, positions, x[:, :2])
        m.values[:, :, positions - 40] = x[:, 2:4]
        seen = torch.arange(40) <= positions[:, None]
        return attend(x, repeated(m.keys), repeated(m.values), seen)

    caches = {name: nn.Buffer(torch.zeros(1, 2, 40, 20)) for name in ("keys", "values")}
    spans = [(0, 7), (7, 8), (8, 9), (9, 39), (39, 40), (2, 4)]
    calls = [(randn(1, 6, end - first, 20), torch.arange(first, end)) for first, end in spans]
    length = Dim("length", max=32)
    return Example(Model(forward, **caches), calls, ({2: length}, {0: length}))


@example
def pooling():
    def forward(m, x, volume):
        return (
            F.max_pool2d(x, 3, 2, 1),
            *F.max_pool2d(x[0], (2, 3), (3, 2), 1, (2, 1), ceil_mode=True, return_indices=True),
            *F.max_pool3d(volume, 2, return_indices=True),
            *F.adaptive_max_pool2d(x, (4, 3), return_indices=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool3d(volume, 2, divisor_override=3),
            F.adaptive_avg_pool2d(x, (4, 3)),
            F.adaptive_avg_pool3d(volume, (2, 3, 2)),
        )

    image = randn(2, 5, 10, 7).contiguous(memory_format=torch.channels_last)
    return of(forward, image, randn(1, 2, 5, 4, 5))


@example
def rows_and_elements():
    def forward(m, x, long):
        extremes = torch.cat([x.flatten() * 30, m.special])
        functions = F.relu, F.silu, F.relu6, torch.tanh, torch.sigmoid, lambda t: t**2 + t**3
        return (
            *(f(extremes) for f in functions),
            *(F.gelu(x * 4), F.gelu(x * 4, approximate="tanh"), torch.tanh(x / 1000) * 1000),
            *(x + x[0], x[:, :1] - x, x * x[..., :1], 2 / x, x * 3, x.mT / x[:1].mT, long * long),
            *((x * 50).softmax(-1), long.softmax(0), m.special.softmax(0), x.softmax(1)),
            *(m.norm(x + 10), F.layer_norm(x, (5, 19)), x.mean((1, 2)), long.mean(0, True)),
            torch.round(x, decimals=1),
        )

    norm = nn.LayerNorm(19)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    special = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1e12, -1e12])
    return of(forward, randn(3, 5, 19), randn(70001), norm=norm, special=special)


@example
def movement():
    def forward(m, x, ids):
        turned, bags = x.permute(2, 0, 1), (ids.flatten(), m.table.weight, m.offsets)
        return (
            *(F.embedding_bag(*bags, mode=mode, padding_idx=1) for mode in ("sum", "mean", "max")),
            F.embedding_bag(*bags, mode="sum", per_sample_weights=x[0, 0, :6]),
            *(turned, turned.reshape(-1, 3), turned[1:-1:2, :, -3:], *turned.split([2, 5])),
            *(x[:, :1].expand(2, -1, 4, -1), x[:1, :1].squeeze((0, 1)), x.unsqueeze(-2), x[:, 9:]),
            *(m.table(ids), m.table(ids.int()), ids.T.clone(), (x > 0).permute(1, 0, 2)),
            *(
                *x.sort(1, descending=True),
                *ids.sort(),
                x.median(),
                *x.median(0),
                *x.median(2, True),
            ),
        )

    inputs = randn(3, 5, 7), torch.randperm(6).view(2, 3)
    return of(forward, *inputs, table=nn.Embedding(6, 5), offsets=torch.tensor([0, 3, 3]))


@example
def quantization():
    ops = torch.ops.quantized_decomposed

    def forward(m, x):
        grid, channels = (0.02, 3, 0, 255, torch.uint8), (m.scales, m.zeros, 1, -99, 99, torch.int8)
        codes = ops.quantize_per_tensor(x, *grid)
        per_channel = ops.quantize_per_channel(x, *channels)
        weight = ops.dequantize_per_channel(m.codes, *channels)
        measured = m.scales[0], m.zeros[0], -128, 127, torch.int8
        snapped = ops.dequantize_per_tensor.tensor(
            ops.quantize_per_tensor.tensor(x, *measured), *measured
        )
        return (
            codes,
            per_channel,
            *ops.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8),
            *ops.choose_qparams.tensor(x / 100, 0, 255, 0.01, torch.uint8),  # Its step is `eps`.
            snapped,
            F.linear(ops.dequantize_per_tensor(codes, *grid), weight),
        )

    codes = torch.randint(-99, 99, (4, 5), dtype=torch.int8)
    scales, zeros = torch.rand(5) / 50 + 0.01, torch.arange(5)
    return of(forward, randn(3, 5), codes=codes, scales=scales, zeros=zeros)


def in_dtype(dtype):
    def forward(m, x, keep):
        products = F.linear(x, m.weight, m.weight[:, 0]), x @ x.mT, x.sort(-1).values
        if not dtype.is_floating_point:
            return products
        heads = (
            attend(x, x[:, :1], x[:, :1], keep, enable_gqa=True),
            attend(x, x, x, is_causal=True),
        )
        layers = F.silu(x), F.gelu(x), x.softmax(-1), x.log_softmax(1), F.layer_norm(x, (4,))
        images = F.conv2d(x, m.weight.view(3, 2, 1, 2)), F.avg_pool2d(x, 2), F.max_pool3d(x, 2)
        return *products, *heads, *layers, *images

    scale = 1 if dtype.is_floating_point else 9
    x, weight = ((randn(shape) * scale).to(dtype) for shape in ((1, 2, 5, 4), (3, 4)))
    return of(forward, x, torch.rand(5, 5) > 0.4, weight=weight)


for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.int32, torch.int64):
    example(functools.partial(in_dtype, dtype), str(dtype).removeprefix("torch."))


@example
def dynamic_shapes():
    def forward(m, x, image):
        batch, length, _ = x.shape
        heads = m.linear(x).view(batch, length, 2, 4).transpose(1, 2)
        mixed = attend(heads, heads, heads, is_causal=True).transpose(1, 2).reshape(batch, -1, 8)
        hidden = F.layer_norm(m.linear(mixed) + x, (8,)) + torch.arange(length)[:, None] * length
        pooled = F.avg_pool2d(m.conv(image).relu(), 1)
        return (
            hidden @ x.mT,
            torch.cat([hidden, x], 1).sin(),
            x[:, -1:].expand(-1, length, -1),
            pooled,
            *(x.var(1), x.cumsum(1), F.group_norm(image, 3), F.pad(x.flip(1), (0, 0, -1, 2))),
            (torch.arange(length) - 5) % batch,
        )

    calls = [(randn(b, n, 8), randn(b, 3, n, 5)) for b, n in ((3, 7), (2, 60), (4, 3))]
    batch, length = Dim("batch", min=2, max=4), Dim("length", min=3, max=60)
    model = Model(forward, linear=nn.Linear(8, 8), conv=nn.Conv2d(3, 4, 3, padding=1))
    return Example(model, calls, ({0: batch, 1: length}, {0: batch, 2: length}))


@example
def state():
    def forward(m, x, position):
        m.cache.index_copy_(0, position, x)
        before = m.older.clone()
        m.older.copy_(m.recent)
        m.recent.add_(x[0])
        return m.cache.sum(0) + before * m.recent

    buffers = {"cache": torch.zeros(4, 3), "older": randn(3), "recent": randn(3)}
    model = Model(forward, **{name: nn.Buffer(value) for name, value in buffers.items()})
    return Example(model, [(randn(1, 3), torch.tensor([i])) for i in (2, 0, 3, 2)])


@example
def integers():
    def forward(m, x, y, small, flags):
        return (
            *(x % y, x % -3, 7 % y, x.fmod(y), x // y, x.div(y, rounding_mode="trunc"), x**3),
            *(small % -3, small * small, small > 300, small > 2.5, small.bitwise_left_shift(y)),
            *(small.sum(dtype=torch.int8), small.cumsum(0), small.prod(), small.clamp(max=0.5)),
            *(~flags, flags + flags.flip(0), flags.sort().values, flags.amax(), x.argmin()),
            torch.arange(0.1, -7.9, -4.0, dtype=torch.int8),
        )

    x, y = torch.tensor([-7, 7, -6, 0, -(2**40) - 1]), torch.tensor([3, -3, -2, 5, 9])
    return of(forward, x, y, torch.tensor([-128, 127, -1, 45, 100], dtype=torch.int8), x > 0)


@example
def numbers_beside_16_bits():
    def forward(m, *tensors):
        return [
            result
            for x in tensors
            for result in (x > 0.8, x == 0.8, x <= m.limit, x.clamp(max=0.8) < 0.8, x / 1e5 * 1e5)
        ]

    x = torch.tensor([0.8, 0.79, 0.81, 300])
    return of(forward, x.half(), x.bfloat16(), limit=torch.tensor(0.8))


@example
def scattering():
    def forward(m, x, index, columns):
        reductions = [
            x.scatter_reduce(1, index, x.flip(0), how, include_self=how in ("sum", "amin"))
            for how in ("sum", "prod", "mean", "amax", "amin")
        ]
        return (
            *reductions,
            (x * 9).long().scatter_reduce(1, index, index - 9, "mean"),
            x[0, 0].gather(0, index[0] * 0),
            F.fold(columns, (4, 5), (2, 3), padding=1, stride=(2, 1)),
            F.pad(x, (-2, 3, 1, -1), value=7),
            x.slice_scatter(x[:1].clone().copy_(index[0, 0]), 0, 1, 2),
        )

    index = torch.tensor([[0, 0, 3], [2, 1, 2]])
    return of(forward, randn(3, 4), index, randn(2, 12, 15))


@example
def gradients():
    aten, everything = torch.ops.aten, [True] * 3

    def forward(m, x, dy, ids):
        window = [2, 2], [1, 2], [0, 1]
        pooled, where = F.max_pool2d(x, *window, return_indices=True)
        _, *by_group = aten.native_group_norm(x, m.scale, m.scale, 2, 4, 15, 2, 1e-5)
        _, *by_row = aten.native_layer_norm(x, [3], m.row, m.row, 1e-5)
        sliding = [4], [1, 1], [1, 1], [1, 1]
        return (
            aten.max_pool2d_with_indices_backward(pooled, x, *window, [1, 1], False, where),
            aten.avg_pool2d_backward(pooled, x, *window, False, False, None),
            aten._adaptive_avg_pool2d_backward(pooled, x),
            *aten.native_group_norm_backward(dy, x, *by_group, m.scale, 2, 4, 15, 2, everything),
            *aten.native_layer_norm_backward(dy, x, [3], *by_row, m.row, m.row, everything),
            *aten.convolution_backward(dy, x, m.weight, *sliding, False, [0, 0], 2, everything),
            *aten.convolution_backward(dy, x, m.weight, *sliding, True, [0, 0], 2, everything),
            aten.embedding_dense_backward(dy[0, 0], ids, 4, 1, True),
        )

    weights = {"scale": randn(4), "row": randn(3), "weight": randn(4, 2, 3, 3)}
    ids = torch.tensor([2, 1, 2, 0, 2])
    calls = [(randn(2, 4, 5, 3), randn(2, 4, 5, 3), ids) for _ in range(2)]
    return Example(Model(forward, **weights), calls)


@example
def resizing():
    def forward(m, *images):
        sizes = (4, 13), (9, 3)
        return [
            *(F.interpolate(x, s, mode="bilinear", antialias=True) for x in images for s in sizes),
            torch.ops.aten.upsample_bilinear2d.vec(images[0], [4, 13], True, None),
        ]

    return of(forward, randn(1, 2, 9, 8), torch.randint(256, (1, 2, 9, 8), dtype=torch.uint8))


@example
def spectra():
    def forward(m, x, mask):
        z, exact = torch.fft.rfft(x), torch.fft.rfft(x.double())
        frames = torch.stft(x, 8, 4, window=mask[:8], onesided=False, return_complex=True)
        moved = torch.cat([z.flip(1), F.pad(z, (1, -1))]).T[2:].masked_fill(mask[2:, None] > 0, 0)
        return (
            *(z.abs(), z.angle().cos(), z.real, z.imag, frames.imag, moved.imag, z.mean(0).real),
            *(torch.fft.irfft(z * mask), torch.fft.irfft(z * (mask > 0), 20)),
            exact.unfold(1, 3, 2).cumsum(0).abs(),
        )

    return of(forward, randn(2, 16), randn(9))


@example
def registry_elements():
    def forward(m, x, y, n):
        unary = "abs acos asin asinh atan atanh ceil cos cosh erf exp expm1 floor isinf isnan log "
        unary += (
            "log10 log1p log2 logical_not logit neg reciprocal round rsqrt sign sin sinh sqrt tan"
        )
        binary = "eq ne ge gt le lt fmod remainder pow"
        bits = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
        pairs = "atan2 maximum minimum floor_divide logical_and logical_or logical_xor"
        return (
            *(getattr(torch, name)(x) for name in unary.split()),
            *(getattr(torch, name)(x, other) for name in binary.split() for other in (y, 0.6)),
            *(getattr(torch, name)(n, other) for name in bits.split() for other in (n.flip(0), 2)),
            *(getattr(torch, name)(x, y) for name in pairs.split()),
            *(~n, n + 2, n * x, n / 2, n - n.flip(0), 2**x, (x + 1).acosh(), (x * 9).trunc()),
            *(torch.add(x, y, alpha=2), torch.div(x, y, rounding_mode="floor"), x.to(torch.int32)),
            *(
                x.clamp(max=0.5),
                x.clamp(min=y),
                F.elu(x - y),
                F.leaky_relu(x - y),
                x.where(x > y, y),
            ),
        )

    return of(forward, torch.rand(3, 4), torch.rand(4) + 0.1, torch.tensor([1, 2, 5, 3]))


@example
def registry_layers():
    def forward(m, x, index):
        flat, line = x[0, 0], x[0, 0, 0]
        spread = index.expand(5, 3)
        return (
            *(
                x.log_softmax(1),
                x.amax((1, 2)),
                x.amin(0),
                (x > 2).any(),
                (x > 2).any(1),
                x.argmax(),
            ),
            *(
                x.argmin(1),
                x.cumsum(2),
                x.max(),
                *x.max(1),
                x.min(),
                *x.min(2),
                x.mean(),
                x.mean(1),
            ),
            *(
                flat.prod(),
                x.prod(1),
                x.sum((0, 2)),
                *x.topk(2),
                x.var(1),
                torch.cdist(flat, flat, 1),
            ),
            *(
                F.pdist(flat),
                m.norm(x),
                F.group_norm(x, 2),
                F.instance_norm(x),
                x.repeat(1, 2, 1, 1),
            ),
            *(F.interpolate(x, scale_factor=2.0), F.interpolate(x, (7, 3), mode="bilinear")),
            F.grid_sample(x, x[..., :2], align_corners=False),
            *(F.pad(x, (1, 2, 2, 1), mode) for mode in ("constant", "reflect", "replicate")),
            *(
                x.diagonal(0, 1, 2),
                flat.gather(1, spread),
                x[:, index, :, index],
                x.unfold(3, 2, 2),
            ),
            *(
                x.index_select(2, index),
                flat.index_put((index,), line),
                line.as_strided((2, 2), (1, 2)),
            ),
            *(
                flat.scatter(1, spread, flat),
                flat.scatter(1, spread, 2),
                flat.scatter_add(1, spread, flat),
            ),
            *(
                flat.select_scatter(line, 0, 1),
                flat.slice_scatter(flat[:2], 0, 1, 3),
                torch.cat([x, x]),
            ),
            *(flat.masked_scatter(flat > 0, flat), torch.full_like(x, 2), line + torch.arange(6.0)),
            torch.view_as_real(torch.fft.rfft(flat)),
        )

    return of(forward, randn(2, 4, 5, 6), torch.tensor([2, 0, 3]), norm=batch_norm(4))
