"""The LiteRT backend within a memory budget, and checked by Vela, Arm's compiler for Ethos-U.

    python examples/litert_vela.py

It needs `pip install ai-edge-litert ethos-u-vela`. The delegates still run on LiteRT's kernels.
What Vela makes of each for the NPU is an artifact.
"""

import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from litert_backend import LiteRtBackend
from torch import nn

import etbackend
from etbackend import Unsupported
from etbackend.backend import Compiled, Graph

LEFT_TO_THE_CPU = re.compile(r"^Warning \(.*?ofm: '([^\n]*)'\nReason: (.*?)\n\n", re.M | re.S)


class EthosBackend(LiteRtBackend):
    """Delegates only what would run on the NPU.

    Args:
        accelerator: The NPU that Vela is to compile for, or None not to ask Vela.
        weight_budget: The most bytes of weights in one delegate.
    """

    id = LiteRtBackend.id  # The runtime is the same.

    def __init__(
        self, accelerator: str | None = "ethos-u85-256", weight_budget: int | None = None
    ) -> None:
        self.accelerator, self.weight_budget = accelerator, weight_budget
        self.version = version("ethos-u-vela") if accelerator else ""

    def cache_key(self) -> object:
        return [self.accelerator]

    def partition_fits(self, partition: Graph) -> bool | Unsupported:
        needed, budget = sum(value.nbytes for value in partition.constants), self.weight_budget
        fits = budget is None or needed <= budget
        return fits or Unsupported(f"its weights are over the budget of {budget:,} bytes")

    def compile(self, graph: Graph) -> bytes | Compiled | Unsupported:
        blob = super().compile(graph)
        if not self.accelerator:
            return blob
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "net.tflite").write_bytes(blob)
            vela = [sys.executable, "-m", "ethosu.vela", "net.tflite", "--output-dir=."]
            vela.append(f"--accelerator-config={self.accelerator}")
            done = subprocess.run(vela, cwd=folder, capture_output=True, text=True)
            if too_large := re.search("Failed to allocate tensors.*", done.stdout + done.stderr):
                return Unsupported(f"Vela: {too_large[0]}")  # `lower` finds where to cut.
            if done.returncode:
                raise RuntimeError(f"Vela failed:\n{done.stdout}{done.stderr}")
            if "CPU operators = 0 " not in done.stdout:
                return refusal(graph, done.stdout)
            for_the_npu = Path(folder, "net_vela.tflite").read_bytes()
        return Compiled(blob, artifacts={"net_vela.tflite": for_the_npu, "vela.txt": done.stdout})


def refusal(graph: Graph, report: str) -> Unsupported:
    """Name the nodes that Vela gives its first reason for. With no names, `lower` bisects."""
    reasons = {name: " ".join(text.split()) for name, text in LEFT_TO_THE_CPU.findall(report)}
    first = next(iter(reasons.values()), "it leaves an operator to the CPU")
    nodes = [node for node in graph.nodes if reasons.get(node.output.name) == first]
    return Unsupported(f"Vela: {first.rstrip('.')}", nodes)


if __name__ == "__main__":
    tall_pool = nn.MaxPool2d((260, 1), 1)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), tall_pool, nn.Conv2d(8, 16, 3), nn.Conv2d(16, 8, 3)
    model, args = nn.Sequential(*layers).eval(), (torch.randn(1, 3, 270, 12),)
    backend = EthosBackend(weight_budget=2048)
    program = etbackend.quantize(model, args, backend, calibration=[args])
    lowered = etbackend.lower(program, partitioner=etbackend.AutoTagPartitioner(backend), jobs=2)
    print(etbackend.explain(lowered))
    print(etbackend.compare(program, lowered, args))
