"""What `cache` and `jobs` save, with a compiler that is another program and keeps a core busy.

Usage: python benchmarks/compiling.py
"""

import subprocess
import sys
import tempfile
import time

import torch

import etbackend
from etbackend.backend import Graph
from etbackend.sample import SampleBackend

PARTITIONS, SECONDS = 8, 2
COMPILER = f"import time\nwhile time.process_time() < {SECONDS}: pass"
spans: list[tuple[float, float]] = []


class Slow(SampleBackend):
    def partition_fits(self, partition: Graph) -> bool:
        return len(partition.nodes) == 1

    def cache_key(self) -> object:
        return COMPILER

    def compile(self, graph: Graph) -> bytes:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-S", "-c", COMPILER], check=True)
        spans.append((start, time.perf_counter()))
        return super().compile(graph)


def main() -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(PARTITIONS)))
    args, partitioner = (torch.randn(1, 512),), etbackend.AutoTagPartitioner(Slow())
    etbackend.lower(model, args)  # A warm-up.
    rows, files = {}, set()
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "one job": {},
            "two jobs": {"jobs": 2},
            "cold cache": {"cache": folder},
            "warm cache": {"cache": folder},
        }
        for name, options in runs.items():
            spans.clear()
            start = time.perf_counter()
            lowered = etbackend.lower(model, args, partitioner, **options)
            total = time.perf_counter() - start
            compiling = max(end for _, end in spans) - min(spans)[0] if spans else 0.0
            rows[name] = len(spans), compiling, total
            files.add(bytes(lowered.to_executorch().buffer))
    _, first_compiling, first_total = rows["one job"]
    print(f"{'':12}compiles  {'compiling':16}lower")
    for name, (count, compiling, total) in rows.items():
        ratios = f"{compiling / first_compiling:.2f} ({compiling:.1f} s)"
        print(f"{name:12}{count:<10}{ratios:16}{total / first_total:.2f} ({total:.1f} s)")
    print("The files are", "identical." if len(files) == 1 else "DIFFERENT.")
    sys.exit(len(files) != 1)


if __name__ == "__main__":
    main()
