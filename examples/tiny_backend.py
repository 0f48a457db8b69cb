"""A whole backend for three operators: it compiles to JSON, and runs in ExecuTorch's runtime."""

import json

import torch

import etbackend
from etbackend import Unsupported, op


class TinyBackend(etbackend.Backend):
    @op("add.Tensor", check=lambda node: node.args["alpha"] == 1 or Unsupported("alpha is not 1"))
    @op("div.Tensor", "relu")
    def instruction(self, node):
        return node.op.split(".")[1], [value.name for value in node.inputs], node.output.name

    def compile(self, graph):
        held = {v.name: (graph.store(v.data), str(v.dtype), v.shape) for v in graph.constants}
        ends = [[value.name for value in values] for values in (graph.inputs, graph.outputs)]
        return json.dumps([held, *ends, [self.emit(node) for node in graph.nodes]]).encode()

    def load(self, blob, weights):
        held, inputs, outputs, instructions = json.loads(blob)
        kernels = {"add": torch.add, "div": torch.div, "relu": torch.relu}
        dtypes = {str(t): t for t in vars(torch).values() if isinstance(t, torch.dtype)}
        held = {
            name: weights.tensor(key, dtypes[t], shape) for name, (key, t, shape) in held.items()
        }

        def run(*given):
            values = held | dict(zip(inputs, given, strict=True))
            for kernel, operands, result in instructions:
                values[result] = kernels[kernel](*(values[name] for name in operands))
            return [values[name] for name in outputs]

        return run


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.y = torch.randn(3, 3)  # Neither a parameter nor a buffer.

    def forward(self, x):
        return (x / self.y).sin().relu() + self.y


if __name__ == "__main__":
    model, x = Model(), torch.randn(3, 3)
    lowered = etbackend.lower(model, (x,), etbackend.AutoTagPartitioner(TinyBackend()))
    print(etbackend.explain(lowered))
    print(etbackend.compare(model, lowered, (x,)))
