"""The kernels that `inspect` lists are all that the C++ runtime looks up."""

import pytest
from native_models import MODELS
from native_support import program_from, run
from support import delegates

from etbackend import serialization
from etbackend.diagnostics import inspect
from etbackend.runtime import native
from etbackend.sample import SampleBackend, own_kernels

pytestmark = [pytest.mark.slow, pytest.mark.once]


def test_every_model_loads_with_only_the_listed_kernels(tmp_path):
    loader = program_from("load_with_kernels.cpp", tmp_path)
    command = loader, native.library(SampleBackend()), tmp_path / "model.pte"
    left_out = set()
    for name, model in MODELS.items():
        (tmp_path / "model.pte").write_bytes(model().pte)
        kernels = inspect(model().pte).kernels
        run(*command, *kernels)
        if name == "registry_elements":
            with pytest.raises(AssertionError, match=r"the kernel aten::\S+ is not linked in"):
                run(*command)
        for delegate in delegates(model().lowered):
            for node in serialization.read(delegate.processed_bytes).nodes:
                if native.fallback_kernels([node]) - set(kernels):
                    left_out.add(node.op)
    assert left_out == own_kernels.IN_ANY_DTYPE | own_kernels.IN_FLOAT32
