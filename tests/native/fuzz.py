"""Damage blobs, repair their checksums, and load and run them.

python tests/native/fuzz.py cpp --seconds 600
python tests/native/fuzz.py python --seconds 600

Both print how many blobs they tried, loaded and ran, and fail on a crash, a hang or a huge
allocation. `cpp` needs clang with libFuzzer, AddressSanitizer and UBSan.
"""

import argparse
import faulthandler
import itertools
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from native_models import MODELS
from native_support import merged

import etbackend
from etbackend import serialization
from etbackend.backend import Graph, Weights
from etbackend.runtime import build, native
from etbackend.sample import SampleBackend
from etbackend.serialization.writer import seal

MEMORY_LIMIT = 32 << 20
HANG_SECONDS = 20
SANITIZE = ("-g", "-O1", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all")


class Store(dict):
    """Stands where a program's named data would."""

    def add(self, tensor, alignment):
        data = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return next((key for key in self if self[key] == data), None) or self._new(data)

    def _new(self, data):
        self[key := f"key{len(self)}"] = data
        return key


def seeds(names):
    """Return small blobs without their checksums, and their weights.

    Each holds what one output of a model needs, so that a mutation lands on something that runs.
    """
    blobs, store = {}, Store()

    class Slicer(SampleBackend):
        def compile(self, graph):
            for output in graph.outputs:
                needed, nodes = {output, *graph.state.values()}, []
                for node in reversed(graph.nodes):
                    if needed.intersection(node.outputs):
                        needed.update(node.inputs)
                        nodes.insert(0, node)
                inputs = tuple(value for value in graph.inputs if value in needed)
                constants = tuple(value for value in graph.constants if value in needed)
                part = Graph(tuple(nodes), inputs, (output,), constants, graph.state)
                blobs[super().compile(replace(part, weights=store))[:-4]] = None
            return b"unused"

    for name in names:
        MODELS[name]().lower(Slicer(owns_state=True))
    return list(blobs), store


def build_fuzzer(folder, with_registry):
    os.environ["CXX"] = "clang++"
    sources = [
        *merged(SampleBackend.native_sources, folder),
        Path(__file__).with_name("fuzz_loader.cpp"),
    ]
    options = [*SANITIZE, "-DETBACKEND_SANITIZING"]
    objects = build.compile_objects(sources, folder, options, [native.SDK])
    kernels = ["-Wl,--no-as-needed", "-lexecutorch_kernels_optimized"] if with_registry else []
    search = f"-Wl,-rpath,{build.executorch_root() / 'lib'}"
    build.link(objects, folder / "fuzzer", [*SANITIZE, *kernels, search])
    return folder / "fuzzer"


def fuzz_cpp(blobs, store, options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        numbered = {str(number): blob for number, blob in enumerate(blobs)}
        for subfolder, files in (("corpus", numbered), ("weights", store)):
            (folder / subfolder).mkdir()
            for key, data in files.items():
                (folder / subfolder / key).write_bytes(data)
        flags = {
            "seed": options.seed,
            "runs": options.runs or -1,
            "max_total_time": options.seconds,
            "timeout": HANG_SECONDS,
            "malloc_limit_mb": 2 * MEMORY_LIMIT >> 20,
            "mutate_depth": 3,
        }
        command = [
            build_fuzzer(folder, options.registry),
            folder / "corpus",
            *(f"-{k}={v}" for k, v in flags.items()),
        ]
        environment = {**os.environ, "FUZZ_WEIGHTS": str(folder / "weights")}
        return subprocess.run(command, env=environment, check=False).returncode


def mutate(blob, chance):
    data = bytearray(blob)
    for _ in range(chance.choice((1, 1, 2, 4))):
        at, width = chance.randrange(len(data)), chance.choice((1, 1, 4, 8))
        at -= at % width
        old = int.from_bytes(data[at : at + width], "little")
        edges = (
            0,
            -1,
            1 << 20,
            1 << 30,
            1 << 62,
            old + chance.randint(-4, 4),
            chance.getrandbits(64),
        )
        data[at : at + width] = (chance.choice(edges) % 256**width).to_bytes(width, "little")
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.02 else data)


def try_in_python(blob, weights):
    """Return how far the blob gets: 0 if it is refused, 1 if it loads, 2 if it runs."""
    reached = 0
    try:
        run = SampleBackend().load(blob, weights)
        reached, inputs = 1, serialization.read(blob).inputs
        if sum(value.nbytes for value in inputs) < 8 << 20:
            run(*(4 if v.is_scalar else torch.zeros(v.max_shape, dtype=v.dtype) for v in inputs))
            reached = 2
    except etbackend.EtBackendError as error:
        cause = error.__cause__
        if (
            isinstance(cause, MemoryError)
            or "allocate memory" in str(cause)
            or "bad_alloc" in str(cause)
        ):
            raise
    return reached


def fuzz_python(blobs, store, options):
    weights, chance, counts = Weights(store.get), random.Random(options.seed), [0, 0, 0]
    for blob in blobs:  # This also makes torch load what it loads lazily.
        assert try_in_python(seal(blob), weights), "an undamaged blob was refused"
    # From here a huge allocation fails, whether or not its pages are ever touched.
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (512 << 20),) * 2)
    start = time.monotonic()
    for run in range(options.runs) if options.runs else itertools.count():
        if time.monotonic() - start > options.seconds:
            break
        blob = seal(mutate(chance.choice(blobs), chance))
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            counts[try_in_python(blob, weights)] += 1
        except BaseException:
            print(f"Run {run} failed on {blob.hex()}", file=sys.stderr)
            raise
    faulthandler.cancel_dump_traceback_later()
    print(sum(counts), sum(counts[1:]), counts[2])
    return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=("cpp", "python"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--runs", type=int, help="stop after this many")
    parser.add_argument("--registry", action="store_true", help="run ExecuTorch's kernels too")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    faulthandler.enable()
    torch.set_num_threads(1)
    blobs, store = seeds(options.models)
    os.environ["ETBACKEND_MEMORY_LIMIT"] = str(MEMORY_LIMIT)
    return (fuzz_cpp if options.runtime == "cpp" else fuzz_python)(blobs, store, options)


if __name__ == "__main__":
    sys.exit(main())
