"""SmolLM2 on the example's NPU, as a prefill and a decode: its time, its memory and its answers.

    python benchmarks/npu_decoder.py [--layers 8 30] [--weights 8 4 blocks] [--plain]

It needs Linux. Each row has a process of its own. The texts are paragraphs of Python's reference
manual, which comes with Python. A model that has lost layers speaks nonsense, so it is only timed.
"""

import argparse
import math
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from executorch.exir import to_edge
from lowering_memory import start_peak, status
from torch import Tensor

import etbackend
from etbackend.numerics import decibels
from etbackend.quantization import INT16_INT4, INT16_INT4_BLOCKS

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import npu_llm
from integer_npu import Npu, fits, weighted

CONTEXT, CHUNK, LENGTH, DECODED = 64, 16, 48, 16
SEEN, UNSEEN = 16, 12
FOUR_BITS = {"4": INT16_INT4, "blocks": INT16_INT4_BLOCKS}


class FourBitNpu(Npu):
    @etbackend.op("linear", check=weighted, quantized=list(FOUR_BITS.values()))
    @etbackend.op("embedding", check=fits, quantized=list(FOUR_BITS.values()))
    def layer(self, node: Any) -> None: ...


def texts(name: str) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    paragraphs = (each for topic in topics.values() for each in topic.split("\n\n"))
    prose = dict.fromkeys(" ".join(each.split()) for each in paragraphs if each[:1].isupper())
    long = [ids[:LENGTH] for ids in tokenizer(list(prose)).input_ids if len(ids) >= LENGTH]
    return torch.tensor(long[:: len(long) // (SEEN + UNSEEN)][: SEEN + UNSEEN])


def pretrained(name: str, layers: int) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, num_hidden_layers=layers, dtype=torch.float32).eval()


def perplexity(logits: Tensor, tokens: Tensor) -> float:
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    return math.exp(loss)


def in_float(name: str, layers: int) -> float:
    """Return the seconds in which ExecuTorch alone takes both methods to a file, undelegated."""
    torch.set_num_threads(1)
    decoder = npu_llm.Decoder(pretrained(name, layers), CONTEXT).eval()
    examples, start = dict(npu_llm.sequence(range(LENGTH), CHUNK)), time.process_time()
    programs = {m: torch.export.export(decoder, args, strict=True) for m, args in examples.items()}
    to_edge(programs).to_executorch()
    return time.process_time() - start


def on_the_npu(name: str, layers: int, weights: str, goal: float | None) -> tuple[float, str]:
    """Return the seconds from the model to the file, and the rest of a row."""
    torch.set_num_threads(1)
    tokens = texts(name)
    tokens = tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))]
    sequences = [npu_llm.sequence(each, CHUNK, DECODED) for each in tokens.tolist()]
    chip, prefer = Npu(), None
    if weights in FOUR_BITS:
        layers_in = dict.fromkeys(["linear", "embedding"], FOUR_BITS[weights])
        chip, prefer = FourBitNpu(), {"": etbackend.quantization.INT16, **layers_in}
    model, examples = pretrained(name, layers), dict(sequences[0])
    for parameter in model.parameters():
        parameter.sum()  # The weights may be mapped, and count only once they have been read.
    before = start_peak()
    decoder, start = npu_llm.Decoder(model, CONTEXT).eval(), time.process_time()
    options = {"calibration": sequences[:SEEN], "goal": goal, "prefer": prefer}
    programs = etbackend.quantize(dict.fromkeys(examples, decoder), examples, chip, **options)
    lowered = etbackend.lower(programs, partitioner=etbackend.AutoTagPartitioner(chip))
    with tempfile.TemporaryDirectory() as folder:
        etbackend.save(lowered, path := Path(folder, "model.pte"))
        seconds, peak, file = (
            time.process_time() - start,
            status("VmHWM") - before,
            path.read_bytes(),
        )
    size = sum(parameter.nbytes for parameter in model.parameters())
    row = f"{peak / size:.1f} | {len(file) / size:.2f}"
    if layers < transformers.AutoConfig.from_pretrained(name).num_hidden_layers:
        return seconds, f"{row} | | |"
    etbackend.runtime.register(chip)
    program, tests = etbackend.runtime.load(file), tokens[SEEN:]
    calls = [npu_llm.sequence(each, CHUNK, decoded=0) for each in tests.tolist()]
    got = torch.cat([torch.cat([program[m](*args).clone() for m, args in x], 1) for x in calls])
    with torch.no_grad():
        want = model(tests, use_cache=False).logits
    same = float((got.argmax(-1) == want.argmax(-1)).float().mean())
    both = f"{perplexity(got, tests):.1f} against {perplexity(want, tests):.1f}"
    return seconds, f"{row} | {decibels(got, want):.1f} | {same:.2f} | {both}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=npu_llm.MODEL)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 30])
    parser.add_argument("--weights", nargs="+", default=["8"], choices=["8", *FOUR_BITS])
    parser.add_argument("--plain", action="store_true", help="only round, with goal=None")
    parser.add_argument("--no-peer", action="store_true", help="do not time ExecuTorch alone")
    options = parser.parse_args()
    print("| Layers | Weights | Time | Memory | File | dB | Same token | Perplexity |")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for layers in options.layers:
            peer = None if options.no_peer else pool.apply(in_float, (options.model, layers))
            for weights in options.weights:
                goal = None if options.plain else 10 if weights in FOUR_BITS else 20
                seconds, row = pool.apply(on_the_npu, (options.model, layers, weights, goal))
                taken = f"{seconds / peer:.1f} ({seconds:.0f} s)" if peer else f"{seconds:.0f} s"
                print(f"| {layers} | {weights} | {taken} | {row} |", flush=True)


if __name__ == "__main__":
    main()
