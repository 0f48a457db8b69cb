"""Each rule against PyTorch, in each dtype that it allows. ETBACKEND_SAMPLES is how often."""

import os

import pytest
import torch
from legalization.rule_samples import aten, awkward, calls, for_the_host
from torch.utils._pytree import tree_leaves

from etbackend._ir.binding import bind
from etbackend.backend.operators import overload
from etbackend.host.correction import Case
from etbackend.host.kernels import CORRECTIONS
from etbackend.numerics import difference
from etbackend.rewrites import BUILT_IN, forms, integers
from etbackend.rewrites.rule import FLOATS, Declined, Rule, require
from etbackend.testing.case import seeded

pytestmark = pytest.mark.slow

MOST = int(os.environ.get("ETBACKEND_SAMPLES", "8"))
ELEMENTWISE = {"aten.add.Tensor", "aten.where.self", "aten.clamp.Tensor", "aten.tanh.default"}
ON_INTEGERS = {"aten.add.Tensor", "aten.sum.dim_IntList", "aten.lt.Scalar", "aten.cat.default"}
EVERY_KIND = (*FLOATS, torch.int64, torch.uint8, torch.complex64)
# Of an elementwise result's own size, however small. The others go by `difference`.
RELATIVE = {torch.float64: 1e-9, torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@pytest.fixture(autouse=True)
def plain_kernels():
    """In bfloat16, oneDNN's convolution lets a NaN leak into results that do not read it."""
    with torch.backends.mkldnn.flags(enabled=False):
        yield


def cases(rule, dtypes):
    if rule is forms.in_int32:
        return [(overload(name), torch.int64) for name in sorted(ON_INTEGERS)]
    names = rule.operators | (
        ELEMENTWISE if rule in (*forms.FOR_ELEMENTWISE, integers.as_table) else set()
    )
    dtypes = rule.dtypes or dtypes
    return [(overload(name), dtype) for name in sorted(names) for dtype in dtypes]


def results_of(rule, call):
    if rule is forms.in_int32 and not all(x.double().abs().max() < 1e6 for x in call.tensors):
        return None  # The search offers it only where the values provably fit.
    if rule.in_integers and not all(x.isfinite().all() for x in call.tensors):
        return None
    if rule is integers.div_by_rough_reciprocal and not call.run()[0].isfinite().all():
        return None  # Integers hold no infinite result either.
    try:
        with seeded():  # For dropout.
            return rule.apply(call.op, bind(call.op, call.args, call.kwargs))
    except Declined:
        return None


def widened(x):
    return x.double() if x.is_floating_point() else x


def fault(rule, call, results):
    """A result may differ from PyTorch's only if it is as near to the answer in float64."""
    for index, (got, want) in enumerate(zip(results, seeded()(call.run)(), strict=False)):
        if (got.dtype, got.shape) != (want.dtype, want.shape) or not want.is_floating_point():
            problem = difference(got, want).problem
        else:
            wide = call.map(widened) if call.op.namespace == "aten" else call  # Others refuse it.
            exact = seeded()(wide.run)()[index]
            is_elementwise = forms.is_elementwise(call.op)
            problem = (imprecise if is_elementwise else inexact)(rule, call, got, want, exact)
        if problem:
            return problem
    return None


def imprecise(rule, call, got, want, exact):
    limits, operands = torch.finfo(want.dtype), [x.double().abs() for x in call.tensors]
    slack = RELATIVE[want.dtype] * exact.abs().nan_to_num(0, 0) + 4 * limits.tiny
    if call.op is aten.gelu.default:  # PyTorch too adds the tail to 1.
        slack = slack + 2 * limits.eps * operands[0].nan_to_num(0, 0)
    if call.kwargs.get("alpha", 1) != 1 or call.op is aten.softshrink.default:  # Terms cancel.
        slack = slack + 8 * limits.eps * operands[0].nan_to_num(0, 0)
    if rule.in_integers and not rule.limit:  # A step is of the operand's size, not the result's.
        slack = slack + 4 * limits.eps * operands[0]
    slack = slack + (rule.tolerance or 0)  # An approximation says how near it is.
    if "near 0" in rule.limit:
        slack = slack + 2 * limits.eps
    if "of the bounds" in rule.limit:
        bounds = list(bind(call.op, call.args, call.kwargs).values())[1:]
        slack = slack + 4 * limits.eps * max(map(abs, bounds))
    good = ((got.double() - exact).abs() <= slack) | (got == want) | (got.isnan() & want.isnan())
    if "subnormal" in rule.limit:
        good |= operands[1] < limits.tiny
    if "minus infinity" in rule.limit:
        good |= call.tensors[0].isneginf()
    if good.all():
        return None
    given = [x.expand(got.shape)[~good][0].item() for x in call.tensors]
    return f"{got[~good][0].item()} for {given}, not {want[~good][0].item()}"


def inexact(rule, call, got, want, exact):
    if not difference(got, want).problem or difference(want, exact.to(want.dtype)).problem:
        return None  # The second is a call that PyTorch itself gets wrong.
    return difference(got, exact.to(want.dtype)).problem


def faults(rule, dtypes=(*FLOATS, torch.int64), more=()):
    tried = 0
    for call in (call for call in more if str(call.op) in rule.operators):
        if results := results_of(rule, call):
            tried += 1
            yield from filter(None, [fault(rule, call, results)])
    for op, dtype in cases(rule, dtypes):
        applied = (call for call in calls(op, dtype) if results_of(rule, call))
        for call, _ in zip(applied, range(MOST * (4 if dtype == torch.float32 else 1))):  # noqa: B905
            tried += 1
            variants = [] if rule is forms.in_int32 else awkward(call)
            for label, each in [("as it is", call), *variants]:
                if (results := results_of(rule, each)) and (problem := fault(rule, each, results)):
                    yield f"{call}, {label}: {problem}"
    if not tried:
        yield "no sample reaches it"


@pytest.mark.parametrize("rule", BUILT_IN, ids=lambda rule: rule.name)
def test_a_rule_gives_what_its_operator_does(rule, monkeypatch):
    monkeypatch.setattr(
        integers, "is_constant", lambda x: x.numel() == 1
    )  # No operand is fake here.
    found = list(faults(rule))
    assert not found, "\n".join([f"{len(found)} faults:", *found[:: len(found) // 4 + 1]])


@pytest.mark.parametrize("correction", CORRECTIONS, ids=lambda each: each.rule.name)
def test_a_correction_gives_what_its_operator_does(correction, monkeypatch):
    monkeypatch.setattr("etbackend._compat.exir.PADDING_CROPS", False)  # So it applies on 1.6 too.

    def apply(op, arguments):
        with seeded():
            case = Case(arguments, tree_leaves(op(**arguments))[0])
        require(case.result.dtype != torch.complex32)  # PyTorch cannot compute in it.
        require(correction.when(case))
        return correction.for_case(case).apply(op, arguments)

    rule = Rule(apply, correction.rule.operators, is_general=True)
    found = list(faults(rule, EVERY_KIND, for_the_host()))
    assert not found, "\n".join([f"{len(found)} faults:", *found[:: len(found) // 4 + 1]])


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("softplus", lambda x, beta, threshold: (x * beta).exp().log1p() / beta),  # It overflows.
        ("log1p", lambda x: (x + 1).log()),  # It loses a small operand.
        ("relu", lambda x: (x + x.abs()) / 2),  # It makes NaN of minus infinity.
        ("_safe_softmax", lambda x, dim: x.softmax(dim)),  # And so does this of a masked row.
        ("_softmax", lambda x, dim, _: x.exp() / x.exp().sum(dim, keepdim=True)),
    ],
)
def test_the_proof_finds_a_careless_rule(name, function):
    found = list(faults(Rule(function, frozenset([f"aten.{name}.default"]), (torch.float32,))))
    assert found and found != ["no sample reaches it"]
