import html.parser
import json

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from support import ROUTES, Model, lower_by, weight
from torch import nn

import etbackend
from etbackend import EtBackendError
from etbackend.diagnostics import inspect

X = torch.randn(2, 4)


def cut_model():
    def forward(m, x):
        x = (x * m.w).sin() + m.w
        x = (x * x).sin() + m.y.cos()
        return (x * m.y).tanh()

    return Model(forward, w=weight(4), y=torch.randn(4))


def partitioner():
    return SamplePartitioner(exclude=["sin", "tanh", "cos"])


@pytest.mark.parametrize("route", ROUTES)
def test_it_accounts_for_every_node_tensor_and_cut(route):
    explanation = etbackend.explain(lower_by(route, cut_model(), (X,), partitioner()))
    (method,) = explanation.methods
    assert method.summary() == "5 of 9 operators in 3 delegates, which own 2 of 2 tensors"
    assert [(d.input_bytes, d.output_bytes) for d in method.delegates] == [(32, 32)] * 2 + [
        (48, 32)
    ]
    assert sum(cut.nbytes for cut in method.cuts) == 5 * 32 + 16
    places = {t.name: (t.delegates, t.on_host) for t in method.tensors}
    assert places == {"w": ((0, 1), False), "y": ((2,), True)}
    (refusal,) = method.refusals
    assert (refusal.reason, refusal.ops["aten.sin.default"]) == ("it is excluded", 2)
    assert any("x = (x * m.w).sin() + m.w" in source for source in refusal.sources)
    assert json.loads(explanation.to_json())["methods"][0]["refusals"][0]["count"] == 4


def test_its_advice_comes_true():
    before = etbackend.explain(etbackend.lower(cut_model(), (X,), partitioner())).methods[0]
    better = SamplePartitioner(exclude=["tanh", "cos"])
    after = etbackend.explain(etbackend.lower(cut_model(), (X,), better)).methods[0]
    crossing = [sum(d.input_bytes + d.output_bytes for d in m.delegates) for m in (before, after)]
    best = before.advice[0]
    assert (best.op, best.delegates_saved, len(after.delegates)) == ("aten.sin.default", 2, 1)
    assert best.bytes_saved == crossing[0] - crossing[1]


def test_nothing_delegated_and_other_partitioners():
    nothing = etbackend.lower(Model(lambda m, x: x.sin()), (X,), partitioner())
    assert "because it is excluded" in str(etbackend.explain(nothing))
    stock = lower_by("to_backend", cut_model(), (X,), XnnpackPartitioner())
    assert "passed to a delegate at run time" in str(etbackend.explain(stock))
    with pytest.raises(EtBackendError, match="before to_executorch"):
        etbackend.explain(nothing.to_executorch())


def test_names_stay_text_in_the_page(tmp_path):
    name = "<img src=x onerror=alert(1)>&amp;"
    layers = nn.ModuleDict({"inner": nn.Linear(4, 4)})
    model = Model(lambda m, x: m.layers["inner"](x).sin(), layers=layers)

    class Wordy(SamplePartitioner):
        def supports(self, node):
            return node.op != "aten.sin.default" or etbackend.Unsupported(name)

    explanation = etbackend.explain(etbackend.lower({name: model}, {name: (X,)}, Wordy()))
    explanation.save(tmp_path / "page.html")
    tags, texts = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert texts.count(name) == 3 and "svg" in dict(tags)
    assert not any(tag == "img" or {"src", "href"} & set(attributes) for tag, attributes in tags)
    assert "<svg" not in explanation._repr_html_()


def test_inspect_lists_what_a_file_holds(tmp_path):
    etbackend.save(etbackend.lower(cut_model(), (X,), partitioner()), tmp_path / "m.pte")
    contents = inspect(tmp_path / "m.pte")
    (method,) = contents.methods
    assert contents.nbytes == (tmp_path / "m.pte").stat().st_size
    assert list(contents.named_data.values()) == [16, 16]
    assert (method.inputs, method.host_operators["aten::sin.out"]) == (("float32[2, 4]",), 2)
    assert [[t.name for t in d.tensors] for d in method.delegates] == [["w"], ["w"], ["y"]]
    assert "y: float32[4], 16 B" in str(contents) and len(method.host_tensors) == 1
