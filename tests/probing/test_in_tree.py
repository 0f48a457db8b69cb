"""Arm's and Vulkan's partitioners. Vulkan's delegates cannot run here."""

import logging
import os

import pytest
import torch
from support import ROOT, Model, python
from torch import nn
from vendors import assert_computes_like

import etbackend
from etbackend.testing import ownership

pytestmark = [pytest.mark.slow, pytest.mark.once]

ON_TOSA = """
import torch
from delegates import OnTosa, measure, tosa
from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import etbackend

spec, args = TosaCompileSpec("TOSA-1.0+INT"), (torch.randn(4, 8),)
quantizer = TOSAQuantizer(spec).set_global(get_symmetric_quantization_config())
model = prepare_pt2e(torch.export.export(torch.nn.Linear(8, 8), args).module(), quantizer)
model(*args)
model = convert_pt2e(model)
for legalize in (None, True):
    lowered = etbackend.lower(model, args, TOSAPartitioner(spec), legalize=legalize)
    assert len(etbackend.explain(lowered).methods[0].delegates) == 1
    torch.testing.assert_close(OnTosa(lowered.exported_program())(args)[0], model(*args))
print(measure("whisper", tosa))
"""


def test_tosas_reference_model_agrees(tmp_path):
    pins = ROOT / "requirements/tosa.txt"
    done = python("-m", "pip", "install", "--no-deps", "--target", tmp_path, "-r", pins)
    assert done.returncode == 0, done.stderr
    path = os.pathsep.join([str(ROOT / "benchmarks"), str(tmp_path)])
    done = python("-c", ON_TOSA, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stderr
    assert "legalized, 1 and 0;" in done.stdout and float(done.stdout.split("error ")[1]) < 1e-5


def test_vulkan_gets_attention_in_one_delegate(monkeypatch):
    monkeypatch.setattr(logging.root, "level", logging.root.level)  # The import changes it.
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    def forward(m, x):
        return m.layer(nn.functional.scaled_dot_product_attention(m.layer(x), x, x))

    model, x = Model(forward, layer=nn.Linear(8, 8)), torch.randn(1, 2, 6, 8)
    program = etbackend.lower(model, (x,), VulkanPartitioner(), legalize=True)
    assert len(ownership.delegates(program.exported_program())) == 1
    assert not ownership.host_operators(program.exported_program())
    assert_computes_like(model, program, (x,))
