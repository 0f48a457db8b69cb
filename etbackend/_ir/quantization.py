"""Recognizes PT2E's quantization operators, in ATen and edge graphs alike."""

from torch import fx

PER_TENSOR = "quantized_decomposed::dequantize_per_tensor"
PER_CHANNEL = "quantized_decomposed::dequantize_per_channel"


def operator_name(node: fx.Node) -> str:
    """Return a name like "aten::slice", without the overload, or "" for any other node."""
    name = getattr(node.target, "name", None)
    return name().partition(".")[0] if node.op == "call_function" and callable(name) else ""


def is_quantize(node: fx.Node) -> bool:
    return operator_name(node).startswith(("quantized_decomposed::quantize", "torchao::quantize"))


def is_dequantize(node: fx.Node) -> bool:
    return operator_name(node).startswith(("quantized_decomposed::dequant", "torchao::dequant"))


def needs_quantized_kernels(node: fx.Node) -> bool:
    """Whether the host finds its kernel in ExecuTorch's quantized library."""
    return operator_name(node).startswith("quantized_decomposed::")
