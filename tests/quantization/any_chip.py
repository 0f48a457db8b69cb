"""A chip of any scheme and layout, which knows only what its nodes and values say."""

import torch
from support import Emitting, Model, graphs_of, host_ops, load
from torch import nn

import etbackend
from etbackend import Unsupported, op, pattern
from etbackend.numerics import decibels
from etbackend.quantization import INT8

CLAMPS = ["relu", "hardtanh"]
PRODUCTS = "convolution linear"
ARITHMETIC = "add.Tensor mul.Tensor mean.dim relu hardtanh clamp.default sigmoid hardswish"
MOVEMENT = "max_pool2d avg_pool2d view.default permute cat.default constant_pad_nd slice.Tensor"


class Simulator(Emitting):
    id = "AnyChip"


def chip(*declarations, base=Simulator, **members):
    """Return a backend with these `@op` and `@pattern` decorators on one method."""

    def instruction(self, node):
        return node

    for declare in reversed(declarations):
        declare(instruction)
    return type("AnyChip", (base,), {"instruction": instruction} | members)()


def npu(scheme=INT8, *more, check=None, without="", fuses=True, **members):
    """Return a typical chip for images, in one static scheme or in float."""

    def declare(names, form):
        kept = [name for name in names.split() if name not in without.split()]
        return op(*kept, check=check, quantized=form)

    layers = [name for name in (*PRODUCTS.split(), "add.Tensor") if name not in without.split()]
    fused = pattern(layers, CLAMPS, check=check, quantized=scheme)
    plain = (
        declare(f"{PRODUCTS} {ARITHMETIC}", scheme),
        declare(MOVEMENT, scheme and scheme.shared()),
    )
    members = {"legalize": True, "channels_last": True} | members
    return chip(*more, *plain, *[fused] * fuses, **members)


def only_2d(scheme=INT8):
    """Return a chip with no `linear`, and with a `relu` only as part of a 2-D convolution."""

    def check(node):
        return "conv" not in node.op or len(node.output.shape) == 4 or Unsupported("it is not 2-D")

    return npu(scheme, check=check, without="linear relu hardtanh clamp.default")


def net():
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU6())
    stem[1].running_mean.normal_(std=0.2)
    layers = {"stem": stem, "middle": nn.Conv2d(4, 4, 1), "head": nn.Linear(96, 5)}
    return Model(lambda m, x: m.head(m.middle(m.stem(x)).flatten(1)), **layers)


def line():
    """Return a net of 1-D convolutions, activations, a pool and a flattened `linear`."""
    torch.manual_seed(0)
    first = nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(2)
    second = nn.Conv1d(8, 6, 3, padding=1), nn.Hardswish(), nn.Conv1d(6, 4, 1), nn.Sigmoid()
    return nn.Sequential(*first, *second, nn.AvgPool1d(3), nn.Flatten(), nn.Linear(12, 5)).eval()


def short(op):
    return "+".join(part.split(".")[1].removesuffix("_copy") for part in op.split("+"))


class Deployed:
    """A program that has been lowered, and has matched in the runtime what it does in PyTorch."""

    def __init__(self, backend, program, *calls, lowered=None, least=40, **options):
        partitioner = etbackend.AutoTagPartitioner(backend, **options)
        self.program, self.backend = program, backend
        self.lowered = lowered or etbackend.lower(program, calls[0], partitioner)
        self.host = [short(n) for n in host_ops(self.lowered) if "." in n and "quantize" not in n]
        is_module = isinstance(program, torch.nn.Module)
        reference = program if is_module else program.module()
        self.loaded = run = load(self.lowered, backend)
        for call in calls:
            got, want = run(*call), reference(*call)
            pairs = zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]
            for self.output, wanted in pairs:
                assert self.output.shape == wanted.shape
                assert decibels(self.output, wanted) > least
        self.graphs = graphs_of(self.lowered)
        self.nodes = [node for graph in self.graphs for node in graph.nodes]
        self.ops = [short(node.op) for node in self.nodes]

    @classmethod
    def quantized(cls, backend, model, x, **options):
        """Quantize for the backend first, on the example and a stronger one."""
        calls = [(x,), (1.2 * x.flip(-1),)]
        program = etbackend.quantize(model.eval(), (x,), backend, calibration=calls, **options)
        return cls(backend, program, (x,))

    @property
    def report(self):
        return etbackend.explain(self.lowered).methods[0]

    @property
    def reasons(self):
        return " ".join(refusal.reason for refusal in self.report.refusals)

    @property
    def whole(self):
        """The operators of the one delegate that is all there is."""
        assert (len(self.graphs), self.host) == (1, []), self.report
        return self.ops
