"""`partition_fits`: the fewest pieces, where the fewest bytes cross."""

import itertools
import random

import pytest
import torch
from compiling.compilers import Fusing, Picky, budget, chain, modules, run, weights_of
from legalization import chips
from quantization.any_chip import Deployed, npu
from quantization.npus import with_tables
from support import (
    ROUTES,
    Model,
    assert_runs_like,
    delegated_ops,
    graphs_of,
    host_ops,
    owned,
    reasons,
    weight,
)
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError, Unsupported
from etbackend.backend import Graph, Node, Value
from etbackend.partitioning.splitting import split
from etbackend.quantization import INT16


def at_most(count):
    return lambda graph: len(graph.nodes) <= count or Unsupported(f"over {count} nodes")


@pytest.mark.parametrize("route", ROUTES)
def test_the_cut_is_at_the_narrowest_place_and_not_at_the_last(route):
    model, args = chain(8, 8, 2, 8, 8, 8)  # Of 256, 64, 64, 256 and 256 bytes.
    lowered = run(Picky(fits=budget(640)), model, args, route, preserve=[])
    assert modules(lowered) == ["0 1", "2 3 4"] and not host_ops(lowered)
    report = etbackend.explain(lowered)
    sentence = "Split into delegates 0, 1, because the whole does not fit: over 640 bytes."
    assert sentence in str(report) and sentence in report.to_html()


@pytest.mark.parametrize("route", ROUTES)
def test_what_does_not_fit_alone_goes_to_the_host(route):
    model, args = chain(4, 4, 32, 2, 2)
    lowered = run(Picky(fits=budget(300)), model, args, route)
    assert modules(lowered) == ["0", "2 3"]
    assert list(reasons(lowered)) == ["it does not fit even alone: over 300 bytes"]


def random_graph(rng):
    """Return a graph with skip connections, whose nodes have only one possible order."""
    fx_graph = torch.fx.Graph()
    values, nodes = [Value("x", torch.int8, (rng.randint(1, 99),))], []
    for n in range(rng.randint(2, 9)):
        held = Value(f"w{n}", torch.int8, (rng.randint(0, 10),), is_constant=True)
        args = {"a": values[-1], "b": rng.choice(values), "w": held}
        values.append(Value(f"y{n}", torch.int8, (rng.randint(1, 99),)))
        nodes.append(Node("op", args, (values[-1],), fx=fx_graph.call_function(torch.add)))
    constants = tuple(node.args["w"] for node in nodes)
    return Graph(tuple(nodes), (values[0],), (values[-1],), constants)


def cost(pieces):
    entering = [
        {x for node in piece for x in node.inputs if not x.is_constant}
        - {node.output for node in piece}
        for piece in pieces
    ]
    return len(pieces), sum(value.nbytes for values in entering for value in values)


@pytest.mark.unit
def test_no_other_way_is_better():
    rng = random.Random(0)
    for _ in range(300):
        graph, room = random_graph(rng), rng.randint(10, 25)
        nodes, ways = graph.nodes, []
        for chosen in itertools.product([False, True], repeat=len(nodes) - 1):
            cuts = [0, *itertools.compress(range(1, len(nodes)), chosen), len(nodes)]
            pieces = [nodes[start:end] for start, end in itertools.pairwise(cuts)]
            if all(sum(node.args["w"].nbytes for node in piece) <= room for piece in pieces):
                ways.append(pieces)
        found = [tuple(piece.nodes) for piece in split(graph, Picky(fits=budget(room)))]
        assert found in ways and cost(found) == min(map(cost, ways))


@pytest.mark.unit
def test_every_piece_fits_also_where_a_larger_one_may_fit_better():
    rng = random.Random(0)

    def fits(graph):
        return len(graph.nodes) == 1 or (len(graph.inputs) < 3 and weights_of(graph) % 3 > 0)

    for _ in range(200):
        graph, asked = random_graph(rng), {}
        backend = Picky(fits=lambda part, asked=asked: asked.setdefault(part.nodes, fits(part)))
        pieces = [tuple(piece.nodes) for piece in split(graph, backend)]
        assert sum(pieces, ()) == graph.nodes and all(asked[piece] for piece in pieces)


def test_branches_that_the_model_interleaves_are_kept_together():
    def forward(m, x, y):
        for one, other in zip(m.left, m.right, strict=True):
            x, y = one(x), other(y)
        return x, y

    model = Model(forward, left=chain(4, 4, 4)[0], right=chain(4, 4, 4)[0])
    lowered = run(Picky(fits=budget(128)), model, (torch.randn(1, 4), torch.randn(1, 4)))
    assert sorted(modules(lowered)) == ["left.0 left.1", "right.0 right.1"]


def test_a_sum_that_has_too_many_inputs_alone_stays_with_its_block():
    def forward(m, x):
        for layer in m.layers:
            x = x + layer(x).tanh()
        return x

    def fits(graph):
        return len(graph.inputs) == len(graph.outputs) == 1 and budget(128)(graph)

    layers, args = chain(*[4] * 5)
    lowered = run(Picky(fits=fits), Model(forward, layers=layers), args)
    assert modules(lowered) == ["layers.0 layers.1", "layers.2 layers.3"] and not host_ops(lowered)


def test_a_wide_value_that_may_not_cross_stays_inside():
    def fits(graph):
        return all(x.nbytes <= 16 for x in (*graph.inputs, *graph.outputs)) and at_most(3)(graph)

    lowered = run(Picky(fits=fits), *chain(4, 16, 32, 4, 16, 4))
    assert modules(lowered) == ["0 1 2", "3 4"]


def test_a_pattern_is_never_cut():
    def two_operators(graph):
        return sum(len(node.operators) for node in graph.nodes) <= 2

    model = nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.ReLU(), nn.Tanh())
    lowered = run(Fusing(fits=two_operators), model, (torch.randn(1, 4),))
    assert modules(lowered) == ["0", "1 2", "3"]


def image_net():
    layers = [nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 16, 3), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Conv2d(16, 2, 1), nn.Sigmoid()), torch.randn(1, 4, 8, 8)


@pytest.mark.parametrize(("room", "host"), [(700, []), (300, ["convolution"])])
def test_only_integers_cross_between_the_pieces_of_an_integer_chip(room, host):
    backend = npu(partition_fits=lambda self, graph: budget(room)(graph))
    deployed = Deployed.quantized(backend, *image_net())
    assert len(deployed.graphs) == 2 and max(map(weights_of, deployed.graphs)) <= room
    assert [name for name in deployed.host if name != "permute"] == host
    edges = [value for graph in deployed.graphs for value in (*graph.inputs, *graph.outputs)]
    assert {value.dtype for value in edges} == {torch.int8}
    assert ("does not fit even alone" in deployed.reasons) == bool(host)


def test_a_pattern_that_is_too_large_is_not_blamed_on_its_other_scheme():
    backend = with_tables(partition_fits=lambda self, graph: budget(300)(graph))
    layers = [nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2)]
    calls = [(torch.randn(4, 8),) for _ in range(4)]
    quantized = etbackend.quantize(nn.Sequential(*layers), calls[0], backend, calibration=calls)
    found = reasons(etbackend.lower(quantized, partitioner=AutoTagPartitioner(backend)))
    (reason,) = (reason for reason, ops in found.items() if "aten.linear.default" in ops)
    assert "over 300 bytes" in reason


def test_a_convolution_that_is_too_large_is_not_blamed_on_its_other_scheme():
    backend = with_tables(partition_fits=lambda self, graph: budget(300)(graph))
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 2, 1)).eval()
    calls = [(torch.randn(1, 8, 5, 5),)]
    quantized = etbackend.quantize(model, calls[0], backend, calibration=calls, prefer=INT16)
    found = reasons(etbackend.lower(quantized, partitioner=AutoTagPartitioner(backend)))
    (reason,) = (reason for reason, ops in found.items() if "aten.convolution.default" in ops)
    assert reason == "it does not fit even alone: over 300 bytes"


def test_a_float_backend_is_also_cut_at_a_quantized_models_integers():
    model, x = image_net()
    program = etbackend.quantize(model.eval(), (x,), npu(channels_last=False), calibration=[(x,)])
    lowered = etbackend.lower(program, partitioner=AutoTagPartitioner(Picky(fits=at_most(9))))
    assert_runs_like(program.module(), lowered, (x,))
    first, *later = graphs_of(lowered)
    assert later and all(graph.inputs[0].dtype == torch.int8 for graph in later)
    assert all(value.is_constant or value.shape[0] == 1 for value in first.outputs)


def test_what_legalization_makes_is_split_too():
    backend = chips.chip("mul.Tensor sigmoid", partition_fits=lambda self, g: at_most(2)(g))
    found = chips.Run(backend, nn.Sequential(*[nn.SiLU()] * 3), (torch.randn(2, 4),))
    assert found.delegates == [["sigmoid", "mul"]] * 3 and not found.host


@pytest.mark.parametrize(("most", "is_owned"), [(3, True), (1, False)])
def test_state_is_kept_by_a_piece_that_alone_uses_it(most, is_owned):
    def forward(m, x):
        m.count.copy_(m.count + (y := x.cos().sin()))
        return y.tanh().exp()

    model, asked = Model(forward), []
    model.register_buffer("count", torch.ones(4))

    def fits(graph):
        asked.append(described(graph))
        return at_most(most)(graph)

    def described(graph):
        counts = map(len, (graph.inputs, graph.outputs, graph.state))
        return [node.op for node in graph.nodes], *counts

    lowered = run(Picky(fits=fits, owns_state=True), model, (torch.randn(4),))
    assert any("count" in names for names in owned(lowered)) == is_owned
    assert all(described(graph) in asked for graph in graphs_of(lowered))


def test_branches_and_dynamic_shapes():
    def forward(m, x):
        y = (x * m.w).sin().reshape(x.shape[0], 2, 2).cos().flatten(1)
        return torch.cond(y.sum() > 0, lambda y: (y * m.w).exp().neg().abs(), torch.tanh, (y,))

    model, x = Model(forward, w=weight(4)), torch.randn(3, 4)
    partitioner = AutoTagPartitioner(Picky(fits=at_most(2)))
    shapes = {"inputs": ({0: torch.export.Dim("n", max=8)},)}
    shapes = (*shapes.values(),)
    lowered = etbackend.lower(model, (x,), partitioner, dynamic_shapes=shapes)
    assert max(map(len, delegated_ops(lowered))) == 2
    assert_runs_like(model, lowered, (x,), (torch.randn(7, 4),))


def test_keep_is_asked_about_each_piece():
    class NoSmallOnes(AutoTagPartitioner):
        def keep(self, partition):
            return weights_of(partition) > 400 or Unsupported("too small")

    model, args = chain(8, 8, 2, 8, 8, 8)
    assert modules(etbackend.lower(model, args, NoSmallOnes(Picky(fits=budget(640))))) == ["2 3 4"]


@pytest.mark.parametrize("answer", [None, -8, "too large"])
def test_an_answer_that_is_no_yes_or_no_is_an_error(answer):
    with pytest.raises(EtBackendError, match=rf"partition_fits\(\) returned {answer!r}"):
        run(Picky(fits=lambda graph: answer), *chain(2, 2))


def test_reaching_for_the_weights_is_explained():
    with pytest.raises(AttributeError, match=r"partition_fits.*no `data`"):
        run(Picky(fits=lambda graph: graph.constants[0].data.numel() < 9), *chain(2, 2))
