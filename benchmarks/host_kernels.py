"""How long ExecuTorch's own kernels take, beside what `etbackend/host/speed.py` says of them.

    python benchmarks/host_kernels.py

Each line has nanoseconds for an element of the operand, on one thread. Only their ratios matter.
"""

import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F
from executorch.extension.pybindings import portable_lib
from torch import Tensor

import etbackend
from etbackend._ir import graphs
from etbackend.host import speed
from etbackend.testing.case import Model

X, ROW, ORDER = torch.randn(1, 8, 32, 384), torch.randn(384), torch.randperm(32)
MATRIX, KERNEL, MASK = torch.randn(384, 384), torch.randn(8, 8, 3, 3), X > 0
CALLS: dict[str, Callable[[Tensor], Tensor]] = {
    "add": lambda x: x + x,
    "add, broadcast": lambda x: x + ROW,
    "slice": lambda x: x[..., 1:].clone(),
    "index": lambda x: x[:, :, ORDER],
    "index, on two axes": lambda x: x[:, :, ORDER[:, None], torch.arange(384)],
    "permute": lambda x: x.transpose(1, 2).contiguous(),
    "flip": lambda x: x.flip(-1),
    "eq": lambda x: x == 0,
    "where": lambda x: torch.where(MASK, x, x),
    "clamp": lambda x: x.clamp(0, 1),
    "exp": torch.exp,
    "erf": torch.erf,
    "gelu": F.gelu,
    "mean": lambda x: x.mean(-1),
    "mean, across rows": lambda x: x.mean(1),
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, (384,), ROW, ROW),
    "group_norm": lambda x: F.group_norm(x, 2),
    "instance_norm": F.instance_norm,
    "mm": lambda x: x @ MATRIX,
    "convolution": lambda x: F.conv2d(x, KERNEL, padding=1),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 3, 1, 1),
}


def measure(call: Callable[[Tensor], Tensor]) -> tuple[float, float]:
    edge = etbackend.lower(Model(lambda model, x: call(x)), (X,))
    operators = graphs.operators(edge.exported_program().graph_module)
    estimate = sum(map(speed.on_the_host, operators)) * speed.UNIT
    file = edge.to_executorch().buffer  # The program does not keep it alive.
    program = portable_lib._load_for_executorch_from_buffer(file)
    times = timeit.repeat(lambda: program.forward([X], clone_outputs=False), number=1, repeat=15)
    return min(times) * 1e9 / X.numel(), estimate / X.numel()


if __name__ == "__main__":
    portable_lib._unsafe_reset_threadpool(1)
    for name, call in CALLS.items():
        print("{:20} {:7.2f} measured {:7.2f} estimated".format(name, *measure(call)))
