"""Seeded random models. Set ETBACKEND_SEEDS to a range, such as 0:3000, for a longer run."""

import os

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.exir import to_edge
from random_models import RandomModel
from support import ROUTES, assert_runs_like, lower_by

import etbackend
from etbackend.backend.operators import resolve
from etbackend.testing import ownership

FOUND_FAULTS = {63, 119, 138, 262, 3096}
SEEDS = sorted(
    {*range(*map(int, os.environ.get("ETBACKEND_SEEDS", "0:12").split(":"))), *FOUND_FAULTS}
)


def stock_to_edge(program):
    try:
        return to_edge(program)
    except (AssertionError, RuntimeError) as error:
        if "Missing input spec" in str(error) or "Failed to map a given dim_order" in str(error):
            pytest.skip("to_edge fails on this strided tensor before any partitioner runs")
        raise


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("seed", SEEDS)
def test_results_and_ownership(seed):
    route = (*ROUTES, "lower")[seed % 4]
    model = RandomModel(seed, everywhere=route != "lower")
    # The same weights, in a model that torch.export takes as it is.
    source = torch.export.export(RandomModel(seed, everywhere=True), model.calls[0])
    partitioner = SamplePartitioner(model.exclude, own_state=model.own_state)
    if route == "to_backend":
        lowered = stock_to_edge(source).to_backend(partitioner)
    else:
        given = model if route == "lower" else source
        lowered = lower_by(route, given, model.calls[0], partitioner)
    etbackend.validate(lowered, strict=True)

    program = lowered.exported_program()
    on_host = ownership.host_tensors(program)
    assert not [
        *ownership.unowned(program),
        *ownership.passed_in(program, source, into_branches=route == "lower"),
        *ownership.needless(program, resolve(model.exclude)),
    ]
    pte = lowered.to_executorch().buffer
    assert not list(ownership.repeats(pte, source, on_host))
    assert_runs_like(model, pte, *model.calls)
