"""A chip with twenty float32 operators and at most four dimensions, which runs whole models.

It declares what it has, and `legalize` does the rest. `Simulator` stands in for its hardware.

    etbackend check examples/twenty_operators.py:Twenty --suite operators
"""

import torch

from etbackend import Simulator, Unsupported, op
from etbackend.backend import Node, Value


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


class Twenty(Simulator):
    legalize = True

    @op("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor", "maximum.default", check=of_tensors)
    @op("exp.default", "log.default", "tanh.default", "erf.default", "rsqrt.default", check=plain)
    @op("sum.dim_IntList", "amax.default", "bmm.default", "max_pool2d.default", check=plain)
    @op("view.default", "permute.default", "cat.default", "embedding.default", check=plain)
    @op("convolution.default", check=convolution_2d)
    @op("slice.Tensor", check=unit_step)
    def instruction(self, node: Node) -> None:
        """A real backend would emit its instruction here."""
