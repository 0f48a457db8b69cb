"""Time to lower a decoder: etbackend, the recipe in ExecuTorch's documentation, and XNNPACK.

Usage: python benchmarks/lowering_time.py [--plot FILE | --quick]
"""

import argparse
import collections
import contextlib
import gc
import signal
import tempfile
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from types import FrameType

from decoder import decoder
from routes import Run

import etbackend

LAYERS = {
    "recipe": (8, 16, 32),
    "autotag": (8, 16, 32),
    "xnnpack": (8, 16),
    "lower": (8, 16, 32, 80),
}
LABELS = {
    "recipe": "documented recipe",
    "autotag": "AutoTagPartitioner, same backend",
    "xnnpack": "XNNPACK",
    "lower": "etbackend.lower, sample backend",
}
OURS = (str(Path(etbackend.__file__).parent), str(Path(etbackend.partitioners.__file__).parent))
STAGES = ("export", "run_decompositions", "to_edge", "verify", "to_backend", "to_executorch")


def owner(frame: FrameType | None) -> str:
    """Name who asked for the running code: etbackend itself, or a stage that it called."""
    stage = None
    while frame and not frame.f_code.co_filename.startswith(OURS):
        if frame.f_code.co_name in STAGES and stage != "run_decompositions":
            stage = frame.f_code.co_name
        frame = frame.f_back
    # These two only pass the call on: to the verifier, and to the model that is being traced.
    passing_on = {("exir", "verify"): "verify", ("effects", "trace"): "export"}
    place = (Path(frame.f_code.co_filename).stem, frame.f_code.co_name) if frame else ("", "")
    return stage or passing_on.get(place, "etbackend")


@contextlib.contextmanager
def sampling() -> Iterator[collections.Counter[str]]:
    samples = collections.Counter[str]()
    signal.signal(signal.SIGPROF, lambda number, frame: samples.update([owner(frame)]))
    signal.setitimer(signal.ITIMER_PROF, 0.005, 0.005)
    try:
        yield samples
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def measure(path: Path) -> dict[tuple[str, int], Run]:
    runs = {}
    for route in LAYERS:
        Run(route, *decoder(1), path)  # Imports, and torch's caches.
    for layers in LAYERS["lower"]:
        for route in (route for route, sizes in LAYERS.items() if layers in sizes):
            gc.collect()
            with sampling() as samples:
                runs[route, layers] = run = Run(route, *decoder(layers), path)
            stages = ", ".join(f"{name} {seconds:.1f}" for name, seconds in run.seconds.items())
            print(
                f"{layers} layers, {route}: {run.total:.1f} s, {run.delegates} delegates ({stages})"
            )
            if route == "lower":
                shares = {name: count / samples.total() for name, count in samples.most_common()}
                print("   ", ", ".join(f"{name} {share:.1%}" for name, share in shares.items()))
                own = shares["etbackend"] * run.total
                print(
                    f"    our own code: {own:.2f} s, {1000 * own / layers:.0f} ms a layer",
                    flush=True,
                )
    return runs


def plot(runs: dict[tuple[str, int], Run], file: Path) -> None:
    from matplotlib import pyplot

    per_layer = (runs["recipe", 32].nodes - runs["recipe", 16].nodes) // 16
    figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
    for route, sizes in LAYERS.items():
        nodes = [runs["recipe", 32].nodes + (layers - 32) * per_layer for layers in sizes]
        axes.plot(nodes, [runs[route, layers].total for layers in sizes], "o-", label=LABELS[route])
    axes.set(xlabel="nodes after a plain to_edge", ylabel="CPU seconds from model to .pte")
    axes.set(xlim=0, ylim=0, title=f"ExecuTorch {version('executorch')}")
    axes.legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="write a picture here; needs matplotlib")
    parser.add_argument("--quick", action="store_true", help="only the sizes that the ratios need")
    options = parser.parse_args()
    if options.quick:
        LAYERS.update(recipe=(32,), autotag=(32,), xnnpack=(8,), lower=(8, 32))
    warnings.simplefilter("ignore")
    print(f"executorch {version('executorch')}, torch {version('torch')}")
    with tempfile.TemporaryDirectory() as folder:
        runs = measure(Path(folder) / "model.pte")
    recipe, autotag, ours = (runs[route, 32] for route in ("recipe", "autotag", "lower"))
    ratio = recipe.seconds["to_backend"] / autotag.seconds["to_backend"]
    print(f"32 layers, to_backend, the recipe's time over ours: {ratio:.1f}")
    print(f"32 layers, model to .pte, the recipe's time over ours: {recipe.total / ours.total:.1f}")
    ratio = runs["xnnpack", 8].total / runs["lower", 8].total
    print(f"8 layers, model to .pte, XNNPACK's time over ours: {ratio:.1f}")
    if options.plot and not options.quick:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
