"""Memory used by lowering, on Linux. Each measurement has a process of its own.

Usage: python benchmarks/lowering_memory.py [peak] [repeat] [large]
"""

import gc
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from decoder import decoder
from etbackend.partitioners import SamplePartitioner
from routes import Run

import etbackend
from etbackend.sample import SampleBackend

MIB = 1 << 20


def status(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def start_peak() -> int:
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    return status("VmRSS")


def peak(folder: Path, route: str) -> None:
    """The peak added by lowering and saving distilgpt2, over the size of its weights."""
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    args, kwargs = (torch.randint(5000, (1, 64)),), {"use_cache": False}
    with torch.no_grad():
        model(*args, **kwargs)  # The weights are mapped, and count only once they have been read.
    Run(route, *decoder(1), folder / "model.pte")  # Imports.
    weights, before = sum(p.nbytes for p in model.parameters()), start_peak()
    Run(route, model, args, folder / "model.pte", kwargs, cuts=())
    added, size = status("VmHWM") - before, (folder / "model.pte").stat().st_size
    print(f"{route}: peak {added / weights:.2f} and file {size / weights:.2f} times the weights")


def repeat(folder: Path) -> None:
    """What 100 lowerings leave behind. The model has enough weights to need a file."""
    for count in range(101):
        Run("lower", *decoder(1, width=256), folder / "model.pte")
        if count % 25 == 0:
            gc.collect()
            files = len(os.listdir("/proc/self/fd"))
            print(
                f"after {count + 1} lowerings: {status('VmRSS') / MIB:.0f} MiB, {files} open files"
            )


def large(folder: Path) -> None:
    """More than 2 GiB of weights, in the .pte and then in a .ptd."""
    model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(9))).eval()
    x, weights = torch.randn(1, 8192), sum(p.nbytes for p in model.parameters())
    Run("lower", *decoder(1), folder / "model.pte")
    etbackend.runtime.register(SampleBackend())
    for data_path in (None, folder / "model.ptd"):
        before = start_peak()
        lowered = etbackend.lower(model, (x,), SamplePartitioner())
        etbackend.save(lowered, folder / "model.pte", data_path=data_path)
        added = status("VmHWM") - before
        with torch.no_grad():
            got, want = (
                etbackend.runtime.load(folder / "model.pte", data_path=data_path)(x),
                model(x),
            )
        sizes = ", ".join(f"{f.name} {f.stat().st_size / MIB:,.0f} MiB" for f in folder.iterdir())
        error = (got - want).abs().max() / want.abs().max()
        print(f"{sizes}: peak {added / weights:.3f} times the weights, error {error:.1e}")


def run(name: str, *args: str) -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        globals()[name](Path(folder), *args)


if __name__ == "__main__":
    jobs = [("peak", "lower"), ("peak", "recipe"), ("peak", "xnnpack"), ("repeat",), ("large",)]
    for job in (job for job in jobs if job[0] in sys.argv[1:] or not sys.argv[1:]):
        process = multiprocessing.get_context("spawn").Process(target=run, args=job)
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)
