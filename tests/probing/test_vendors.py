"""`lower(legalize=True)` for a partitioner that is known only by what it tags."""

import inspect
import logging

import pytest
import torch
from etbackend.partitioners import OwningPartitioner
from executorch.exir.backend.partitioner import DelegationSpec
from support import Model, assert_runs_like, delegated_ops, delegates, host_ops, weight
from torch import nn
from vendors import (
    Brittle,
    Choosy,
    KeepsLinear,
    Overpromising,
    Stateful,
    Vendor,
    assert_computes_like,
)

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError
from etbackend._ir import graphs
from etbackend.errors import EtBackendWarning
from etbackend.sample import SampleBackend

pytestmark = pytest.mark.once

X = torch.randn(64, 8)


def net():
    def forward(m, x):
        return m.second(-m.first(x).sigmoid().square()).relu()

    return Model(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8))


def file(model, partitioner, **options):
    return etbackend.lower(model, (X,), partitioner, **options).to_executorch().buffer


@pytest.mark.parametrize("vendor", [Vendor, Choosy, Brittle, Stateful])
def test_a_gap_between_delegates_is_closed(vendor):
    model = net()
    assert "aten.neg.default" in host_ops(etbackend.lower(model, (X,), vendor()))
    lowered = etbackend.lower(model, (X,), vendor(), legalize=True)
    assert (len(delegates(lowered)), host_ops(lowered)) == (1, [])
    assert_computes_like(model, lowered, (X,))


def test_the_probes_leave_no_trace_on_the_partitioner_or_in_the_log():
    class Chatty(Stateful):
        def partition(self, program):
            logging.getLogger("vendor").error("partitioning")
            return super().partition(program)

    records, partitioner = [], Chatty()
    logging.getLogger("vendor").addFilter(records.append)
    etbackend.lower(net(), (X,), partitioner, legalize=True)
    assert partitioner.seen["tags"] == ["tag0"] and len(records) == 1


def test_a_module_that_it_was_told_to_leave_stays_on_the_host():
    class Leaving(Vendor):
        def supports(self, node):
            return graphs.module_path(node) != "1" and super().supports(node)

    lowered = etbackend.lower(nn.Sequential(net(), net(), net()), (X,), Leaving(), legalize=True)
    assert host_ops(lowered).count("aten.neg.default") == 1


def test_questions_share_probes():
    calls = []

    class Counting(Vendor):
        def partition(self, program):
            calls.append(1)
            return super().partition(program)

    model = nn.Sequential(*(net() for _ in range(6)))
    assert len(delegates(etbackend.lower(model, (X,), Counting(), legalize=True))) == 1
    assert len(calls) < 12


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (x + x).sigmoid(),  # It takes everything.
        lambda m, x: x.sin(),  # It takes nothing.
        lambda m, x: (x + x).sin().clone().relu().cos(),  # No rule helps.
    ],
)
def test_with_nothing_to_gain_the_file_is_the_same(function):
    class WithClone(Vendor):
        takes = Vendor.takes | {"_clone_dim_order"}

    model = Model(function)
    assert file(model, WithClone(), legalize=True) == file(model, WithClone())


def test_no_table_makes_the_file_grow():
    def forward(m, x):
        table = (torch.arange(64)[:, None] * torch.arange(128)).float().sin()
        return -(x[0, 0] * table).sigmoid()

    model = Model(forward)
    lowered = etbackend.lower(model, (X,), Vendor(), legalize=True)
    assert "aten.sin.default" in host_ops(lowered) and "aten.neg.default" not in host_ops(lowered)
    assert len(lowered.to_executorch().buffer) <= len(file(model, Vendor()))


def test_what_is_tagged_and_does_not_compile_counts_as_refused():
    class Optimist(Vendor):
        takes, backend_id = (Vendor.takes - {"mul"}) | {"sub", "abs"}, Overpromising.__name__

    model = Model(lambda m, x: (-(x + x).sigmoid()).relu().relu().clamp(0).sigmoid())
    lowered = etbackend.lower(model, (X,), Optimist(), legalize=True)
    assert host_ops(lowered) == ["aten.neg.default"]  # Its only rewrite has a `sub`.
    assert_computes_like(model, lowered, (X,))


def test_a_failure_that_no_probe_shows_gives_the_plain_result():
    class SmallOnly(Vendor):
        def partition(self, program):
            result = super().partition(program)
            is_real = any("first" in node.name for node in program.graph.nodes)
            if is_real and len(result.partition_tags) == 1:
                (tag,) = result.partition_tags
                result.partition_tags[tag] = DelegationSpec("Absent", [])
            return result

    model = net()
    with pytest.warns(EtBackendWarning, match="lowered without legalize"):
        assert file(model, SmallOnly(), legalize=True) == file(model, SmallOnly())


def test_a_partitioner_that_always_raises_does_so_with_legalize():
    class Broken(Vendor):
        def partition(self, program):
            raise OSError("no licence")

    with pytest.raises(OSError, match="no licence"):
        etbackend.lower(net(), (X,), Broken(), legalize=True)


def test_its_test_for_whole_operators_is_shown_aten():
    lowered = etbackend.lower(nn.Linear(8, 8), (X,), KeepsLinear())
    assert delegated_ops(lowered) == [["aten.linear.default"]]


def test_one_that_insists_on_the_stock_route_is_served():
    class Insisting(Vendor):  # As those of MLX and Core AI do.
        def partition(self, program):
            assert "to_edge_transform_and_lower" in [frame.function for frame in inspect.stack(0)]
            return super().partition(program)

    assert len(delegates(etbackend.lower(net(), (X,), Insisting(), legalize=True))) == 1


def test_methods_still_share_a_weight():
    class WithConvolution(Vendor):
        takes = (Vendor.takes - {"addmm"}) | {"convolution"}

    layer = nn.Linear(8, 4096)
    models = {"a": layer, "b": Model(lambda m, x: m.w.sum() * x, w=layer.weight)}
    plain, legalized = (
        etbackend.lower(models, (X,), {"a": WithConvolution()}, legalize=flag)
        for flag in (None, True)
    )
    assert len(legalized.to_executorch().buffer) <= len(plain.to_executorch().buffer) + 2048


def test_the_bodies_of_control_flow_keep_their_results():
    def forward(m, x):
        y = torch.cond(x.sum() > 0, lambda x: -x.sigmoid(), lambda x: x.square(), (x,))
        return (-(y * m.w).relu()).sigmoid()

    model = Model(forward, w=weight(8))
    lowered = etbackend.lower(model, (X,), Vendor(), legalize=True)
    assert host_ops(lowered).count("aten.neg.default") == 1  # It tags nothing in a branch.
    assert_computes_like(model, lowered, (X.abs(),), (-X.abs(),))


@pytest.mark.parametrize("wrap", [lambda inner: inner, OwningPartitioner])
def test_it_overrides_what_one_of_ours_asks_for(wrap):
    model = Model(lambda m, x: -(x + x))
    for own in (False, True):
        partitioner = wrap(AutoTagPartitioner(SampleBackend(), ops=["add", "mul"], legalize=own))
        for given, is_on in ((True, True), (False, False), (None, own)):
            lowered = etbackend.lower(model, (X,), partitioner, legalize=given)
            assert host_ops(lowered) == ([] if is_on else ["aten.neg.default"])
    assert_runs_like(model, lowered, (X,))


def test_legalize_is_a_boolean():
    with pytest.raises(EtBackendError, match="True, False or None"):
        etbackend.lower(net(), (X,), Vendor(), legalize="no")


def test_a_partitioner_that_is_missing_or_misplaced_is_an_error():
    program = torch.export.export(net(), (X,))
    with pytest.raises(EtBackendError, match="partitioner="):
        etbackend.lower(program, [Vendor()])
    with pytest.raises(EtBackendError, match="needs a partitioner"):
        etbackend.lower(program, legalize=True)


def test_explain_says_what_it_would_gain():
    model = net()
    report = etbackend.explain(etbackend.lower(model, (X,), Vendor()))
    assert "1 delegate in place of 2, and 0 operators on the host in place of 2" in str(report)
    (legalized,) = etbackend.explain(etbackend.lower(model, (X,), Vendor(), legalize=True)).methods
    assert legalized.with_legalize is None
    assert {each.op for each in legalized.rewrites} == {"aten.neg.default", "aten.square.default"}
