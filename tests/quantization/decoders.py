"""Small decoders with a cache, and the way from those to a file for an NPU."""

import copy

import torch
from quantization import npus
from support import load
from torch import nn
from torch.nn import functional as F

import etbackend
from etbackend.numerics import decibels

WORDS, WIDTH, CONTEXT, CHUNK = 40, 32, 8, 3


class Layer(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.second = norm(WIDTH), norm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.keys, self.values = (nn.Buffer(torch.zeros(1, CONTEXT, WIDTH)) for _ in range(2))

    def forward(self, x, positions):
        y = self.first(x)
        self.keys[:, positions], self.values[:, positions] = self.key(y), self.value(y)
        visible = torch.arange(CONTEXT) <= positions[:, None]
        mixed = F.scaled_dot_product_attention(self.query(y), self.keys, self.values, visible)
        x = x + self.out(mixed)
        return x + self.down(F.gelu(self.up(self.second(x))))


class Decoder(nn.Module):
    """It has learned positions and a tied head. An `outlier` is added to one of its channels."""

    def __init__(self, norm=nn.LayerNorm, outlier=0.0, is_tied=True):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layer, self.norm = Layer(norm), norm(WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        if is_tied:
            self.head.weight = self.words.weight
        self.places.weight.data[:, 5] += outlier
        for each in (self.layer.first, self.layer.second, self.norm):
            for parameter in each.parameters():
                parameter.data += 0.2 * torch.randn(WIDTH)
            each.weight.data *= 1 + outlier / 6
            each.weight.data[5] = 0.1

    def forward(self, tokens, positions):
        x = self.layer(self.words(tokens) + self.places(positions), positions)
        return self.head(self.norm(x))


def sequences(count):
    """Return some of two chunks, and then single tokens to the end of the cache."""
    places = torch.arange(CONTEXT).split([CHUNK, CHUNK, 1, 1])
    return [
        [("prefill" if len(each) > 1 else "decode", (text[:, each], each)) for each in places]
        for text in torch.randint(WORDS, (count, 1, CONTEXT))
    ]


class OnChip:
    def __init__(self, model, chip=None, **options):
        self.model, chip, calibration = model.eval(), chip or npus.with_tables(), sequences(8)
        examples = dict(calibration[0])
        methods = dict.fromkeys(examples, model)
        self.programs = etbackend.quantize(
            methods, examples, chip, calibration=calibration, **options
        )
        self.lowered = etbackend.lower(
            self.programs, partitioner=etbackend.AutoTagPartitioner(chip)
        )
        self.loaded = load(self.lowered, chip)

    @property
    def accuracy(self):
        return etbackend.diagnostics.accuracy_of(self.lowered, "decode")

    def closeness(self):
        """Return the decibels to float of the runtime's decodes, which need the prefills' cache."""
        model, got, want = copy.deepcopy(self.model), [], []
        for method, args in (call for sequence in sequences(6) for call in sequence):
            results = self.loaded[method](*args).clone(), model(*args).detach()
            if method == "decode":
                got.append(results[0]), want.append(results[1])
        return decibels(torch.cat(got), torch.cat(want))
