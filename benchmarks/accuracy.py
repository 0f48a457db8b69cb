"""What `quantize` keeps of a pretrained model, in what time and memory, beside two peers.

    python benchmarks/accuracy.py [--only QUANTIZER] [names on Hugging Face]

It needs Linux, and `pip install nncf scikit-image timm transformers`. Each row has a process of its
own. Ours runs on the example's NPU in ExecuTorch's runtime, and the peers' models run in PyTorch.
"""

import argparse
import functools
import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from attention import MINILM, Encoder, sentences
from integers import DEVIATION, MEAN, Classifier
from lowering_memory import MIB, start_peak, status
from skimage import data
from torch import Tensor, nn

import etbackend
import etbackend.runtime
from etbackend.numerics import decibels

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from integer_npu import Npu

NETS = "timm/mobilenetv2_100.ra_in1k", "timm/mobilenetv3_small_100.lamb_in1k", MINILM
SEEN = "astronaut chelsea coffee rocket immunohistochemistry camera brick grass coins moon"
UNSEEN = "motorcycle retina hubble_deep_field clock gravel page"

Calls = list[tuple[Tensor, ...]]
Finish = Callable[[], tuple[Any, str]]
"""Gives something to call, and a remark. It is not timed."""


def views(names: str, count: int) -> Calls:
    """Return random crops of scikit-image's photographs, one photograph after another."""
    generator, calls = torch.Generator().manual_seed(0), []
    for name in (photographs := names.split()):
        pixels = data.stereo_motorcycle()[0] if name == "motorcycle" else getattr(data, name)()
        image = torch.atleast_3d(torch.tensor(pixels)).movedim(-1, 0).expand(1, 3, -1, -1) / 255
        size = min(image.shape[2:]) * 3 // 4
        for _ in range(count // len(photographs)):
            top, left = (
                int(torch.randint(n - size, (), generator=generator)) for n in image.shape[2:]
            )
            crop = image[..., top : top + size, left : left + size]
            small = nn.functional.interpolate(crop, 224, mode="bilinear", antialias=True)
            calls.append((((small - MEAN) / DEVIATION).contiguous(),))
    return calls


def ours(model: nn.Module, calls: Calls, **options: Any) -> Finish:
    program = etbackend.quantize(model, calls[0], Npu(), calibration=calls, **options)

    def finish() -> tuple[Any, str]:
        lowered = etbackend.lower(program, partitioner=etbackend.AutoTagPartitioner(Npu()))
        etbackend.runtime.register(Npu())
        found = etbackend.explain(lowered)
        wide = f", {found.accuracy.wide_share:.0%} in 16 bits" if found.accuracy else ""
        remark = f"{len(found.methods[0].delegates)} delegate{wide}"
        return etbackend.runtime.load(lowered.to_executorch().buffer), remark

    return finish


def by_nncf(model: nn.Module, calls: Calls) -> Finish:
    import nncf

    kind = nncf.ModelType.TRANSFORMER if isinstance(model, Encoder) else None
    result = nncf.quantize(model, nncf.Dataset(calls), subset_size=len(calls), model_type=kind)
    return lambda: (result, "partly in float")


def by_xnnpack(model: nn.Module, calls: Calls) -> Finish:
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    if isinstance(model, Encoder):  # Only the layers, since no scale can hold a mask.
        linear = torch.ops.aten.linear.default
        quantizer = xnnpack.XNNPACKQuantizer().set_operator_type(linear, config)
        quantizer.transform_for_annotation = lambda module: module  # It makes floats of indices.
    prepared = prepare_pt2e(torch.export.export(model, calls[0]).module(), quantizer)
    with torch.no_grad():
        for call in calls:
            prepared(*call)
    result = torch.export.export(convert_pt2e(prepared), calls[0])
    return lambda: (result.module(), "partly in float")


QUANTIZERS: dict[str, tuple[Callable[..., Finish], int]] = {  # With the multiple of the samples.
    "etbackend": (ours, 1),
    "goal=None": (functools.partial(ours, goal=None), 1),
    "ten times the samples": (ours, 10),
    "nncf.quantize": (by_nncf, 1),
    "XNNPACK's quantizer": (by_xnnpack, 1),
}


def measure(name: str, quantizer: str) -> tuple[float, float, float, str]:
    """Return the decibels on unseen data, the seconds, the MiB added at the peak, and a remark."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    quantize, times = QUANTIZERS[quantizer]
    if name.startswith("timm/") or "resnet" in name:
        model, seen, unseen = Classifier(name), views(SEEN, 40 * times), views(UNSEEN, 24)
    else:
        model, calls = Encoder(name), sentences(name)
        seen, unseen = [call for call in calls[::2] for _ in range(times)], calls[1::2]

    @torch.no_grad()
    def answers(run: Any) -> Tensor:
        """A sentence counts without its padding."""
        return torch.cat([run(*c)[c[1].bool() if c[1:] else ...].clone() for c in unseen])

    want = answers(model.eval())
    before, start = start_peak(), time.process_time()
    finish = quantize(model, seen)
    seconds, peak = time.process_time() - start, (status("VmHWM") - before) / MIB
    run, remark = finish()
    return decibels(answers(run), want), seconds, peak, remark


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=NETS)
    parser.add_argument("--only", action="append", choices=QUANTIZERS)
    options = parser.parse_args()
    for name in options.names:
        first = None
        for quantizer in options.only or QUANTIZERS:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found, seconds, peak, remark = pool.apply(measure, (name, quantizer))
            first = first or (seconds, peak)
            print(
                f"{name}, {quantizer}: {found:.1f} dB, {seconds / first[0]:.2f} of the time "
                f"({seconds:.0f} s), {peak / first[1]:.2f} of the memory ({peak:.0f} MiB),",
                remark,
                flush=True,
            )
