"""A four-bit language model on the sample's C++ runtime, XNNPACK and llama.cpp. Needs Linux.

python benchmarks/four_bits.py [--threads 1 2] [--context 256] [--llama-cpp FOLDER] [--keep FOLDER]

All have four-bit weights in groups of 32 and int8 activations, and they take turns. Each of the
two exports takes some minutes. llama.cpp needs `pip install gguf`, and is skipped if it is absent.
"""

import argparse
import importlib.util
import multiprocessing
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import four_bits_peers as peers
import torch
import transformers
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from torch import Tensor

import etbackend
from etbackend.numerics import decibels
from etbackend.sample import SampleBackend

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import llm

FILES = {"Sample": "sample.pte", "XNNPACK": "xnnpack.pte", "llama.cpp": "q4_0.gguf"}
PROGRAMS = "Sample", "XNNPACK"  # These run in ExecuTorch, in this process.
PREFILL, DECODED = 64, 32
TEXT = (
    "The lighthouse stood at the end of a long spit of shingle, and for forty years one family "
    "kept its lamp. Each evening they climbed the stairs with a can of oil, trimmed the wick and "
    "wound the clockwork that turned the lens. In winter the sea often covered the path, and then "
    "they lived for days on what was in the cellar. When the lamp was made electric, the "
    "youngest daughter moved inland, and wrote that she could not sleep without the light going "
    "round."
)
Calls = list[tuple[Tensor, Tensor]]


def calls(name: str) -> Calls:
    """Return a prefill, and then the text's next tokens one by one."""
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(TEXT * 2))
    positions = torch.arange(PREFILL + DECODED).split([PREFILL, *[1] * DECODED])
    return [(tokens[places][None], places) for places in positions]


def texts(name: str, inputs: Calls) -> list[str]:
    """Return the text up to the end of each call."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.cat([each[0] for each, _ in inputs])
    return [tokenizer.decode(tokens[: places[-1] + 1]) for _, places in inputs]


def find_llama_cpp(folder: Path | None) -> peers.LlamaCpp | None:
    found = shutil.which("llama-bench", path=folder)
    absent = [tool for tool in peers.TOOLS if not (found and Path(found).with_name(tool).exists())]
    if absent:
        print(f"Skipping llama.cpp: {absent[0]} was not found. Give its folder as --llama-cpp.")
    elif not importlib.util.find_spec("gguf"):
        print("Skipping llama.cpp: it needs `pip install gguf`.")
    else:
        return peers.LlamaCpp(Path(found).absolute().parent)
    return None


def export(options: Any, model: Any, llama: peers.LlamaCpp | None, folder: Path) -> None:
    """Write the files that the folder does not have yet."""
    inputs = calls(options.model)
    if llama and not (folder / FILES["llama.cpp"]).exists():
        with tempfile.TemporaryDirectory() as temporary:
            peers.write_gguf(model, floats := Path(temporary, "float.gguf"))
            got = llama.logits(floats, texts(options.model, inputs)[0])
            agreement = decibels(got, model(inputs[0][0]).logits[0, -1])
            print(f"llama.cpp in float is {agreement:.1f} dB from the model.")
            if not agreement > 40:
                raise SystemExit("The GGUF file is not the same model.")
            llama.quantize(floats, folder / FILES["llama.cpp"])
    if not (folder / FILES["XNNPACK"]).exists():
        peers.export_xnnpack(model, options.context, folder / FILES["XNNPACK"])
    if not (folder / "sample.pt").exists():
        decoder = llm.quantized(options.model, options.context)
        llm.export(decoder, folder / FILES["Sample"])
        logits = torch.cat([decoder(*call) for call in inputs])
        cache = sum(buffer.nbytes for buffer in decoder.cached.buffers(recurse=False))
        torch.save((logits, cache), folder / "sample.pt")


def register() -> None:
    etbackend.runtime.register(SampleBackend(), native=True)
    peers.register_kernels()


def load(path: Path) -> Any:
    program = Runtime.get().load_program(path)
    method = program.load_method("forward")
    count = 1 if path.name == FILES["XNNPACK"] else None  # It takes only the first position.
    return lambda call, _=program: method.execute((call[0], call[1][:count]))[0]


def added_memory(path: Path, inputs: Calls) -> int:
    """Return how far loading and running raise the peak of a new process, mapped pages included."""

    def status(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    register()
    portable_lib._unsafe_reset_threadpool(1)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
    before = status("VmRSS")
    run = load(path)
    for call in inputs:
        run(call)
    return status("VmHWM") - before


def times(
    folder: Path, inputs: Calls, llama: peers.LlamaCpp | None, threads: int, repeats: int
) -> list[list[float]]:
    """Return the median milliseconds of each runtime, for a decoded token and for the prefill."""
    portable_lib._unsafe_reset_threadpool(threads)
    runs = {name: load(folder / FILES[name]) for name in PROGRAMS}
    taken = defaultdict(list)
    for _ in range(repeats):
        for name, run in runs.items():
            run(inputs[0])  # llama-bench warms up too, and gives the mean of its tokens.
            for is_prefill, part in (True, inputs[:1]), (False, inputs[1:]):
                start = time.perf_counter()
                for call in part:
                    run(call)
                taken[is_prefill, name].append(1000 * (time.perf_counter() - start) / len(part))
        if llama:
            found = llama.times(folder / FILES["llama.cpp"], threads, PREFILL, DECODED)
            for key, milliseconds in found.items():
                taken[key].append(milliseconds)
    medians = {key: statistics.median(each) for key, each in taken.items()}
    rows = [[medians[is_prefill, name] for name in PROGRAMS] for is_prefill in (False, True)]
    if llama:  # With or without flash attention, whichever is faster.
        for is_prefill, figures in enumerate(rows):
            figures.append(min(medians[is_prefill, flash] for flash in (False, True)))
    return rows


def describe_peers(llama: peers.LlamaCpp | None, folder: Path) -> None:
    """Print what the peers run on, and object if one is slower than its users would have it."""
    cpu = Path("/proc/cpuinfo").read_text()
    print(re.findall(r"model name\s*: (.*)|$", cpu)[0])
    counts = peers.count_operators(folder / FILES["XNNPACK"])
    print("XNNPACK's program calls", ", ".join(f"{n} {name}" for name, n in counts.items()))
    if not all(counts.values()):
        raise SystemExit("XNNPACK's program lacks one of ExecuTorch's own operators.")
    if llama:
        features = llama.features(folder / FILES["llama.cpp"])
        print("llama.cpp uses", " ".join(features))
        if "avx2" in cpu.split() and "AVX2" not in features:
            print("This llama.cpp was built without AVX2. Build it here for a fair comparison.")


def report(options: Any, model: Any, llama: peers.LlamaCpp | None, folder: Path) -> None:
    names = list(FILES if llama else PROGRAMS)

    def row(what: str, figures: list[Any], digits: int, *, ratios: bool = False) -> None:
        cells = [f"{figure:.{digits}f}" for figure in figures] + [""] * (len(names) - len(figures))
        cells += [f"{figures[0] / peer:.2f}" if ratios else "" for peer in figures[1:]]
        print("|", " | ".join([what, *cells, *[""] * (len(names) - len(figures))]), "|")

    inputs, paths = calls(options.model), [folder / FILES[name] for name in names]
    print("\n| |", " | ".join([*names, *(f"Over {name}" for name in names[1:])]), "|")
    print("| --- " * 2 * len(names) + "|")
    for threads in options.threads:
        token, prefill = times(folder, inputs, llama, threads, options.repeats)
        row(f"A decoded token, ms, threads: {threads}", token, 1, ratios=True)
        row(f"A prefill of {PREFILL}, ms, threads: {threads}", prefill, 0, ratios=True)
    sizes = [path.stat().st_size / (4 * model.num_parameters()) for path in paths]
    row("File, over the float weights", sizes, 3, ratios=True)

    (quantized, cache), memory = torch.load(folder / "sample.pt"), []
    for path in paths[:2]:
        with multiprocessing.get_context("spawn").Pool(1) as process:
            memory.append((process.apply(added_memory, (path, inputs)) - cache) / 2**20)
    row("Memory added, less the cache, MiB", memory, 0, ratios=True)

    floats = model(torch.cat([tokens for tokens, _ in inputs], 1)).logits[0, PREFILL - 1 :]
    logits = [torch.cat(list(map(load(path), inputs))).view_as(floats) for path in paths[:2]]
    noise = [decibels(each, quantized.view_as(floats)) for each in logits]
    row("Logits against the quantized model, dB", noise, 1)
    if llama:
        prompts = texts(options.model, inputs)
        logits.append(torch.stack([llama.logits(paths[2], text) for text in prompts]))
    wanted = floats.log_softmax(-1)
    losses = [(wanted.exp() * (wanted - each.log_softmax(-1))).sum(-1).mean() for each in logits]
    row("KL divergence from the float model", losses, 2)
    same = [(each.argmax(-1) == floats.argmax(-1)).sum() for each in logits]
    row(f"The float model's likeliest token, of {len(floats)}", same, 0)
    if not noise[0] > noise[1] - 3:
        raise SystemExit("The sample's logits are more than 3 dB worse than XNNPACK's.")
    if not max(losses) < 2 * min(losses):
        raise SystemExit("One runtime is twice as far from the float model as another.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=llm.MODEL, help="one of the SmolLM2 family")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-bench, if not on PATH")
    parser.add_argument("--keep", type=Path, help="keep the exported files here, and reuse them")
    options = parser.parse_args()
    torch.set_num_threads(1)  # Or its idle threads would spin beside the runtimes' own.
    llama = find_llama_cpp(options.llama_cpp)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        own = re.sub(r"\W", "_", f"{options.model}_{options.context}")
        (folder := (options.keep or Path(temporary)) / own).mkdir(parents=True, exist_ok=True)
        export(options, model, llama, folder)
        register()
        describe_peers(llama, folder)
        report(options, model, llama, folder)


if __name__ == "__main__":
    main()
