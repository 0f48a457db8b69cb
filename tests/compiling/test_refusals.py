"""A compiler that says no, by name or not, or that raises."""

import math

import pytest
import torch
from compiling.compilers import (
    POISON,
    Fusing,
    Picky,
    budget,
    chain,
    modules,
    naming,
    poisoned,
    run,
    silent,
    weights_of,
)
from etbackend.partitioners import OwningPartitioner, SamplePartitioner
from legalization import chips
from quantization.any_chip import Deployed, Simulator, npu
from support import ROUTES, Model, NegToMul, assert_runs_like, graphs_of, host_ops, reasons, weight
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError, Unsupported

WORDS = "the compiler refused it: error 7: bad weight"
X = torch.randn(2, 4)


def test_named_nodes_go_to_the_host_with_the_compilers_words():
    backend = Picky(verdict=naming)
    lowered = run(backend, *chain(*[4] * 7, poison=[1, 4]))
    assert modules(lowered) == ["0", "2 3", "5"] and len(backend.compiled) == 4
    assert reasons(lowered) == {WORDS: {"aten.linear.default": 2}}


def test_explain_promises_no_rewrite_that_the_compiler_has_not_seen():
    backend = chips.chip("linear", compile=refusing("linear"), legalize=False)
    assert "With legalize" not in chips.Run(backend, *chain(4, 4, 4, 4, poison=[1])).report


@pytest.mark.parametrize(("size", "places"), [(32, [0]), (32, [13]), (32, [31]), (64, [5, 50])])
def test_bisection_takes_a_logarithmic_number_of_compiles(size, places):
    backend = Picky(verdict=silent)
    lowered = run(backend, *chain(*[2] * (size + 1), poison=places))
    taken = " ".join(modules(lowered)).split()
    assert sorted(set(range(size)) - set(map(int, taken))) == places
    assert reasons(lowered) == {WORDS: {"aten.linear.default": len(places)}}
    assert len(backend.compiled) <= len(places) * (math.log2(size) + 5)


def test_a_compiler_that_takes_nothing():
    backend = Picky(verdict=lambda graph: Unsupported("no licence"))
    lowered = run(backend, *chain(*[2] * 17))
    assert not modules(lowered) and len(backend.compiled) < 40


def test_what_is_refused_only_as_a_whole_is_cut_and_stays_on_the_chip():
    def verdict(graph):
        return Unsupported("out of memory") if len(graph.nodes) > 5 else None

    lowered = run(Picky(verdict=verdict), *chain(*[2] * 13))
    assert modules(lowered) == ["0 1 2 3 4", "5 6 7 8 9", "10 11"] and not host_ops(lowered)
    assert "because the compiler refused the whole: out of memory" in str(
        etbackend.explain(lowered)
    )


def test_two_nodes_that_cannot_be_together_are_parted():
    def verdict(graph):
        return Unsupported("clash") if {"1", "4"} <= {n.module for n in graph.nodes} else None

    assert modules(run(Picky(verdict=verdict), *chain(*[2] * 7))) == ["0 1 2 3", "4 5"]


def test_a_refusal_within_a_budget():
    lowered = run(Picky(fits=budget(200), verdict=silent), *chain(*[4] * 9, poison=[4]))
    assert max(map(weights_of, graphs_of(lowered))) <= 200
    assert " ".join(modules(lowered)) == "0 1 2 3 5 6 7" and len(modules(lowered)) == 3


@pytest.mark.parametrize(("inputs", "host"), [(2, ["mm"]), (1, ["mm", "add"])])
def test_bisection_compiles_only_what_fits(inputs, host):
    def forward(m, x):
        for layer in m.layers:
            x = x + layer(x).tanh()
        return x

    def fits(graph):
        return len(graph.inputs) <= inputs and len(graph.outputs) == 1

    def verdict(graph):
        assert fits(graph)
        return silent(graph)

    layers, args = chain(*[4] * 6, poison=[3])
    lowered = run(Picky(fits=fits, verdict=verdict), Model(forward, layers=layers), args)
    assert chips.short(host_ops(lowered)) == ["permute", *host]


@pytest.mark.parametrize("verdict", [naming, silent])
def test_partitions_that_did_not_change_are_not_compiled_again(verdict):
    def forward(m, x):
        y = m.first(x)
        z = m.second(torch.sin(y))
        u, v = z.sin(), (z + y).sin()
        return m.last(u * x) - v, m.last(v).cos()

    layers = {"first": nn.Linear(4, 4), "last": nn.Linear(4, 4)}
    model = Model(forward, second=chain(4, 4, 4, 4, poison=[1])[0], **layers)
    backend = Picky(verdict=verdict)
    lowered = run(backend, model, (X,), exclude=["sin"])
    assert "second.1" not in " ".join(modules(lowered))
    assert sum("first" in names for names in backend.compiled) == 1
    assert sum("last" in names for names in backend.compiled) == 1


def test_nor_are_those_of_another_method_and_backend():
    class Other(Picky):
        pass

    models = {"a": chain(4, 4, 4)[0], "b": chain(4, 4, 4, poison=[0])[0]}
    backends = {"a": Other(), "b": Picky(verdict=naming)}
    chosen = {name: AutoTagPartitioner(backend) for name, backend in backends.items()}
    etbackend.lower(models, dict.fromkeys(models, (X,)), chosen)
    assert [len(backend.compiled) for backend in backends.values()] == [1, 2]


def refusing(*names, base=etbackend.Simulator, by_name=True):
    """Return a `compile` that refuses these operators, and only where they have the poison."""

    def compile(self, graph):
        bad = [node for node in poisoned(graph) if node.op.split(".")[1] in names]
        if bad:
            return Unsupported("error 7: bad weight", bad if by_name else ())
        return base.compile(self, graph)

    return compile


@pytest.mark.parametrize("by_name", [True, False])
def test_legalization_has_its_try(by_name):
    backend = chips.chip("linear convolution view", compile=refusing("linear", by_name=by_name))
    model, args = chain(4, 4, 4, 4, poison=[1])
    assert chips.Run(backend, model, args).whole == ["linear", "convolution", "linear"]


def test_a_rewrite_that_is_refused_too_is_not_searched_for_again():
    sizes, refuse = [], refusing("linear", "convolution", by_name=False)

    def compile(self, graph):
        sizes.append(len(graph.nodes))
        return refuse(self, graph)

    backend = chips.chip("linear convolution view", compile=compile)
    found = chips.Run(backend, *chain(*[4] * 33, poison=[20]))
    assert list(map(len, found.delegates)) == [20, 11]
    rewritten = sizes.index(34)  # With a convolution between two views.
    assert {size for size in sizes[rewritten:] if 3 < size < 32} <= {20, 11}


def test_what_no_rewrite_helps_is_on_the_host_as_it_was():
    names = "linear convolution mm matmul bmm mul"
    operators = "linear convolution mm matmul bmm mul.Tensor sum.dim_IntList view permute"
    backend = chips.chip(operators, compile=refusing(*names.split()))
    found = chips.Run(backend, *chain(4, 4, 4, 4, poison=[1]))
    assert found.delegates == [["linear"], ["linear"]] and found.host == ["permute", "mm"]
    assert f"On the host, because {WORDS}" in found.report


def test_a_refused_part_of_a_rewrite_gets_another_rewrite_or_none():
    def compile(self, graph):
        bad = [node for node in graph.nodes if "sigmoid" in node.op]
        return Unsupported("no table", bad) if bad else etbackend.Simulator.compile(self, graph)

    model = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Linear(4, 4))
    backend = chips.chip("linear sigmoid exp reciprocal mul.Tensor add.Tensor", compile=compile)
    assert "exp" in chips.Run(backend, model, (X,)).whole
    found = chips.Run(chips.chip("linear sigmoid mul.Tensor", compile=compile), model, (X,))
    assert "sigmoid" in found.host and "the compiler refused it: no table" in found.report


@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.parametrize("bad", ["convolution", "sigmoid"])
def test_on_an_integer_chip_with_its_channels_last(bad, by_name):
    def compile(self, graph):
        found = [n for n in graph.nodes if n.module == "middle" and bad in n.op]
        if found:
            return Unsupported("error 7: bad weight", found if by_name else ())
        return Simulator.compile(self, graph)

    def forward(m, x):
        return m.last(m.middle(m.first(x).relu()))

    middle = nn.Conv2d(4, 4, 3) if bad == "convolution" else nn.Sigmoid()
    model = Model(forward, first=nn.Conv2d(3, 4, 3), middle=middle, last=nn.Conv2d(4, 2, 3))
    backend = npu(compile=compile, legalize=False)
    deployed = Deployed.quantized(backend, model, torch.randn(1, 3, 10, 10))
    assert [name for name in deployed.host if name != "permute"] == [bad]
    assert WORDS in deployed.reasons and len(deployed.graphs) == 2
    edges = [value for graph in deployed.graphs for value in (*graph.inputs, *graph.outputs)]
    assert {value.dtype for value in edges} == {torch.int8}


@pytest.mark.parametrize(("blamed", "left"), [("pattern", "2"), ("part", "0|2")])
def test_a_pattern_or_one_of_its_parts(blamed, left):
    def verdict(graph):
        found = [
            node if blamed == "pattern" else node.parts[1] for node in graph.nodes if node.parts
        ]
        return Unsupported("no fusion", found) if found else None

    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Tanh())
    assert "|".join(modules(run(Fusing(verdict=verdict), model, (X,)))) == left


def test_a_node_that_the_backends_own_pass_made():
    def verdict(graph):
        found = [node for node in graph.nodes if "mul" in node.op]
        return Unsupported("no multiplier", found) if found else None

    backend = Picky(verdict=verdict, passes=[NegToMul()])
    assert host_ops(run(backend, Model(lambda m, x: (-x.cos()).exp()), (X,))) == [
        "aten.neg.default"
    ]


def test_in_a_branch_and_beside_state():
    def forward(m, x):
        m.total.add_(x * m.good)
        return torch.cond(x.sum() > 0, lambda y: (y * m.bad).cos(), torch.tanh, (m.total + x,))

    model = Model(forward, good=weight(4), bad=torch.full([4], POISON))
    model.register_buffer("total", torch.ones(2, 4))
    lowered = run(Picky(verdict=silent, owns_state=True), model, (X.abs(),))
    assert reasons(lowered)[WORDS] == {"aten.mul.Tensor": 1}


def test_a_later_partitioner_takes_it_also_behind_a_wrapper():
    model, args = chain(4, 4, 4, 4, poison=[1])
    first = OwningPartitioner(AutoTagPartitioner(Picky(verdict=naming)))
    lowered = etbackend.lower(model, args, [first, SamplePartitioner()])
    assert modules(lowered) == ["0", "1", "2"]
    assert_runs_like(model, lowered, args)


def test_a_partitioner_that_insists_is_an_error_and_no_loop():
    class Insisting(AutoTagPartitioner):
        def partition(self, program):
            result = super().partition(program)
            for node in result.tagged_exported_program.graph.nodes:
                if node.op == "call_function":
                    node.meta["delegation_tag"] = next(iter(result.partition_tags))
            return result

    def verdict(graph):
        return Unsupported("never", [node for node in graph.nodes if "sin" in node.op])

    with pytest.raises(EtBackendError, match=r"refused partition 1 .*never\. Refuse its"):
        etbackend.lower(Model(lambda m, x: x.sin().cos()), (X,), Insisting(Picky(verdict=verdict)))


@pytest.mark.parametrize("route", ROUTES[1:])
def test_on_the_stock_routes_it_is_an_error_with_the_remedy(route):
    def forward(m, x):
        return x.cos()

    backend = Picky(verdict=lambda graph: Unsupported("out of registers"))
    message = r"test_refusals\.py:\d+.*out of registers.*etbackend\.lower\(\).*keep\(\)"
    with pytest.raises(EtBackendError, match=message):
        run(backend, Model(forward), (X,), route)
    assert len(backend.compiled) == 1


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", [ZeroDivisionError, EtBackendError])
def test_an_exception_keeps_its_type_and_names_the_partition(route, kind):
    def forward(m, x):
        y = x.exp().sin()
        return y.cos()

    def verdict(graph):
        if "cos" in graph.nodes[0].op:
            raise kind("crash")

    message = r"(?s)crash.*partition 2 of 2 of 'forward'.*test_refusals\.py:\d+: return y\.cos"
    with pytest.raises(kind, match=message):
        run(Picky(verdict=verdict), Model(forward), (X,), route, exclude=["sin"])


@pytest.mark.parametrize("nodes", [["aten_cos_default"], "cos", 3])
def test_naming_what_is_no_node(nodes):
    with pytest.raises(EtBackendError, match="no node of its graph"):
        run(Picky(verdict=lambda graph: Unsupported("no", nodes)), *chain(2, 2))


def test_a_compiler_that_names_only_its_first_error_costs_no_quadratic_time():
    def first(graph):
        return Unsupported("error 7: bad weight", nodes[:1]) if (nodes := poisoned(graph)) else None

    def nodes_compiled(layers):
        backend = Picky(verdict=first)
        lowered = run(backend, *chain(*[4] * (2 * layers + 1), poison=range(1, 2 * layers, 2)))
        assert modules(lowered) == [str(n) for n in range(0, 2 * layers, 2)]
        return sum(map(len, backend.compiled))

    assert nodes_compiled(16) <= 8 * nodes_compiled(4)
