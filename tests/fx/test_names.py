import copy
import io

import pytest
import torch
from fx.fx_support import Weights, exported, quantize, targets, trained_norm, unchanged
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

from etbackend.errors import EtBackendError
from etbackend.fx import repair, restore_names


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.norms = nn.ModuleList([nn.LayerNorm(8), nn.LayerNorm(8)])
        self.saved = nn.Buffer(torch.randn(8))
        self.unsaved = nn.Buffer(torch.randn(8), persistent=False)
        self.first.plain = torch.randn(8)
        self.listed = [torch.randn(8)]

    def forward(self, x):
        x = self.norms[0](self.second(x)) * self.saved + self.unsaved
        return self.norms[1](self.first(x)) * self.first.plain + self.listed[0]


NAMES = {
    *("first.weight", "first.bias", "second.bias", "saved", "unsaved", "first.plain", "listed.0"),
    *(f"norms.{index}.{field}" for index in (0, 1) for field in ("weight", "bias")),
}


def quantized_names(*weights):
    return {f"{name}_{role}" for name in weights for role in ("quantized", "scale", "zero_point")}


def restored(module, model, *args):
    with unchanged(module, model):
        result = restore_names(module, model)
    assert torch.equal(result(*args), module(*args))
    return result


def fold(model, *args):
    from executorch.exir import to_edge
    from executorch.exir.passes.constant_prop_pass import constant_prop_pass

    edge = to_edge(torch.export.export(model, args))
    return constant_prop_pass(edge.exported_program()).module()


def test_make_fx():
    model, x = Model(), torch.randn(2, 8)
    module = make_fx(model)(x)
    assert {"_param_constant0", "_tensor_constant0"} <= targets(module)
    result = restored(module, model, x)
    assert targets(result) == NAMES
    assert torch.equal(result(x), model(x))
    assert result.first.weight is model.first.weight
    assert set(result.state_dict()) == set(model.state_dict()) - {"second.weight"}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("twin", [lambda model: model, copy.deepcopy])
def test_export_gives_a_tie_the_same_name(strict, twin):
    model, x = Model(), torch.randn(2, 8)
    assert targets(restored(exported(twin(model), x, strict=strict), model, x)) == NAMES


def test_a_tie_after_saving_and_after_training():
    model, x, file = Model(), torch.randn(2, 8), io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert targets(restored(module, model, x)) == NAMES
    nn.init.normal_(model.first.weight)
    assert targets(restored(module, model, x)) == NAMES


def test_a_copy_is_matched_by_value_and_never_by_guess():
    model, x = Model(), torch.randn(2, 8)
    names = targets(restored(make_fx(copy.deepcopy(model))(x), model, x))
    # The two norms hold equal values, and this graph has no metadata to tell them apart.
    assert names & NAMES == {name for name in NAMES if not name.startswith("norms")}
    assert len(names) == len(NAMES)


def test_constants_that_symbolic_tracing_computed():
    class Computes(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix, self.log_gain = torch.randn(3, 4), nn.Buffer(torch.randn(3))

        def forward(self, x):
            return x @ self.matrix.t() * self.log_gain.exp() + torch.tensor([1.0, 2.0, 3.0])

    model, x = Computes(), torch.randn(2, 4)
    result = restored(fx.symbolic_trace(model), model, x)
    assert targets(result) == {"matrix_folded", "log_gain_folded", "_tensor_constant2"}


def test_constant_propagation():
    class Folds(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Linear(8, 8, bias=False)
            self.b = copy.deepcopy(self.a)
            self.positions = nn.Parameter(torch.randn(16, 8))
            self.gain, self.temperature = torch.randn(8), nn.Parameter(torch.tensor(0.3))

        def forward(self, x):
            x = self.b(self.a(x + self.positions[3:5]).relu())
            return x * (self.gain * 2 + 1) / self.temperature.exp()

    model, x = Folds(), torch.randn(2, 8)
    module = fold(model, x)
    assert all(name.startswith("_prop_tensor_constant") for name in targets(module))
    result = restored(module, model, x)
    order = [node.target for node in result.graph.nodes if node.op == "get_attr"]
    sources = ("positions", "a.weight", "b.weight", "gain", "temperature")
    assert sorted(order) == sorted(f"{name}_folded" for name in sources)
    assert torch.equal(result.positions_folded, model.positions[3:5])
    first = next(node for node in result.graph.nodes if "mm" in str(node.target))
    assert first.args[1].target == "a.weight_folded"


@pytest.mark.parametrize("name", ["w_copy_0", "p_w_copy_0"])
def test_a_copy_joins_its_original(name):
    model = nn.Module()
    model.w, model.other = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
    graph = fx.Graph()
    graph.output(graph.call_function(torch.add, (graph.get_attr(name), graph.get_attr("w"))))
    module = fx.GraphModule({"w": model.w, name: copy.deepcopy(model.w)}, graph)
    result = restored(module, model)
    assert targets(result) == set(result.state_dict()) == {"w"}

    setattr(model, name, getattr(module, name))
    assert targets(restored(module, model)) == {"w", name}


@pytest.mark.parametrize("per_channel", [True, False])
def test_quantized_weights(per_channel):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), trained_norm(nn.BatchNorm2d(4)), nn.Flatten(), nn.Linear(4, 4)
    )
    model.append(copy.deepcopy(model[3])).eval()
    x = torch.randn(2, 3, 3, 3)
    module = quantize(model, (x,), Weights(per_channel=per_channel))
    assert "_frozen_param2" in targets(module)
    expected = quantized_names("0.weight", "3.weight", "4.weight") | {"0.bias", "3.bias", "4.bias"}
    if not per_channel:
        expected = {name for name in expected if name.endswith(("quantized", "bias"))}
    for result in (restored(module, model, x), repair(module)):
        assert targets(result) == set(result.state_dict()) == expected
        # The equal twins are told apart.
        for layer in result.graph.find_nodes(
            op="call_function", target=torch.ops.aten.linear.default
        ):
            codes, bias = layer.args[1].args[0].target, layer.args[2].target
            assert codes == bias.replace("bias", "weight_quantized")


def test_quantized_weights_without_annotations():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)), torch.randn(2, 8)
    module = exported(quantize(model, (x,)), x)
    assert not any("quantization_annotation" in node.meta for node in module.graph.nodes)
    assert quantized_names("0.weight", "1.weight", "2.weight") <= targets(repair(module))


def test_a_weight_that_conversion_deleted():
    model, x = nn.Linear(4, 4, bias=False), torch.randn(2, 4)
    module = quantize(model, (x,))
    assert not hasattr(module, "weight")
    assert targets(repair(module)) == quantized_names("weight")


def test_weights_that_training_changed():
    model, x = nn.Sequential(nn.Linear(8, 8, bias=False)), torch.randn(2, 8)
    prepared = prepare_qat_pt2e(exported(copy.deepcopy(model), x), Weights(qat=True))
    nn.init.normal_(prepared.get_parameter("0.weight"))
    prepared(x)
    assert targets(restored(convert_pt2e(prepared), model, x)) == quantized_names("0.weight")


def test_a_quantized_tie_and_a_quantized_expression():
    class Masked(Model):
        def forward(self, x):
            return F.linear(self.second(x), self.extra * self.saved)

    model, x = Masked(), torch.randn(2, 8)
    model.extra = nn.Parameter(torch.randn(8, 8))
    module = quantize(model, (x,))
    assert quantized_names("first.weight", "extra") <= targets(restored(module, model, x))
    # Conversion keeps only the name that the graph read.
    assert quantized_names("second.weight") <= targets(repair(module))


def test_awkward_names_stay_text():
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.graph = nn.Linear(4, 4, bias=False)
            self.table = {'") or print("': torch.randn(4), "class": torch.randn(4)}

        def forward(self, x):
            return self.graph(x) + sum(self.table.values())

    model, x = Awkward(), torch.randn(2, 4)
    result = restored(make_fx(model)(x), model, x)
    assert targets(result) == {"graph_1.weight", "table._) or print(_", "table.class_1"}


def test_is_idempotent():
    model, x = Model(), torch.randn(2, 8)
    once = restore_names(quantize(model, (x,)), model)
    assert targets(restore_names(once, model)) == targets(once)
    assert repair(once) is once


def test_bad_arguments():
    model, x = Model(), torch.randn(2, 8)
    program = torch.export.export(model, (x,))
    with pytest.raises(EtBackendError, match=r"not ExportedProgram.*\.module\(\)"):
        restore_names(program, model)
    with pytest.raises(EtBackendError, match="not OrderedDict"):
        restore_names(program.module(), model.state_dict())
