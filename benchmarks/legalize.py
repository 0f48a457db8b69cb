"""What `legalize` costs and gains on the chip in examples/twenty_operators.py.

Usage: python benchmarks/legalize.py {time,pretrained,suite}
"""

import argparse
import collections
import gc
import runpy
import tempfile
import time
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from decoder import decoder
from lowering_time import sampling
from torch.utils._pytree import tree_leaves

import etbackend
from etbackend.numerics import difference
from etbackend.testing import operator_suite, ownership

CHIP = runpy.run_path(str(Path(__file__).parents[1] / "examples/twenty_operators.py"))["Twenty"]()


def lower(model: Any, args: Any, path: Path, legalize: bool = True) -> tuple[Any, float]:
    """Return the lowered model, and the CPU seconds from the model to its file."""
    gc.collect()
    start = time.process_time()
    lowered = etbackend.lower(model, args, etbackend.AutoTagPartitioner(CHIP, legalize=legalize))
    etbackend.save(lowered, path)
    return lowered, time.process_time() - start


def delegates(lowered: Any) -> int:
    return len(ownership.delegates(lowered.exported_program()))


def measure_time(path: Path) -> None:
    lower(*decoder(1), path)  # Imports, and torch's caches.
    totals = {}
    for layers, legalize in ((8, True), (32, True), (64, True), (32, False)):
        with sampling() as samples:
            lowered, totals[layers, legalize] = lower(*decoder(layers), path, legalize)
        own = totals[layers, legalize] * samples["etbackend"] / samples.total()
        print(
            f"{layers} layers, legalize={legalize}: {totals[layers, legalize]:.1f} s, "
            f"{delegates(lowered)} delegates; our own code {1000 * own / layers:.0f} ms a layer",
            flush=True,
        )
    ratio = totals[32, True] / totals[32, False]
    print(f"32 layers, the time with legalize over without: {ratio:.2f}")


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, *names: str, **options: Any) -> None:
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)[0]


def measure_pretrained(path: Path) -> None:
    import transformers as hf

    text = torch.randint(1000, 20000, (1, 128)), (torch.arange(128) < 100)[None].long()
    tokens = "input_ids", "attention_mask"
    models = {
        "sentence-transformers/all-MiniLM-L6-v2": (hf.AutoModel, tokens, text, {}),
        "distilbert/distilgpt2": (hf.AutoModelForCausalLM, tokens, text, {"use_cache": False}),
        "microsoft/resnet-50": (
            *(hf.AutoModelForImageClassification, ["pixel_values"]),
            *((torch.randn(1, 3, 224, 224),), {}),
        ),
    }
    etbackend.runtime.register(CHIP)
    for name, (cls, names, args, options) in models.items():
        model = FirstOutput(cls.from_pretrained(name), *names, **options).eval()
        lowered, _ = lower(model, args, path)
        with torch.no_grad():
            got, want = etbackend.runtime.load(path)(*args), model(*args)
        weights = sum(parameter.nbytes for parameter in model.parameters())
        (method,) = etbackend.explain(lowered).methods
        print(
            f"{name}: {method.summary()}; file over weights {path.stat().st_size / weights:.3f}, "
            f"error {difference(got, want).error:.0e}",
            flush=True,
        )


def measure_suite(path: Path) -> None:
    """ExecuTorch's operator suite. Each model that gets a delegate with `legalize` is also run."""
    etbackend.runtime.register(CHIP)
    counts = collections.Counter[str]()
    for name, build in operator_suite.cases().items():
        case = build()
        counts["models"] += 1
        try:
            with torch.no_grad():
                want = tree_leaves(build().model(*build().calls[0]))
        except RuntimeError:
            counts["fail in PyTorch"] += 1
            continue
        for legalize in (False, True):
            partitioner = etbackend.AutoTagPartitioner(CHIP, legalize=legalize)
            lowered = etbackend.lower(case.model, case.calls[0], partitioner)
            left = ownership.host_operators(lowered.exported_program())
            counts[f"nothing on the host, legalize={legalize}"] += not left
        if etbackend.explain(lowered).methods[0].unrunnable:
            counts["the host has no kernel for what is left"] += 1
        elif delegates(lowered):
            etbackend.save(lowered, path)
            got = tree_leaves(etbackend.runtime.load(path)(*case.calls[0]))
            problems = [difference(*pair).problem for pair in zip(got, want, strict=True)]
            counts["wrong" if any(problems) else "delegated and right"] += 1
            if any(problems):
                print(name, problems, flush=True)
    print(dict(counts))


def main() -> None:
    measures = {"time": measure_time, "pretrained": measure_pretrained, "suite": measure_suite}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measures)
    measure = measures[parser.parse_args().what]
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(f"executorch {version('executorch')}, torch {version('torch')}")
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder) / "model.pte")


if __name__ == "__main__":
    main()
