"""Integer chips on the simulator, each with a fault that only one kind of case can show."""

from dataclasses import replace

import torch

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
