import copy

import pytest
import torch
from fx.fx_support import (
    LAYERS,
    Translator,
    Weights,
    exported,
    quantize,
    targets,
    tokens,
    unchanged,
)
from torch import fx, nn
from torch.nn import functional as F
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import ComposableQuantizer, DerivedQuantizationSpec
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer

from etbackend.errors import EtBackendError, EtBackendWarning
from etbackend.fx import repair, restore_names, share_table_observers

pytestmark = pytest.mark.filterwarnings("error::etbackend.errors.EtBackendWarning")

UNLIKE = {
    "two quantizers": lambda: ComposableQuantizer([EmbeddingQuantizer(), Weights(LAYERS)]),
    "float projection": EmbeddingQuantizer,
    "float lookups": lambda: Weights(LAYERS),
    "per tensor": lambda: Weights(per_channel=False),
}


def matrices(module):
    return {name: tuple(t.shape) for name, t in module.state_dict().items() if t.ndim == 2}


def repaired(module, *args):
    with unchanged(module):
        result = repair(module)
    assert torch.equal(result(*args), module(*args))
    return result


@pytest.mark.parametrize(
    ("spans", "rows"),
    [
        (((0, 192), (0, 256), (0, 256)), 256),
        (((0, 100), (150, 250), (80, 170)), 250),
        (((100, 256), (20, 120), (30, 99)), 236),
    ],
)
@pytest.mark.parametrize("fold_quantize", [True, False])
def test_overlapping_slices_are_stored_once(spans, rows, fold_quantize):
    args = tokens()
    module = quantize(Translator(spans), args, fold_quantize=fold_quantize)
    assert len(matrices(module)) == (4 if fold_quantize else 1)
    result = repaired(module, *args)
    assert matrices(result) == {"shared.weight_quantized": (rows, 32)}
    assert repair(result) is result


def test_merging_needs_no_float_table():
    model, args = Translator(), tokens()
    module = quantize(model, args)
    assert list(matrices(repaired(restore_names(module, model), *args))) == [
        "shared.weight_quantized"
    ]
    stripped = fx.GraphModule(module, copy.deepcopy(module.graph))
    assert list(matrices(repaired(stripped, *args)).values()) == [(256, 32)]


def test_parameters_that_are_views_of_one_table():
    table, ids = torch.randn(64, 8), torch.arange(30)
    model = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 64, bias=False))
    model[0].weight, model[1].weight = nn.Parameter(table[10:50]), nn.Parameter(table)
    assert matrices(repaired(quantize(model, (ids,)), ids)) == {"1.weight_quantized": (64, 8)}


def test_disjoint_slices_stay_apart():
    args = tokens()
    result = repaired(quantize(Translator(((0, 64), (64, 128), (128, 256))), args), *args)
    assert sorted(matrices(result).values()) == [(64, 32), (64, 32), (128, 32)]
    assert "slice" not in result.code


def test_float_zero_points_are_spelled_out():
    model, ids = nn.Sequential(nn.Embedding(32, 8)), torch.arange(32)
    module = quantize(model, (ids,), EmbeddingQuantizer())
    assert not torch.equal(module._zero_point_0, module._zero_point_0.round())
    result = repaired(module, ids)
    assert "per_channel" not in result.code
    assert matrices(result) == {"0.weight_quantized": (32, 8)}


@pytest.mark.parametrize("quantizer", UNLIKE.values(), ids=UNLIKE)
def test_unlike_grids_warn_and_the_remedy_stores_one(quantizer):
    model, args = Translator(), tokens()
    with torch.no_grad():
        model.shared.weight[-1, 0] = 6  # Outside the encoder's slice, so per-tensor scales differ.
    with pytest.warns(
        EtBackendWarning, match=r"'shared.weight' is stored 2 times.*share_table_obs"
    ):
        repaired(quantize(model, args, quantizer()), *args)

    result = repaired(quantize(model, args, quantizer(), between=share_table_observers), *args)
    assert matrices(result) == {"shared.weight_quantized": (256, 32)}
    assert (result(*args) - model(*args)).abs().max() < 0.03 * model(*args).abs().max()


def test_sharing_observers_under_training_with_a_transposed_reader():
    class Transposed(Translator):
        def forward(self, source, target):
            return self.shared(source) @ self.shared.weight[:200].T

    model, args = Transposed(), tokens()
    prepared = prepare_qat_pt2e(exported(model, *args), Weights(qat=True))
    with unchanged(prepared):
        shared = share_table_observers(prepared)
        shared(*args).sum().backward()
    assert model.shared.weight.grad[199].any() and not model.shared.weight.grad[200:].any()
    assert matrices(repair(convert_pt2e(shared))) == {"shared.weight_quantized": (256, 32)}


def test_sharing_observers_with_dynamic_activations():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
    quantizer, args = xnnpack.XNNPACKQuantizer().set_global(config), tokens()
    module = quantize(Translator(), args, quantizer, between=share_table_observers)
    assert "choose_qparams" in module.code
    assert matrices(repaired(module, *args)) == {"shared.weight_quantized": (256, 32)}


def test_sharing_observers_at_the_wrong_time():
    args = tokens()
    module = exported(Translator(), *args)
    with pytest.raises(EtBackendError, match="has no observers"):
        share_table_observers(module)
    prepared = prepare_pt2e(module, Weights())
    prepared(*args)
    with pytest.raises(EtBackendError, match=r"'shared.weight' has already seen data"):
        share_table_observers(prepared)


def test_sharing_observers_refuses_a_bias_derived_from_a_slice():
    class Biased(Translator):
        def forward(self, source, target):
            return F.linear(self.shared(source), self.shared.weight[:200], self.bias)

    class DerivesBias(Weights):
        def annotate(self, model):
            (node,) = super().annotate(model).graph.find_nodes(op="call_function", target=LAYERS[0])
            spec = DerivedQuantizationSpec(
                [(node.args[1], node)], lambda sources: sources[0].calculate_qparams(), torch.int32
            )
            node.meta["quantization_annotation"].input_qspec_map[node.args[2]] = spec
            return model

    model = Biased()
    model.bias = nn.Parameter(torch.randn(200))
    with pytest.raises(EtBackendError, match="derives a bias's scale"):
        share_table_observers(prepare_pt2e(exported(model, *tokens()), DerivesBias()))


def test_repair_returns_a_sound_module_itself():
    module = exported(Translator(), *tokens())
    assert repair(module) is module


def test_repair_keeps_hooks():
    args = tokens()
    module = quantize(Translator(), args)
    plain = module(*args)
    module.register_forward_hook(lambda module, args, output: -output)
    assert torch.equal(repair(module)(*args), -plain)


def test_repair_keeps_signature_state_branches_and_metadata():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)
            self.calls = nn.Buffer(torch.zeros(()), persistent=False)

        def forward(self, batch, *, gain):
            self.calls.add_(1)
            y = torch.cond(gain.sum() > 0, torch.sin, torch.cos, (self.fc(batch["x"]),))
            return {"y": y * gain + self.calls}

    def inputs(rows):
        return ({"x": torch.randn(rows, 4)},), {"gain": torch.randn(4)}

    shapes = {"batch": {"x": {0: torch.export.Dim("rows", max=9)}}, "gain": None}
    args, kwargs = inputs(3)
    program = torch.export.export(Stateful(), args, kwargs, dynamic_shapes=shapes)
    prepared = prepare_pt2e(program.module(), Weights())
    prepared(*args, **kwargs)
    module = convert_pt2e(prepared)
    reference = copy.deepcopy(module)

    result = repair(module)
    assert "fc.weight_quantized" in targets(result)
    assert result.calls is module.calls
    assert result.fc.weight_quantized is module._frozen_param0
    traces = [[n.meta.get("stack_trace") for n in m.graph.nodes] for m in (result, module)]
    assert traces[0] == traces[1] and any(traces[0])
    again = torch.export.export(result, args, kwargs, dynamic_shapes=shapes).module()
    for rows in (2, 7):
        args, kwargs = inputs(rows)
        assert torch.equal(again(*args, **kwargs)["y"], reference(*args, **kwargs)["y"])
