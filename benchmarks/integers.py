"""How much of a pretrained net the LiteRT example takes, and what int8 costs it.

    python benchmarks/integers.py [--weight-budget BYTES] [names on Hugging Face]

It needs `pip install ai-edge-litert ethos-u-vela scikit-image transformers`, and `timm` for timm's.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from skimage import data
from torch import Tensor, nn

import etbackend
import etbackend.runtime
from etbackend.numerics import decibels

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from litert_vela import EthosBackend

NETS = "microsoft/resnet-50", "timm/mobilenetv2_100.ra_in1k", "timm/mobilenetv3_small_100.lamb_in1k"
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


class Classifier(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.net = transformers.AutoModelForImageClassification.from_pretrained(name)

    def forward(self, image: Tensor) -> Tensor:
        return self.net(image).logits


def photographs() -> Iterator[Tensor]:
    for name in ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field"):
        pixels = torch.from_numpy(getattr(data, name)()).movedim(-1, 0)[None] / 255
        small = nn.functional.interpolate(pixels, 224, mode="bilinear", antialias=True)
        yield ((small - MEAN) / DEVIATION).contiguous()


def left_by_vela(blob: bytes, folder: Path) -> int:
    """Return how many operators Arm's compiler does not put on an Ethos-U85."""
    (folder / "net.tflite").write_bytes(blob)
    vela = sys.executable, "-m", "ethosu.vela", "net.tflite", "--accelerator-config=ethos-u85-256"
    (count,) = re.findall(rb"CPU operators = (\d+)", subprocess.check_output(vela, cwd=folder))
    return int(count)


@torch.no_grad()
def measure(name: str, folder: Path, weight_budget: int | None = None) -> dict[str, Any]:
    model, images = Classifier(name).eval(), list(photographs())
    backend = EthosBackend(None, weight_budget)  # Vela is asked afterwards, as a judge.
    mirrored = [(image.flip(-1),) for image in images]
    quantized = etbackend.quantize(model, mirrored[0], backend, calibration=mirrored, goal=10)
    lowered = etbackend.lower(quantized, partitioner=etbackend.AutoTagPartitioner(backend))
    etbackend.save(lowered, folder / "net.pte")
    etbackend.runtime.register(backend)
    runs = etbackend.runtime.load(folder / "net.pte"), quantized.module(), model
    on_chip, simulated, in_float = (torch.cat([run(x).clone() for x in images]) for run in runs)
    modules = lowered.exported_program().graph_module.modules()
    blobs = [module.processed_bytes for module in modules if hasattr(module, "processed_bytes")]
    (report,) = etbackend.explain(lowered).methods
    calls = [
        node for node in lowered.exported_program().graph.nodes if "call_delegate" in node.name
    ]
    crossing = [each.meta["val"] for call in calls for each in (*call.args[1:], *call.users)]
    return {
        "delegates": len(blobs),
        "most weights": max(delegate.weight_bytes for delegate in report.delegates),
        "crossing": sorted({str(value.dtype).removeprefix("torch.") for value in crossing}),
        "transposes": report.transposes,
        "left by Vela": sum(left_by_vela(blob, folder) for blob in blobs),
        "dB to quantized": round(decibels(on_chip, simulated), 1),
        "dB to float": round(decibels(on_chip, in_float), 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=NETS)
    parser.add_argument("--weight-budget", type=int)
    options = parser.parse_args()
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            print(name, measure(name, Path(folder), options.weight_budget), flush=True)
