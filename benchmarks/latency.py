"""Latency of the sample's C++ runtime over XNNPACK's, on pretrained models.

python benchmarks/latency.py [MODEL...] [--threads 1 2] [--keep FOLDER]

The two runtimes take turns in one process. It fails if a result is wrong or a file too large.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from etbackend.partitioners import SamplePartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from torch import Tensor, nn

import etbackend
from etbackend.sample import SampleBackend


def tokens(count: int) -> tuple[Tensor, ...]:
    return torch.randint(1000, 20000, (1, count)), torch.ones(1, count, dtype=torch.long)


def image(size: int) -> tuple[Tensor, ...]:
    return (torch.randn(1, 3, size, size),)


MODELS: dict[str, tuple[str, str, Callable[[int], tuple[Tensor, ...]], int]] = {
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", tokens, 128),
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", tokens, 64),
    "resnet-50": ("AutoModelForImageClassification", "microsoft/resnet-50", image, 224),
    "distilbert": ("AutoModel", "distilbert/distilbert-base-uncased", tokens, 128),
    "roberta": ("AutoModel", "FacebookAI/roberta-base", tokens, 128),
    "mpnet": ("AutoModel", "sentence-transformers/all-mpnet-base-v2", tokens, 128),
    "dinov2": ("AutoModel", "facebook/dinov2-small", image, 224),
    "t5-encoder": ("T5EncoderModel", "google-t5/t5-small", tokens, 128),
}


class FirstOutput(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        model.config.use_cache = False
        self.model = model

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


def export(name: str, folder: Path) -> None:
    kind, repository, make_inputs, size = MODELS[name]
    torch.manual_seed(0)
    model = FirstOutput(getattr(transformers, kind).from_pretrained(repository)).eval()
    inputs = make_inputs(size)
    folder.mkdir(parents=True, exist_ok=True)
    etbackend.save(etbackend.lower(model, inputs, SamplePartitioner()), folder / "sample.pte")
    program = torch.export.export(model, inputs)
    peer = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    (folder / "xnnpack.pte").write_bytes(peer.to_executorch().buffer)
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    with torch.no_grad():
        torch.save((inputs, model(*inputs), weights), folder / "reference.pt")


def measure(folder: Path, threads: int, repeats: int) -> str:
    inputs, expected, weights = torch.load(folder / "reference.pt")
    portable_lib._unsafe_reset_threadpool(threads)
    programs = [Runtime.get().load_program(folder / f"{n}.pte") for n in ("sample", "xnnpack")]
    methods = [program.load_method("forward") for program in programs]
    error = (methods[0].execute(inputs)[0] - expected).abs().max() / expected.abs().max()
    size = (folder / "sample.pte").stat().st_size / weights
    if not error <= 1e-4 or size > 1.02:
        raise SystemExit(f"{folder.name}: the error is {error:.1e} and the size {size:.3f}.")
    methods[1].execute(inputs)
    times: list[list[float]] = [[], []]
    for _ in range(repeats):
        for method, taken in zip(methods, times, strict=True):
            start = time.perf_counter()
            method.execute(inputs)
            taken.append(1000 * (time.perf_counter() - start))
    ours, theirs = map(statistics.median, times)
    return f"{ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} | {error:.0e} | {size:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS)[:3], help=f"of {list(MODELS)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=30)
    parser.add_argument("--keep", type=Path, help="keep the exported files here, and reuse them")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model {min(unknown)!r}")
    torch.set_num_threads(1)  # Or its idle threads would spin beside the runtimes' own.
    etbackend.runtime.register(SampleBackend(), native=True)
    print("| Model | Threads | Sample, ms | XNNPACK, ms | Ratio | Error | File / weights |")
    print("| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.models:
            folder = (options.keep or Path(temporary)) / name
            if not (folder / "reference.pt").exists():
                export(name, folder)
            for threads in options.threads:
                row = measure(folder, threads, options.repeats)
                print(f"| {name} | {threads} | {row} |", flush=True)


if __name__ == "__main__":
    main()
