"""`@rewrite`, and turning legalization on."""

import pytest
import torch
import torch.nn.functional as F
from legalization.chips import Run, chip
from support import Model, delegated_ops
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError, Unsupported, rewrite

pytestmark = pytest.mark.slow

X = torch.randn(2, 4)


def test_a_method_adds_a_rule_that_chains_with_ours():
    @rewrite("tan")
    def tangent(self, x):
        return x.sin() / x.cos() * self.one

    backend = chip("sin cos reciprocal mul.Tensor clamp.default", tangent=tangent, one=1)
    assert "reciprocal" in Run(backend, Model(lambda m, x: x.tan()), (X,)).whole


def test_a_rule_replaces_ours_and_keeps_its_operator_whole():
    @rewrite("relu")
    def by_minimum(x):
        return -torch.minimum(-x, torch.zeros_like(x))

    @rewrite("hardsigmoid")
    def steps(x):
        return Unsupported("too wide") if x.shape[1] > 4 else (x * (1 / 6) + 0.5).clamp(0, 1)

    def forward(m, x):
        return F.hardsigmoid(x.relu()), F.hardsigmoid(torch.cat([x, x], 1))

    backend = chip("maximum minimum neg mul.Tensor add.Tensor div.Tensor clamp.default cat.default")
    made = Run(backend, Model(forward), (X,), rewrites=[by_minimum, steps]).whole
    assert made[:6] == ["neg", "minimum", "neg", "mul", "add", "clamp"] and made[-1] == "div"


def in_place(x):
    return x.clone().abs_()


@pytest.mark.once
@pytest.mark.parametrize(
    ("operator", "function", "message"),
    [
        ("relu", lambda x: x.abs(), "does not compute aten.relu.default.*elements differ"),
        ("sigmoid", lambda x: x.exp() / (1 + x.exp()), "does not compute.* it is nan, not 1"),
        ("relu", lambda x: x.abs().sum(0), r"gives float32\[4\] where float32\[2, 4\]"),
        ("relu", lambda x, y: x, r"cannot stand for aten.relu.default.*must take \(self\)"),
        ("relu", in_place, "works in place"),
        ("relu", lambda x: x if x.sum() > 0 else -x, "reads a tensor's values"),
    ],
)
def test_a_wrong_rule_is_an_error_that_names_it(operator, function, message):
    def mine(*args):
        return function(*args)

    partitioner = AutoTagPartitioner(chip("abs"), rewrites=[rewrite(operator)(mine)])
    with pytest.raises(EtBackendError, match=f"The rule .*mine .*{message}"):
        etbackend.lower(Model(lambda m, x: getattr(x, operator)()), (X,), partitioner)


@pytest.mark.once
def test_an_approximation_needs_a_tolerance_and_an_infinity_needs_finite_only():
    def rough(x):
        return x * (1.702 * x).sigmoid()

    def run(**options):
        @rewrite("relu", **options)
        def halves(x):
            return (x + x.abs()) * 0.5

        return Run(backend, model, (X,), tolerance=0.05, rewrites=[rule, halves])

    backend, model = chip("sigmoid mul.Tensor add.Tensor abs"), nn.Sequential(nn.ReLU(), nn.GELU())
    rule = rewrite("gelu", tolerance=0.2)(rough)
    with pytest.raises(EtBackendError, match=r"halves differs from aten\.relu.* at infin"):
        run()
    assert run(finite_only=True).whole == ["abs", "add", "mul", "mul", "sigmoid", "mul"]


def test_mistakes_in_declaring_a_rule():
    with pytest.raises(EtBackendError, match="needs at least one operator"):
        rewrite(in_place)
    with pytest.raises(EtBackendError, match="no operator 'rleu'"):
        rewrite("rleu")
    with pytest.raises(EtBackendError, match="is not a rule"):
        AutoTagPartitioner(chip("abs"), rewrites=[torch.abs])


@pytest.mark.parametrize(
    ("attribute", "option", "is_on"),
    [(True, False, False), (False, True, True), (lambda self: True, None, False)],
)
def test_it_is_on_only_where_it_is_asked_for(attribute, option, is_on):
    partitioner = AutoTagPartitioner(chip("maximum", legalize=attribute), legalize=option)
    lowered = etbackend.lower(nn.ReLU(), (X,), partitioner)
    assert delegated_ops(lowered) == [["aten.maximum.default"]] * is_on
