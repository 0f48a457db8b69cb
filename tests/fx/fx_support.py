"""Quantizers and checks that the FX tests share. None of them imports ExecuTorch."""

import contextlib

import torch
from torch import nn
from torch.nn import functional as F
from torchao.quantization.pt2e import (
    FakeQuantize,
    MinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
    PerChannelMinMaxObserver,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

aten = torch.ops.aten
LAYERS = (aten.linear.default, aten.conv1d.default, aten.conv2d.default)
LOOKUP = (aten.embedding.default,)


class Weights(Quantizer):
    """Quantizes the weights of some operators to int8, and nothing else."""

    def __init__(self, ops=LAYERS + LOOKUP, *, per_channel=True, qat=False):
        self.ops = ops
        observer = PerChannelMinMaxObserver if per_channel else MinMaxObserver
        if qat:
            observer = FakeQuantize.with_args(observer=MovingAveragePerChannelMinMaxObserver)
        self.spec = QuantizationSpec(
            dtype=torch.int8,
            quant_min=-127,
            quant_max=127,
            qscheme=torch.per_channel_symmetric if per_channel else torch.per_tensor_symmetric,
            ch_axis=0 if per_channel else None,
            observer_or_fake_quant_ctr=observer,
        )

    def annotate(self, model):
        for node in model.graph.nodes:
            if node.target in self.ops:
                weight = node.args[0 if node.target in LOOKUP else 1]
                # Training with a batch norm expects an entry for the input too.
                specs = {node.args[0]: None, weight: self.spec}
                annotation = QuantizationAnnotation(specs, _annotated=True)
                node.meta["quantization_annotation"] = annotation
        return model

    def validate(self, model):
        pass


class Translator(nn.Module):
    """One table serves the encoder, the decoder and the output projection, each through a slice."""

    def __init__(self, spans=((0, 192), (0, 256), (0, 256)), rows=256, width=32):
        super().__init__()
        self.shared = nn.Embedding(rows, width, padding_idx=1)
        self.spans = spans

    def forward(self, source, target):
        encoder, decoder, output = (self.shared.weight[start:end] for start, end in self.spans)
        hidden = F.embedding(source, encoder).mean(1, keepdim=True) + F.embedding(target, decoder)
        return F.linear(hidden.tanh(), output)


def tokens():
    return torch.randint(64, (2, 5)), torch.randint(64, (2, 3))


def exported(model, *args, **options):
    return torch.export.export(model, args, **options).module()


def quantize(model, args, quantizer=None, *, between=lambda prepared: prepared, **options):
    prepared = between(prepare_pt2e(exported(model, *args), quantizer or Weights()))
    with torch.no_grad():
        prepared(*args)
    return convert_pt2e(prepared, **options)


def targets(module):
    """The names of the tensors that the graph reads."""
    return {node.target for node in module.graph.find_nodes(op="get_attr") if node.users}


def trained_norm(norm):
    """Give a batch norm statistics that make folding it matter."""
    with torch.no_grad():
        for tensor in (norm.weight, norm.running_var):
            tensor.uniform_(0.3, 3)
        for tensor in (norm.bias, norm.running_mean):
            tensor.normal_()
    return norm


@contextlib.contextmanager
def unchanged(*modules):
    """Assert that the block leaves the modules' structure, graphs and values as they were."""

    def snapshot(module):
        state = module.state_dict(keep_vars=True)
        return (
            [(name, id(part), sorted(vars(part))) for name, part in module.named_modules()],
            [(name, id(tensor), tensor.tolist()) for name, tensor in state.items()],
            [name for name, _ in module.named_buffers()],
            str(getattr(module, "graph", "")),
            getattr(module, "code", ""),
            type(module).forward,
        )

    before = [snapshot(module) for module in modules]
    yield
    assert [snapshot(module) for module in modules] == before
