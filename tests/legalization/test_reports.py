"""The reports on a rewritten model speak of the operators that it called."""

import json
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from legalization.chips import Run, Twenty, chip
from quantization.any_chip import Deployed, npu
from support import Model, delegates
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner
from etbackend.simulation import Interpreter

pytestmark = [pytest.mark.slow, pytest.mark.once]

X = torch.randn(1, 3, 8)


def explained(backend, model, **options):
    lowered = etbackend.lower(model, (X,), AutoTagPartitioner(backend, **options))
    return etbackend.explain(lowered)


def blocks():
    def block():
        return nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.LayerNorm(8))

    def forward(m, x):
        return m.layers(x).cumprod(1)

    return Model(forward, layers=nn.Sequential(block(), block()))


def test_it_says_what_became_of_each_operator():
    explanation = explained(Twenty(), blocks())
    (method,) = explanation.methods
    silu = next(rewrite for rewrite in method.rewrites if rewrite.op == "aten.silu.default")
    assert (silu.count, silu.result()) == (2, "mul, exp, add, div")
    assert "m.layers(x)" in silu.sources[0]
    assert {rewrite.op.split(".")[1] for rewrite in method.rewrites} == {
        "linear",
        "silu",
        "layer_norm",
    }
    assert method.delegates[0].modules == ("layers.0", "layers.1")
    assert "does not declare it; no rule rewrites it:\n  aten.cumprod.default" in str(explanation)
    assert json.loads(explanation.to_json())["methods"][0]["rewrites"][0]["into"]


def test_a_lossy_rule_is_offered_by_name_and_shows_its_limit():
    operators, limit = "tanh mul.Tensor add.Tensor", "results near 0 have the absolute"
    report = Run(chip(operators), nn.Sigmoid(), (X,)).report
    assert f"lossy_rules=['sigmoid_from_tanh'] would rewrite it, but {limit}" in report
    report = Run(chip(operators, lossy_rules=["sigmoid_from_tanh"]), nn.Sigmoid(), (X,)).report
    assert f"aten.sigmoid.default: mul, tanh, add; {limit}" in report
    with pytest.raises(etbackend.EtBackendError, match="Did you mean 'sigmoid_from_tanh'"):
        AutoTagPartitioner(chip(operators), lossy_rules=["sigmoid_from_tan"])


def test_a_product_is_not_said_to_be_removed_with_its_idle_parts():
    run = Deployed.quantized(npu(), Model(lambda m, x: x @ x.mT), X)
    assert not [each for each in run.report.rewrites if "matmul" in each.op and not each.into]


def test_what_it_says_legalize_would_gain_comes_true():
    without = explained(Twenty(), blocks(), legalize=False)
    forecast, (after,) = without.methods[0].with_legalize, explained(Twenty(), blocks()).methods
    assert (forecast.delegates, forecast.host_operators) == (len(after.delegates), 1) == (1, 1)
    assert "With legalize = True: 1 delegate in place of" in str(without)
    assert after.with_legalize is None
    assert explained(chip("sin", legalize=False), nn.Softsign()).methods[0].with_legalize is None


def test_a_lowered_graph_keeps_no_partitioner_when_it_is_pickled():
    lowered = etbackend.lower(nn.ReLU(), (X,), AutoTagPartitioner(chip("sin", legalize=False)))
    assert not pickle.loads(
        pickle.dumps(lowered.exported_program().graph_module.meta["etbackend_target"])
    )


def test_advice_finds_what_pays_only_together_and_no_loss():
    def forward(m, x):
        x = x * x
        x = x.sin().cos() * x.tan()
        return (x * x).repeat(9, 1, 1).asinh().acosh()

    (method,) = explained(chip("mul.Tensor", legalize=False), Model(forward)).methods
    best = method.advice[0]
    assert [op.split(".")[1] for op in best.ops] == ["cos", "sin", "tan"]
    assert (best.nodes, best.delegates_saved) == (3, 1)
    assert all(min(each.delegates_saved, each.bytes_saved) >= 0 for each in method.advice)
    assert not [each for each in method.advice if "repeat" in each.op]


def test_the_page_has_a_row_for_each_operator_short_paths_and_modules():
    page = explained(Twenty(), blocks(), legalize=False).to_html()
    refused = page[page.index("Why operators stayed") : page.index("<h2>Everything")]
    rows = re.findall(r"<tr><td>aten\.(\w+)\.\w+</td><td>(\d)</td><td>(\w*)", refused)
    assert {("addmm", "2", "linear"), ("sigmoid", "2", "silu"), ("cumprod", "1", "")} <= set(rows)
    assert "legalization/test_reports.py:" in refused and "/tests/" not in page
    assert ">layers.0.1</text>" in page


def test_compare_and_the_profile_name_the_models_own_operator():
    def load(self, blob, weights):
        kernels = {"aten.erf.default": lambda self: self.tanh()}
        graph = etbackend.serialization.read(blob, weights)
        return Interpreter(graph, {node.op for node in graph.nodes}, kernels)

    backend = type("Wrong", (Twenty,), {"id": "Chip", "load": load})()

    def forward(m, x):
        return F.gelu(x + 1)

    model = Model(forward)
    lowered = etbackend.lower(model, (X,), AutoTagPartitioner(backend))
    comparison = etbackend.compare(model, lowered, (X,))
    (suspect,) = comparison.culprit.operators
    assert (suspect.op, suspect.part) == ("aten.gelu.default", "aten.erf.default")
    assert "F.gelu(x + 1)" in suspect.source and "rewritten with aten.erf" in str(comparison)

    handles = delegates(lowered)[0].meta["debug_handle_map"]
    of_gelu = {found for label, found in handles.items() if label.startswith("gelu_")}
    assert len(handles) == 6 and len(of_gelu) == 1 and len(set(handles.values())) == 2
