"""A four-bit language model on the sample's C++ runtime, over the same on XNNPACK. Needs Linux.

python benchmarks/four_bits.py [--threads 1 2] [--context 256] [--keep FOLDER]

Both have groups of 32 and dynamic int8 activations, and take turns in one process. XNNPACK's
embedding is in float, which is the only way that it runs. Its export takes a quarter of an hour.
"""

import argparse
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from torch import Tensor

import etbackend
from etbackend.numerics import decibels
from etbackend.sample import SampleBackend

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import llm

NAMES = ("sample", "xnnpack")
PREFILL, DECODED = 64, 32
TEXT = (
    "The lighthouse stood at the end of a long spit of shingle, and for forty years one family "
    "kept its lamp. Each evening they climbed the stairs with a can of oil, trimmed the wick and "
    "wound the clockwork that turned the lens. In winter the sea often covered the path, and then "
    "they lived for days on what was in the cellar. When the lamp was made electric, the "
    "youngest daughter moved inland, and wrote that she could not sleep without the light going "
    "round."
)


def calls(name: str) -> list[tuple[Tensor, Tensor]]:
    """Return a prefill, and then the text's next tokens one by one."""
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(TEXT * 2))
    positions = torch.arange(PREFILL + DECODED).split([PREFILL, *[1] * DECODED])
    return [(tokens[places][None], places) for places in positions]


def export(name: str, options: Any, folder: Path) -> None:
    decoder = llm.quantized(options.model, options.context, embedding=name == "sample")
    if name == "sample":
        llm.export(decoder, folder / "sample.pte")
    else:
        with torch.no_grad():
            program = torch.export.export(decoder, **decoder.example(), strict=True)
        peer = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        final = peer.to_executorch(ExecutorchBackendConfig(do_quant_fusion_and_const_prop=True))
        (folder / "xnnpack.pte").write_bytes(final.buffer)
    with torch.no_grad():
        logits = torch.cat([decoder(*call) for call in calls(options.model)])
    cache = sum(buffer.nbytes for buffer in decoder.cached.buffers(recurse=False))
    torch.save((logits, cache), folder / f"{name}.pt")


def load(path: Path) -> Any:
    program = Runtime.get().load_program(path)
    method = program.load_method("forward")
    return lambda call, _=program: method.execute(call)[0]


def added_memory(path: Path, inputs: list[tuple[Tensor, Tensor]]) -> int:
    """Return how far loading and running raise the peak of a new process, mapped pages included."""

    def status(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    etbackend.runtime.register(SampleBackend(), native=True)
    portable_lib._unsafe_reset_threadpool(1)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
    before = status("VmRSS")
    run = load(path)
    for call in inputs:
        run(call)
    return status("VmHWM") - before


def times(folder: Path, inputs: Any, threads: int, repeats: int) -> list[list[float]]:
    """Return the median milliseconds of each runtime, for a decoded token and for the prefill."""
    portable_lib._unsafe_reset_threadpool(threads)
    runs = [load(folder / f"{name}.pte") for name in NAMES]
    taken: list[list[list[float]]] = [[[], []], [[], []]]
    for _ in range(repeats):
        for which, run in enumerate(runs):
            for call in inputs:
                start = time.perf_counter()
                run(call)
                taken[call is inputs[0]][which].append(1000 * (time.perf_counter() - start))
    return [list(map(statistics.median, both)) for both in taken]


def report(options: Any, folder: Path) -> None:
    def row(what: str, ours: float, theirs: float, digits: int) -> None:
        print(f"| {what} | {ours:.{digits}f} | {theirs:.{digits}f} | {ours / theirs:.2f} |")

    inputs = calls(options.model)
    print(re.findall(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[0])
    print("| | Sample | XNNPACK | Ratio |\n| --- | --- | --- | --- |")
    for threads in options.threads:
        token, prefill = times(folder, inputs, threads, options.repeats)
        row(f"A decoded token, ms, threads: {threads}", *token, 1)
        row(f"A prefill of {PREFILL}, ms, threads: {threads}", *prefill, 0)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    sizes, memory, noise = [], [], []
    for name in NAMES:
        path, (wanted, cache) = folder / f"{name}.pte", torch.load(folder / f"{name}.pt")
        sizes.append(path.stat().st_size / (4 * model.num_parameters()))
        with multiprocessing.get_context("spawn").Pool(1) as process:
            memory.append(
                (process.apply(added_memory, (path, inputs)) - cache) / path.stat().st_size
            )
        noise.append(decibels(torch.cat(list(map(load(path), inputs))), wanted))
    row("File, over the float weights", *sizes, 3)
    print(f"| Memory added, less the cache, over the file | {memory[0]:.2f} | {memory[1]:.2f} | |")
    print(f"| Logits against the quantized model, dB | {noise[0]:.1f} | {noise[1]:.1f} | |")
    if noise[0] < noise[1] - 3:
        raise SystemExit("The sample's logits are more than 3 dB worse than XNNPACK's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=llm.MODEL)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--keep", type=Path, help="keep the exported files here, and reuse them")
    options = parser.parse_args()
    torch.set_num_threads(1)  # Or its idle threads would spin beside the runtimes' own.
    with tempfile.TemporaryDirectory() as temporary:
        own = re.sub(r"\W", "_", f"{options.model}_{options.context}")
        (folder := (options.keep or Path(temporary)) / own).mkdir(parents=True, exist_ok=True)
        for name in reversed(NAMES):
            if not (folder / f"{name}.pt").exists():
                export(name, options, folder)
        etbackend.runtime.register(SampleBackend(), native=True)
        report(options, folder)


if __name__ == "__main__":
    main()
