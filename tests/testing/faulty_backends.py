"""Backends with planted faults. Each operator of `Faulty` goes wrong in its own way."""

import os
import time
from dataclasses import replace
from math import inf

import torch

from etbackend import AutoTagPartitioner, Backend, Unsupported, op, serialization
from etbackend.sample import SampleBackend


class Faulty(Backend):
    @op("mul.Tensor", "div.Tensor", "index_select", "cat", "mm", "where.self", "convolution")
    def operator(self, node):
        return node

    def compile(self, graph):
        names = {node.op.split(".")[1] for node in graph.nodes}
        if "where" in names:
            raise KeyError("no such register")
        if "convolution" in names:
            os._exit(3)
        return serialization.write(graph)

    def load(self, blob, weights):
        names = {node.op.split(".")[1] for node in serialization.read(blob, weights).nodes}
        right = SampleBackend().load(blob, weights)

        def run(*inputs):
            if "index_select" in names:
                print("about to abort", flush=True)
                os.abort()
            if "mm" in names:
                time.sleep(600)
            return [x * 1.001 if "div" in names else x for x in right(*inputs)]

        return run


class Subtle(SampleBackend):
    """Gives the right numbers on a first call in the process that compiled it.

    It stores `y` twice, keeps a linear layer in its process rather than in the blob, and owns
    state without ever updating it.
    """

    remembered = None

    def __init__(self):
        super().__init__(owns_state=True)

    def compile(self, graph):
        for value in graph.constants:
            if value.name == "y":
                graph.store(b"x" + value.data.numpy().tobytes())
        blob = super().compile(replace(graph, state={old: old for old in graph.state}))
        if any(node.op == "aten.linear.default" for node in graph.nodes):
            Subtle.remembered = blob
            return b"junk"
        return blob

    def load(self, blob, weights):
        return super().load(Subtle.remembered or blob, weights)


def ignoring_exclude(exclude=()):
    return AutoTagPartitioner(Subtle())


class Careless(Backend):
    """Right on ordinary floats. It ignores strides, drops NaN, and cuts long sums short."""

    def is_float(self, node):
        return all(x.dtype.is_floating_point for x in node.inputs) or Unsupported("not a float")

    @op("flip", "maximum", "sum.dim_IntList", check=is_float)
    def operator(self, node):
        return node

    def compile(self, graph):
        return serialization.write(graph)

    def load(self, blob, weights):
        right = SampleBackend().load(blob, weights)

        def misread(x):
            x = x.as_strided(x.shape, torch.empty(x.shape).stride()).clone()
            if b"maximum" in blob:
                x = x.nan_to_num(0, inf, -inf)
            x.view(-1)[100_000:] = 0
            return x

        return lambda *inputs: right(*map(misread, inputs))
