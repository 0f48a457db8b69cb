"""What `lower(legalize=True)` gains on XNNPACK, over ExecuTorch's own recipe.

    python benchmarks/xnnpack.py [models] [--dynamic] [--threads N]

Each figure is a ratio to `to_edge_transform_and_lower` with the model as it loads, and then to the
same with transformers' eager attention. It needs `pip install transformers`.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings import portable_lib
from torch import Tensor, nn

import etbackend
from etbackend.testing import ownership

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "dinov2": "facebook/dinov2-small",
    "whisper": "openai/whisper-tiny",
    "resnet": "microsoft/resnet-50",
}
OF_TEXT = ("minilm", "distilgpt2")
ROUNDS = 15


class Text(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.net(input_ids=tokens, attention_mask=mask, use_cache=False)[0]


class Signal(Text):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return self.net(x)[0]


def load(name: str, **options: Any) -> nn.Module:
    net = transformers.AutoModel.from_pretrained(MODELS[name], dtype=torch.float32, **options)
    return (Text if name in OF_TEXT else Signal)(net.encoder if name == "whisper" else net).eval()


def inputs(name: str, length: int = 128) -> tuple[Tensor, ...]:
    if name in OF_TEXT:
        return torch.randint(1000, 20000, (1, length)), (torch.arange(length) < 100)[None].long()
    return (torch.randn(1, 80, 3000) if name == "whisper" else torch.randn(1, 3, 224, 224),)


def stock(model: nn.Module, args: Any, shapes: Any) -> Any:
    program = torch.export.export(model, args, dynamic_shapes=shapes)
    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])


def legalized(model: nn.Module, args: Any, shapes: Any) -> Any:
    return etbackend.lower(model, args, XnnpackPartitioner(), dynamic_shapes=shapes, legalize=True)


class Built(NamedTuple):
    file: bytes
    delegates: int
    seconds: float
    """From the model to the file's bytes."""


def build(route: Callable[..., Any], *arguments: Any) -> Built:
    gc.collect()
    start = time.perf_counter()
    lowered = route(*arguments)
    delegates = len(ownership.delegates(lowered.exported_program()))
    return Built(lowered.to_executorch().buffer, delegates, time.perf_counter() - start)


def measure(name: str, is_dynamic: bool) -> str:
    model, args = load(name), inputs(name)
    shapes = ({1: torch.export.Dim("length", min=2, max=512)},) * 2 if is_dynamic else None
    example = inputs(name, 16) if is_dynamic else args
    routes = [build(legalized, model, example, shapes), build(stock, model, example, shapes)]
    if name != "resnet":
        routes.append(build(stock, load(name, attn_implementation="eager"), example, shapes))
    programs = [portable_lib._load_for_executorch_from_buffer(each.file) for each in routes]
    with torch.no_grad():
        want = model(*args)
    error = (programs[0].forward(args)[0] - want).abs().max() / want.abs().max()
    rounds = [[seconds(program, args) for program in programs] for _ in range(ROUNDS)]
    times = [statistics.median(each[0] / each[n] for each in rounds) for n in range(1, len(routes))]
    ours, theirs, *_ = routes
    return (
        f"{name}: {theirs.delegates} delegates become {ours.delegates}; "
        f"time {' and '.join(f'{each:.2f}' for each in times)}; "
        f"file {len(ours.file) / len(theirs.file):.3f}; "
        f"lowering {ours.seconds / theirs.seconds:.2f}; error {error:.0e}"
    )


def seconds(program: Any, args: Any) -> float:
    start = time.perf_counter()
    program.forward(args)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dynamic", action="store_true", help="any length up to 512 tokens")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.manual_seed(0)
    for route in (stock, legalized):  # Imports, and torch's caches.
        build(route, nn.Sequential(nn.Linear(4, 4), nn.ELU()), (torch.randn(64, 4),), None)
    portable_lib._unsafe_reset_threadpool(options.threads)
    for name in options.names or (OF_TEXT if options.dynamic else MODELS):
        print(measure(name, options.dynamic), flush=True)
