"""A chip with twenty float32 operators and at most four dimensions, which runs whole models.

It declares what it has, and `legalize` does the rest. PyTorch's kernels stand in for its hardware.

    etbackend check examples/twenty_operators.py:Twenty --suite operators
"""

import json
from typing import Any

import torch

from etbackend import Backend, Unsupported, op
from etbackend.backend import Executor, Graph, Node, Value, Weights


def plain(node: Node) -> bool | Unsupported:
    """Static float32 tensors of at most four dimensions. Only indices are integers."""
    for value in (*node.inputs, *(value for value in node.outputs if not value.is_unused)):
        if value.is_scalar or value.is_dynamic:
            return Unsupported("it has a dynamic size")
        if len(value.shape) > 4:
            return Unsupported("it has more than four dimensions")
        if value.dtype != torch.float32 and value is not node.args.get("indices"):
            return Unsupported(f"it computes in {value.dtype}")
    return True


def of_tensors(node: Node) -> bool | Unsupported:
    if not isinstance(node.args["other"], Value) or node.args.get("alpha", 1) != 1:
        return Unsupported("it takes a Python number")
    return plain(node)


def convolution_2d(node: Node) -> bool | Unsupported:
    if len(node.output.shape) != 4 or node.args["transposed"]:
        return Unsupported("only plain 2-D convolution is supported")
    return plain(node) if node.args["weight"].is_constant else Unsupported("its weight varies")


def unit_step(node: Node) -> bool | Unsupported:
    return plain(node) if node.args["step"] == 1 else Unsupported("its step is not 1")


class Simulator(Backend):
    """Compiles to JSON, and runs each instruction on PyTorch's kernel of the same name."""

    def instruction(self, node: Node) -> Any:
        args = {name: encode(argument) for name, argument in node.args.items()}
        return node.op, args, [value.name for value in node.outputs]

    def compile(self, graph: Graph) -> bytes:
        held = {v.name: (graph.store(v.data), encode(v.dtype), v.shape) for v in graph.constants}
        ends = [[value.name for value in values] for values in (graph.inputs, graph.outputs)]
        steps = [self.instruction(part) for node in graph.nodes for part in node.operators]
        return json.dumps([held, *ends, steps]).encode()

    def load(self, blob: bytes, weights: Weights) -> Executor:
        held, inputs, outputs, steps = json.loads(blob)
        held = {n: weights.tensor(key, decode(t, {}), shape) for n, (key, t, shape) in held.items()}

        def run(*given: torch.Tensor) -> list[torch.Tensor]:
            values = held | dict(zip(inputs, given, strict=True))
            for name, args, results in steps:
                space, packet, overload = name.split(".")
                kernel = getattr(getattr(getattr(torch.ops, space), packet), overload)
                made = kernel(**{key: decode(argument, values) for key, argument in args.items()})
                made = [made] if isinstance(made, torch.Tensor) else made
                values.update(zip(results, made, strict=True))
            return [values[name] for name in outputs]

        return run


class Twenty(Simulator):
    legalize = True

    @op("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor", "maximum.default", check=of_tensors)
    @op("exp.default", "log.default", "tanh.default", "erf.default", "rsqrt.default", check=plain)
    @op("sum.dim_IntList", "amax.default", "bmm.default", "max_pool2d.default", check=plain)
    @op("view.default", "permute.default", "cat.default", "embedding.default", check=plain)
    @op("convolution.default", check=convolution_2d)
    @op("slice.Tensor", check=unit_step)
    def instruction(self, node: Node) -> Any:
        return super().instruction(node)


def encode(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [encode(item) for item in argument]
    if isinstance(argument, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(argument).removeprefix("torch.")}
    if isinstance(argument, torch.device):
        return None
    return {"value": argument.name} if isinstance(argument, Value) else argument


def decode(argument: Any, values: dict[str, Any]) -> Any:
    if isinstance(argument, list):
        return [decode(item, values) for item in argument]
    if not isinstance(argument, dict):
        return argument
    return values[argument["value"]] if "value" in argument else getattr(torch, argument["torch"])
