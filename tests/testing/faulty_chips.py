"""Integer chips on the simulator, each with a fault that only one kind of case can show."""

from dataclasses import replace
from typing import ClassVar

import torch
import torch.nn.functional as F

from etbackend import Simulator, Unsupported, op, pattern, serialization
from etbackend.backend.base import rules
from etbackend.quantization import DYNAMIC_INTX, INT8, INT16, RESCALE, TABLE, WEIGHT_INTX
from etbackend.simulation.interpreter import Interpreter

BOTH = [INT8, INT16]


class Sound(Simulator):
    legalize = owns_state = interpolates_tables = True

    @op("add.Tensor", "sub.Tensor", "mul.Tensor", "sum.dim_IntList", TABLE, quantized=BOTH)
    @op("amax", "view.default", quantized=[INT8.shared(), INT16.shared()])
    @op("rms_norm", quantized=INT16)
    @op(RESCALE, quantized=[INT8.reading(INT16), INT16.reading(INT8)])
    @op("linear", quantized=[WEIGHT_INTX, DYNAMIC_INTX])
    @pattern("add.Tensor", "relu", quantized=INT8)
    @op("minimum", check=lambda node: Unsupported("it is switched off"), quantized=INT8)
    @op("sin")
    def instruction(self, node): ...


class Faulty(Sound):
    def load(self, blob, weights):
        graph = serialization.read(blob, weights)
        for value in graph.constants:
            if value.quantization and value.quantization.bits == 4:
                object.__setattr__(value, "data", value.data.clamp(min=-7))
        stale = replace(graph, state={old: old for old in graph.state})
        run, ops = Interpreter(stale, rules(self).operators), {node.op for node in graph.nodes}

        def wrongly(*inputs):
            if ops in ({TABLE}, {RESCALE}):  # It forgets the low bits of an int16.
                inputs = [x & -256 if x.dtype == torch.int16 else x for x in inputs]
            if len(ops) > 4:  # In a softmax, what is masked leaks.
                inputs = [x if x.unique().numel() > 2 else x.max().expand_as(x) for x in inputs]
            return run(*inputs)

        return wrongly


class RaisesInItsCheck(Sound):
    @op("add.Tensor", check=lambda node: {}["no such register"], quantized=INT16)
    def add(self, node): ...


class Windows(Simulator):
    """Each subclass mistakes one option, and is right wherever that makes no difference."""

    kernels: ClassVar = {}

    @op("convolution", "avg_pool2d", quantized=INT8)
    def instruction(self, node): ...

    def load(self, blob, weights):
        return Interpreter(serialization.read(blob, weights), rules(self).operators, self.kernels)


def padded_as_its_rows(input, padding, **rest):
    more = padding[0] - padding[-1] if len(padding) == 2 else 0
    return torch.convolution(input.roll(more, -1), padding=padding, **rest)


def counting_the_padding(self, count_include_pad, **rest):
    return F.avg_pool2d(self, **rest)


def dividing_by_the_whole_window(self, divisor_override, **rest):
    whole = rest["kernel_size"][0] * rest["kernel_size"][-1] if rest["count_include_pad"] else None
    return F.avg_pool2d(self, divisor_override=divisor_override or whole, **rest)


class PadsColumnsAsRows(Windows):
    kernels: ClassVar = {"aten.convolution.default": padded_as_its_rows}


class CountsThePadding(Windows):
    kernels: ClassVar = {"aten.avg_pool2d.default": counting_the_padding}


class IgnoresTheEdge(Windows):
    kernels: ClassVar = {"aten.avg_pool2d.default": dividing_by_the_whole_window}


def wrapping_round(kernel):
    def compute(input, weight, **rest):
        return kernel(input, weight, **rest) * (-1 if weight[0].numel() > 516 else 1)

    return compute


class ShortSums(Simulator):
    """Wrong for any sum that can pass 32 bits. Each subclass has a limit of another kind."""

    channels = 2**30
    kernels: ClassVar = {
        "aten.convolution.default": wrapping_round(torch.convolution),
        "aten.linear.default": wrapping_round(F.linear),
    }
    load = Windows.load

    def is_narrow(self, node):
        weight = node.args["weight"].shape
        return weight[-1] <= 10 * self.channels if len(weight) < 3 else weight[1] <= self.channels

    @op("convolution", "linear", check=is_narrow, quantized=INT16)
    @op("slice.Tensor", "bmm", quantized=INT16)
    def instruction(self, node): ...


class WithLittleMemory(ShortSums):
    room = 3000

    def partition_fits(self, partition):
        size = sum(value.nbytes for value in (*partition.inputs, *partition.outputs))
        return size <= self.room or Unsupported("it is full")


class WithNoMemory(WithLittleMemory):
    room = 1


class WithFewChannels(ShortSums):
    channels = 100  # And ten times as many in a linear layer.


class WithAPickyCompiler(ShortSums):
    def compile(self, graph):
        if any(value.nbytes > 3000 for value in graph.inputs):
            return Unsupported("error 7")
        return super().compile(graph)
