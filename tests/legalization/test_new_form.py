"""A whole new form, by the recipe in docs/architecture.md: channels padded to a multiple of 16."""

from dataclasses import dataclass, replace

import pytest
import torch
from quantization.any_chip import Deployed, chip
from torch import nn

from etbackend import Unsupported, forms, op
from etbackend._compat import exir
from etbackend.forms.form import Conversion, Exact, Form, Wrapping, require

PAD = exir.edge_ops.aten.constant_pad_nd.default


@dataclass(frozen=True)
class Padded(Exact):
    """A tensor with so many more elements at the end of each axis."""

    extra: tuple[int, ...]
    missing = "its channels are not padded"

    @classmethod
    def along(cls, value, *axes):
        return cls(tuple(-n % 16 if dim in axes else 0 for dim, n in enumerate(value.shape)))

    def encoder(self, sign=1):
        return Conversion(PAD, ([n for more in reversed(self.extra) for n in (0, sign * more)],))

    def decoder(self):
        return self.encoder(-1)

    def predict(self, value, views):
        return replace(value, shape=tuple(map(sum, zip(value.shape, self.extra, strict=True))))


@dataclass(frozen=True)
class Padding(Form):
    channels_last: bool
    name = "padding"
    suffix = "_padded"

    @classmethod
    def of(cls, backend):
        return cls(backend.channels_last) if getattr(backend, "pads_channels", False) else None

    def requires(self, op, scheme=None):
        return op == "aten.convolution.default"

    def wrapping(self, node, views):
        axis = len(node.output.shape) - 1 if self.channels_last else 1
        result = Padded.along(node.output, axis)
        if not self.requires(node.op):
            require(node.op == "aten.relu.default", "it needs its channels as they are")
            return Wrapping({"self": result}, result)
        require(node.args["groups"] == 1 and node.args["bias"], "it is no plain layer")
        axes = {"input": [axis], "weight": [0, axis], "bias": [0]}
        return Wrapping({name: Padded.along(node.args[name], *axes[name]) for name in axes}, result)

    def converts(self, node):
        return node.target is PAD

    def merge(self, conversion, work):
        """What was cropped is padded again with zeros, where its readers have weights of zero."""
        crop = work.previous(conversion)
        if crop in work.made and conversion in work.made and crop.target is PAD:
            both = zip(crop.args[1], conversion.args[1], strict=True)
            work.skip_previous(conversion, list(map(sum, both)))


def padded_chip(channels_last):
    def check(node):
        channels = node.output.shape[-1 if node.channels_last else 1]
        return channels % 16 == 0 or Unsupported("it has odd channels")

    declarations = op("convolution", check=check), op("relu", "constant_pad_nd", "permute")
    return chip(*declarations, pads_channels=True, channels_last=channels_last)


@pytest.fixture(autouse=True)
def with_the_form(monkeypatch):
    monkeypatch.setattr(forms, "FORMS", [forms.Layout, Padding, forms.IntegerForm])


def deployed(*layers, channels_last=False):
    x = torch.randn(1, 3, 5, 6)
    return Deployed(padded_chip(channels_last), nn.Sequential(*layers), (x,), least=100)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_net_is_padded_once_and_cropped_once(channels_last):
    run = deployed(nn.Conv2d(3, 5, 3), nn.ReLU(), nn.Conv2d(5, 20, 1), channels_last=channels_last)
    inner = ["constant_pad_nd", "convolution", "relu", "convolution", "constant_pad_nd"]
    assert run.whole == (["permute", *inner, "permute"] if channels_last else inner)
    weights = [node.args["weight"] for node in run.nodes if "weight" in node.args]
    shapes = [(16, 3, 3, 16), (32, 1, 1, 16)] if channels_last else [(16, 16, 3, 3), (32, 16, 1, 1)]
    assert [(weight.shape, weight.is_constant) for weight in weights] == [(s, True) for s in shapes]


def test_what_cannot_have_the_form_is_left_as_it_was_with_the_reason():
    run = deployed(nn.Conv2d(3, 6, 1), nn.Conv2d(6, 6, 3, groups=3))
    assert run.host == ["convolution"] and "it is no plain layer" in run.reasons
    assert run.ops == ["constant_pad_nd", "convolution", "constant_pad_nd"]
