"""Each pass alone, on a tiny graph. A test has the name of its pass."""

import sys

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.exir import EdgeCompileConfig
from quantization.any_chip import npu
from quantization.intx_models import quantized
from support import Model, NegToMul, edge, operators, tensors, weight
from torch import nn
from torch.export.graph_signature import InputKind

from etbackend import AutoTagPartitioner, EtBackendError, OwnershipError
from etbackend._compat import exir, pytree
from etbackend._ir import graphs, meta, programs
from etbackend.passes import runner, stages

pytestmark = pytest.mark.unit

X = torch.randn(4)
LINEAR = torch.ops.aten.linear.default
Q, GRID = torch.ops.quantized_decomposed, (0.05, 0, -128, 127, torch.int8)
STAGES = [stage for stage in vars(stages).values() if isinstance(stage, list)]
PASSES = {each.name: each for each in reversed(pytree.tree_leaves(STAGES))}


@pytest.fixture
def apply(request):
    """Run the pass that the test is named after, and return the first program."""

    def run(*given, **options):
        methods = [runner.Method(p, f"m{number}", **options) for number, p in enumerate(given)]
        runner.run([PASSES[request.node.originalname.removeprefix("test_")]], methods)
        methods[0].program.validate()
        return methods[0].program

    return run


def aten(function, **attributes):
    return torch.export.export(Model(function, **attributes), (X,))


def on_edge(function, **attributes):
    config = EdgeCompileConfig(preserve_ops=[LINEAR], _check_ir_validity=False)
    return edge(Model(function, **attributes), (X,), compile_config=config).exported_program()


def short(program):
    return [name.split(".")[1] if "." in name else name for name in operators(program)]


def marked(program, key):
    return {e.name: n.meta[key] for n, e in programs.stored(program).items() if key in n.meta}


def count(m, x):
    return m.total.add_(x) * 2


def branch(m, x):
    return torch.cond(x.sum() > 0, lambda v: v * m.w, torch.neg, (x,))


def test_every_pass_has_a_test():
    assert not [name for name in PASSES if f"test_{name}" not in globals()]


def test_fit_to_target(apply):
    partitioner = SamplePartitioner(ops=["maximum", "mul.Tensor"], legalize=True)
    program = apply(on_edge(lambda m, x: -x.relu()), partitioners=[partitioner])
    assert short(program) == ["maximum", "mul"]
    assert short(apply(on_edge(lambda m, x: -x), partitioners=[SamplePartitioner()])) == ["neg"]

    def forward(m, x):
        return m.conv(x.view(1, 2, 2)).relu()

    program = on_edge(forward, conv=nn.Conv1d(2, 2, 1))
    program = apply(program, partitioners=[AutoTagPartitioner(npu(None))])
    assert short(program).count("permute_copy") == 5  # Three belong to the convolution.
    assert tensors(program) == ["conv.bias", "conv.weight_nhwc"]


def test_propagate_qdq(apply):
    def forward(m, x):
        x = Q.dequantize_per_tensor(Q.quantize_per_tensor(x, *GRID), *GRID)
        return x.view(2, 2).sin()

    program = apply(on_edge(forward), partitioners=[AutoTagPartitioner(npu())])
    round_trip = ["quantize_per_tensor", "dequantize_per_tensor"]
    assert short(program) == [*round_trip, "view_copy", *round_trip, "sin"]
    assert len(short(apply(on_edge(forward), partitioners=[SamplePartitioner()]))) == 4


def test_name_ties(apply):
    tied = weight(4)
    program = apply(aten(lambda m, x: x * m.b, a=tied, b=tied))
    assert [entry.name for entry in programs.stored(program).values() if entry.is_used] == ["a"]


def test_separate_updates(apply):
    def forward(m, x):
        m.a.copy_(value := x * 2)
        return m.b.copy_(value) + 1

    program = apply(aten(forward, a=nn.Buffer(X * 1), b=nn.Buffer(X * 1)))
    writes = program.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    assert len({write.args[1] for write in writes}) == 2


def test_unify_names(apply):
    same = weight(4)
    methods = [aten(lambda m, x: x * m.w, w=same), aten(lambda m, x: x * m.v, v=same)]
    apply(*methods, other := aten(lambda m, x: x * m.w, w=weight(4)))
    assert list(map(tensors, [*methods, other])) == [["w"], ["w"], ["m2.w"]]


def test_refuse_aliased_state(apply):
    memory = torch.zeros(8)
    writer = aten(count, total=nn.Buffer(memory[:4]))
    apply(writer, aten(lambda m, x: x * m.t, t=nn.Buffer(memory[4:])))
    with pytest.raises(OwnershipError, match="shares memory with 't'"):
        apply(writer, aten(lambda m, x: x * m.t, t=nn.Buffer(memory[2:6])))


def test_refuse_unrunnable(apply):
    def forward(m, x):
        return torch.while_loop(lambda v: v.sum() < 9, lambda v: (v.exp(),), (x,))

    with pytest.raises(EtBackendError, match=r"while_loop, used at .*test_each_pass\.py"):
        apply(aten(forward))


def test_drop_unread_tensors(apply):
    program = apply(aten(lambda m, x: x * m.w, w=weight(4), spare=nn.Buffer(X * 1)))
    assert tensors(program) == list(program.state_dict) == ["w"]


def test_lift_literals(apply):
    def high(v):
        return v * torch.tensor([1.0, 2.0, 3.0, 4.0])

    program = apply(aten(lambda m, x: torch.cond(x.sum() > 0, high, torch.neg, (x,))))
    assert [node.op for node in programs.stored(program)] == ["placeholder"]
    torch.testing.assert_close(program.module()(X.abs()), high(X.abs()))


def test_make_dense(apply):
    strided = nn.Parameter(torch.randn(8)[::2])
    program = apply(aten(lambda m, x: x * m.w.view(4, 1), w=strided))
    assert program.state_dict["w"].is_contiguous() and program.state_dict["w"].equal(strided)
    assert short(program) == ["reshape", "mul"]


@pytest.mark.parametrize(("exclude", "last"), [((), "linear"), (["linear"], "addmm")])
def test_convert_to_edge(apply, exclude, last):
    program = aten(lambda m, x: m.layer(x[None]), layer=nn.Linear(4, 4))
    program = apply(program, partitioners=[SamplePartitioner(exclude)])
    assert (program.dialect, short(program)[-1]) == ("EDGE", last)


def test_register_strays(apply):
    frozen = nn.Parameter(X * 1, requires_grad=False)
    program = apply(on_edge(lambda m, x: count(m, x) * m.y, total=frozen, y=X * 1))
    kinds = {spec.target: spec.kind for spec in program.graph_signature.input_specs}
    assert kinds["total"] == kinds["y"] == InputKind.BUFFER


def test_mark_shared_state(apply):
    def forward(m, x):
        return m.own.add_(x) * m.total.add_(x)

    writer = on_edge(forward, total=nn.Buffer(X * 1), own=nn.Buffer(X * 1))
    apply(writer, reader := on_edge(lambda m, x: x * m.total, total=nn.Buffer(X * 1)))
    assert marked(writer, meta.SHARED_STATE) == marked(reader, meta.SHARED_STATE) == {"total": True}


def test_forget_scratch_buffers(apply):
    def forward(m, x):
        return m.scratch.copy_(x * 2) * m.for_another.copy_(x * 3) * m.total.add_(x)

    buffers = {name: nn.Buffer(X * 1) for name in ("scratch", "for_another", "total")}
    reader = on_edge(lambda m, x: x * m.for_another, for_another=nn.Buffer(X * 1))
    program = apply(on_edge(forward, **buffers), reader)
    assert programs.updates(program).keys() == {"for_another", "total"}


@pytest.mark.parametrize(("scale", "dtype"), [(GRID[0], torch.int8), (0.1, torch.float32)])
def test_hold_state_in_integers(apply, scale, dtype):
    def rounded(x, scale=GRID[0]):
        return Q.dequantize_per_tensor(Q.quantize_per_tensor(x, scale, *GRID[1:]), scale, *GRID[1:])

    def forward(m, x):
        m.total.copy_(rounded(m.total) + x)
        return x * 2

    writer = on_edge(forward, total=nn.Buffer(X * 1))
    reader = on_edge(lambda m, x: x * rounded(m.total, scale), total=nn.Buffer(X * 1))
    apply(writer, reader, partitioners=[AutoTagPartitioner(npu())])
    assert {each.state_dict["total"].dtype for each in (writer, reader)} == {dtype}
    assert programs.updates(writer)["total"].meta["val"].dtype == dtype
    torch.testing.assert_close(reader.module()(X), X * rounded(X, scale))


def test_fold_constants(apply):
    w = weight(4)
    program = apply(on_edge(lambda m, x: x * m.w.exp() + m.v.repeat(2, 1), w=w, v=weight(4)))
    assert short(program) == ["mul", "repeat", "add"]
    torch.testing.assert_close(program.constants["w_folded"], w.exp())


def test_move_into_branches(apply):
    program = apply(on_edge(branch, w=weight(4)))
    read = [(n.op, e.name) for n, e in programs.stored(program).items() if e.is_used]
    assert ("get_attr", "w") in read and ("placeholder", "w") not in read


def test_decompose_refused(apply):
    class Narrow(SamplePartitioner):
        def supports(self, node):
            return node.output.shape[-1] < 9

    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 9))
    program = on_edge(lambda m, x: m.layers(x[None]), layers=layers)
    apply(program, partitioners=[Narrow()], preserved_ops={LINEAR})
    assert short(program) == ["unsqueeze_copy", "linear", "permute_copy", "addmm"]
    torch.testing.assert_close(program.module()(X), layers(X[None]))


def test_decompose_left_on_host(apply):
    layer = nn.Linear(4, 4)
    program = on_edge(lambda m, x: m.layer(x[None]), layer=layer)
    assert "linear" in short(apply(program))
    assert "linear" not in short(apply(program, preserved_ops={LINEAR}))
    torch.testing.assert_close(program.module()(X), layer(X[None]))


def snapped(m, x):
    value = Q.dequantize_per_tensor(Q.quantize_per_tensor(x, *GRID), *GRID)
    return value.sin(), value.cos()


def test_mark_followers(apply):
    nodes = graphs.operators(apply(on_edge(snapped)).graph_module)
    follows = [node.meta.get(meta.FOLLOWS) for node in nodes]
    assert follows == ["producer", "reader", None, "reader", None]


def test_copy_unsafe_results(apply):
    def forward(m, x):
        m.older.copy_(m.recent)
        return m.recent.add_(x) * x

    program = apply(on_edge(forward, older=nn.Buffer(X * 1), recent=nn.Buffer(X * 2)))
    assert programs.updates(program)["older"].target is graphs.CLONE


def test_verify(apply):
    program = apply(on_edge(lambda m, x: m.layer(x) * x, layer=nn.Linear(4, 4)))
    graphs.operators(program.graph_module)[-1].target = torch.ops.aten.mul.Tensor
    with pytest.raises(EtBackendError, match="The pass verify failed"):
        apply(program)


def test_remove_tags(apply):
    program = on_edge(branch, w=weight(4))
    for node in graphs.host_nodes(program.graph_module):
        node.meta[meta.TAG] = "old"
    assert not any(meta.TAG in n.meta for n in graphs.host_nodes(apply(program).graph_module))


def test_split_uncopyable(apply):
    program = on_edge(lambda m, x: x * m.w + m.w_copy_0 - m.w, w=weight(4), w_copy_0=weight(4))
    readers = [(e.name, len(n.users)) for n, e in programs.stored(apply(program)).items()]
    assert readers == [("w", 1), ("w", 1), ("w_copy_0", 1)]


def test_protect_cond_results(apply):
    program = on_edge(lambda m, x: branch(m, branch(m, x)), w=weight(4))
    for _ in range(2):
        assert short(apply(program)).count("_clone_dim_order") == 1


def test_keep_initial_values(apply):
    def forward(m, x):
        return m.small.add_(x) * m.empty.add_(x) * m.full.add_(x)

    state = {"small": torch.zeros(4), "empty": torch.zeros(512, 4), "full": torch.ones(512, 4)}
    program = apply(on_edge(forward, **{name: nn.Buffer(x) for name, x in state.items()}))
    kept = {name for name, flag in marked(program, meta.KEEP_INITIAL_VALUE).items() if flag}
    assert kept == {"small", "full"}


def test_load_host_kernels(apply, monkeypatch):
    exir.load_runtime()
    monkeypatch.delitem(sys.modules, "executorch.kernels.quantized")
    apply(on_edge(lambda m, x: x.sin()))
    assert "executorch.kernels.quantized" not in sys.modules
    apply(on_edge(snapped))
    assert "executorch.kernels.quantized" in sys.modules


def test_fix_attribute_shapes(apply):
    program = exir.transform(on_edge(lambda m, x: -x), NegToMul())
    (node,) = graphs.tensor_attributes(program.graph_module)
    node.meta.pop("val", None)
    apply(program)
    assert node.meta["val"].shape == (4,) and node.meta["val"].fake_mode


def test_refuse_without_data(apply):
    program = apply(aten(lambda m, x: x * m.w, w=weight(4)))
    program.state_dict["w"] = nn.Parameter(torch.empty(4, device="meta"))
    with pytest.raises(EtBackendError, match="'w' is on the meta device"):
        apply(program)


def test_avoid_reserved_names(apply):
    program = aten(lambda m, x: m.meta(x), meta=nn.Linear(4, 4, bias=False))
    assert tensors(apply(program)) == ["meta_.weight"]


def test_anchor_as_strided(apply):
    program = apply(aten(lambda m, x: (x * 2)[1:].as_strided((2, 2), (1, 1))))
    source, *_, offset = graphs.operators(program.graph_module)[-1].args
    assert (source.meta["val"].shape, offset) == ((4,), 1)


def test_keep_numbers_exact(apply):
    program = apply(aten(lambda m, x: x.half() * 1e5 * 2.0))
    assert operators(program)[-2:] == ["aten.mul.Scalar", "aten.mul.Tensor"]


@torch.library.custom_op("etbackend_tests::clear", mutates_args=["x"])
def clear(x: torch.Tensor) -> None:
    x.zero_()


def test_protect_old_values(apply):
    def forward(m, x):
        clear(changed := x.sin())
        return changed, x.cos()

    program = apply(on_edge(forward))
    assert "_clone_dim_order" not in short(program)
    sine, *_, cosine = graphs.operators(program.graph_module)
    cosine.args = (sine,)
    assert short(apply(program))[:2] == ["sin", "_clone_dim_order"]


def test_keep_old_values(apply):
    program = apply(on_edge(count, total=nn.Buffer(total := torch.ones(4))))
    total.zero_()
    assert [e.tensor.sum() for e in programs.stored(program).values() if e.is_state] == [4]


def test_refuse_changed_weights(apply):
    program = on_edge(lambda m, x: x * m.w, w=(large := weight(200_000, 4)))
    runner.run_on(program, stages.KEEP_OLD_VALUES)
    apply(program)
    large.data[-1] = 0
    with pytest.raises(EtBackendError, match="'w' has changed"):
        apply(program)


def test_use_plain_containers(apply):
    spec = apply(on_edge(lambda m, x: x.max(0))).call_spec.out_spec
    assert pytree.treespec_loads(pytree.treespec_dumps(spec)).num_leaves == 2


def test_straighten_nonzero(apply):
    program = apply(aten(lambda m, x: x.view(2, 2).nonzero()))
    assert graphs.results(program.graph)[0].meta["val"].stride() == (2, 1)


def test_flatten_nonzero(apply):
    program = apply(on_edge(lambda m, x: x.view(2, 2).nonzero()))
    (node,) = [n for n in graphs.operators(program.graph_module) if "nonzero" in n.name]
    assert node.args[0].meta["val"].dim() == 1 and "cat" in short(program)


def test_store_views(apply):
    def forward(m, x):
        return m.w.view(2, 2).view(1, 4) * count(m, x), m.total.view(2, 2) + 1, m.w.view(4, 1)

    program = apply(on_edge(forward, w=weight(4), total=nn.Buffer(torch.ones(4))))
    assert short(program).count("view_copy") == 2
    assert (1, 4) in [entry.tensor.shape for entry in programs.stored(program).values()]


def test_replace_wrong_kernels(apply):
    program = on_edge(lambda m, x: (torch.bitwise_left_shift(x.int(), x.int()), x % 3))
    once = short(apply(program))
    assert once.count("lt") == once.count("remainder") == 1 and short(apply(program)) == once


def with_four_bits(**options):
    model = Model(lambda m, x: m.layer(x.view(1, 1, 4)), layer=quantized(nn.Linear(4, 3), 4, 2))
    return model, edge(model, (X,), **options).exported_program()


def test_name_quantized_weights(apply):
    wanted = ["layer.bias", "layer.weight", "layer.weight_scale", "layer.weight_zero_point"]
    assert tensors(apply(with_four_bits()[1])) == wanted


def test_recover_linear(apply):
    model, program = with_four_bits(compile_config=exir.unchecked())
    assert "addmm" in short(apply(program, partitioners=[SamplePartitioner(["linear"])]))
    apply(program, partitioners=[SamplePartitioner()])
    assert short(program) == ["view_copy", "dequantize_affine", "linear"]
    torch.testing.assert_close(program.module()(X), model(X))


def test_expand_intx(apply):
    model, program = with_four_bits(compile_config=exir.unchecked())
    assert "dequantize_affine" not in short(apply(program))
    torch.testing.assert_close(program.module()(X), model(X))


def test_resolve_lazy_views(apply):
    program = apply(aten(lambda m, x: torch._neg_view(torch.complex(x, x).conj())))
    assert short(program) == ["complex", "conj_physical", "neg"]


def test_saturate_quantizes(apply):
    def twice(m, x):
        real = Q.dequantize_per_tensor(Q.quantize_per_tensor(x, *GRID), *GRID)
        return Q.quantize_per_tensor(real, 0.1, *GRID[1:])

    quantize, dequantize = "quantize_per_tensor", "dequantize_per_tensor"
    assert short(apply(on_edge(twice))) == ["clamp", quantize, dequantize, quantize]


def test_round_numbers(apply):
    program = apply(on_edge(lambda m, x: (x.bfloat16() > 0.8, x > 0.8)))
    assert [n.args[1] for n in graphs.operators(program.graph_module)[1:]] == [0.80078125, 0.8]


def test_widen_long_sums(apply):
    program = apply(on_edge(lambda m, x: (x.repeat(2000).sum(0), x.sum(0))))
    sums = [node for node in graphs.operators(program.graph_module) if "sum" in node.name]
    assert [node.meta["val"].dtype for node in sums] == [torch.float64, torch.float32]
    assert graphs.results(program.graph)[0].meta["val"].dtype == torch.float32


def test_use_row_major(apply):
    image = torch.randn(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    program = edge(Model(lambda m, x: x.sin().flip(3)), (image,)).exported_program()
    for _ in range(2):
        assert short(apply(program)) == ["sin", "_clone_dim_order", "flip", "_clone_dim_order"]


def test_zero_unwritten(apply):
    program = apply(on_edge(lambda m, x: x + torch.empty(4)))
    assert short(program) == ["full", "add"] and torch.equal(program.module()(X), X)
