"""What it costs `etbackend.runtime.load` to check the weights, beside ExecuTorch's own load.

Usage: python benchmarks/loading.py
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from executorch.runtime import Runtime

import etbackend
from etbackend.sample import SampleBackend

LAYERS, WIDTH, RUNS = 16, 2048, 7


def main() -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    args = (torch.randn(1, WIDTH),)
    lowered = etbackend.lower(model, args, etbackend.AutoTagPartitioner(SampleBackend()))
    with tempfile.TemporaryDirectory() as folder:
        etbackend.save(lowered, path := Path(folder, "model.pte"))
        print(f"{path.stat().st_size >> 20} MiB, from the path to the first result")

        def unchecked() -> None:
            program = Runtime.get().load_program(path)
            program.load_method("forward").execute(args)

        def checked() -> None:
            etbackend.runtime.load(path)(*args)

        for native in (True, False):
            etbackend.runtime.register(SampleBackend(), native=native)
            times: dict[object, list[float]] = {unchecked: [], checked: []}
            for run in [unchecked, checked] * RUNS:
                start = time.perf_counter()
                run()
                times[run].append(time.perf_counter() - start)
            theirs, ours = map(statistics.median, times.values())
            runtime = "C++" if native else "Python"
            print(f"{runtime:8}{ours / theirs:.2f} of ExecuTorch's ({ours:.3f} s, {theirs:.3f} s)")


if __name__ == "__main__":
    main()
