"""Models and backends for the command line to name."""

import os
from dataclasses import replace

import torch
from quantization.any_chip import npu
from torch import nn

from etbackend.backend import Compiled
from etbackend.sample import SampleBackend


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, gain=1.0):
        return self.linear(x).sin().tanh() * gain

    def encode(self, x):
        return self.linear(x)


def net():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(2, 4),)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache, self.scale = torch.zeros(4096, 4), torch.randn(4)

    def forward(self, x):
        return self.cache.add_(x) * self.scale.exp()


def cached():
    return Cached(), (torch.randn(4),)


def chatty():
    print("from Python")
    os.write(1, b"from C\n")
    return net()


def with_keywords():
    return *net(), {"gain": torch.tensor(3.0)}


def two_methods():
    model, args = net()
    return {"model": model, "args": {"forward": args, "encode": args}}


class Scaled(Net):
    def encode(self, x, gain=1.0):
        return self.linear(x) * gain


def shared_keywords():
    args = (torch.randn(2, 4),)
    methods = {"forward": args, "encode": args}
    return {"model": Scaled().eval(), "args": methods, "kwargs": {"gain": torch.tensor(3.0)}}


def bare():
    return Net()


def broken():
    raise ValueError("no weights\nat all")


class Branching(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x


def unexportable():
    return Branching(), (torch.randn(2),)


class CliWrongTanh(SampleBackend):
    def operator(self, node):
        return replace(node, op="aten.sigmoid.default") if "tanh" in node.op else node


class CliRaising(SampleBackend):
    def compile(self, graph):
        return {}["register"]


def integer_chip():
    return npu()


def samples():
    return [(torch.randn(2, 4),) for _ in range(8)]


class Listing(SampleBackend):
    def cache_key(self):
        return []

    id = "SampleBackend"

    def compile(self, graph):
        print("compiling")
        return Compiled(super().compile(graph), artifacts={"listing.txt": str(graph)})
