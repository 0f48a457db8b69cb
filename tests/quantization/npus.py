"""The example's NPU, and others like it."""

import torch
from quantization.any_chip import Deployed
from support import ROOT

import etbackend
from etbackend import op
from etbackend._loading import import_file
from etbackend.numerics import decibels
from etbackend.quantization import INT8, INT16

example = import_file(ROOT / "examples" / "integer_npu.py")
BOTH = [INT8, INT16]
FUNCTIONS = "sigmoid tanh exp rsqrt reciprocal erf relu clamp.default"


def chip(names, shared="view permute", base=etbackend.Simulator, schemes=BOTH, **members):
    @op(*names.split(), check=example.fits, quantized=schemes)
    @op(*shared.split(), check=example.fits, quantized=example.SHARED)
    def more(self, node): ...

    return type("AnyChip", (base,), {"more": more, "legalize": True} | members)()


def with_tables(**members):
    return type("AnyChip", (example.Npu,), members)()


def with_functions(more="", without=""):
    names = f"linear bmm add.Tensor sub.Tensor mul.Tensor sum mean.dim maximum {FUNCTIONS} {more}"
    kept = " ".join(name for name in names.split() if name not in without.split())
    return chip(kept, "view permute amax cat.default slice.Tensor")


def with_softmax():
    """It has no reduction, and no function but the softmax."""

    @op("_softmax", quantized=[INT8.fixed(1 / 256, -128), INT16.fixed(1 / 32768, 0)])
    def softmax(self, node): ...

    return chip("linear bmm add.Tensor mul.Tensor", softmax=softmax)


def deployed(backend, model, calls, prefer=INT16, **options):
    program = etbackend.quantize(
        model.eval(), calls[0], backend, calibration=calls, prefer=prefer, **options
    )
    return Deployed(backend, program, calls[0], least=25)


def closeness(run, model, calls):
    """Return the decibels to float of what runs in the runtime."""
    with torch.no_grad():
        got, want = (torch.stack([f(*call).clone() for call in calls]) for f in (run.loaded, model))
    return decibels(got, want.nan_to_num(0))
