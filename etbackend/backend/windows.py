"""The window of a convolution or a pool, with nothing left implicit."""

from dataclasses import dataclass

from etbackend.backend.graph import Node, Value
from etbackend.errors import EtBackendError


@dataclass(frozen=True)
class Window:
    """How a kernel slides over its operand. Each field has an entry for each axis of the image."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    """Neither is larger than the padded image."""
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    """How far it reads beyond each end. This takes in `ceil_mode`, and nothing that goes unread."""

    @classmethod
    def of(cls, node: Node) -> "Window":
        """Return that of a convolution or a pool, or of a pattern that starts with one.

        A transposed convolution has none, and nor has an image whose size is dynamic.
        """
        first = node.operators[0]
        args, weight = first.args, first.args.get("weight")
        is_plain = isinstance(args.get("padding"), list) and "transpose" not in first.op
        plane = slice(1, -1) if first.channels_last else slice(2, None)
        is_static = all(isinstance(size, int) for size in first.inputs[0].shape[plane])
        if not is_plain or args.get("transposed") or not is_static:
            raise EtBackendError(
                f"{first.op} has no fixed window. Ask for that of a plain convolution or a pool, "
                "and refuse transposed convolutions and dynamic images first."
            )
        count = len(weight.shape) - 2 if weight else len(args["kernel_size"])

        def image(value: Value) -> tuple[int, ...]:
            return value.max_shape[1:-1] if first.channels_last else value.max_shape[-count:]

        def each(name: str) -> list[int]:
            given = args.get(name) or (args["kernel_size"] if name == "stride" else [1])
            return given * (count // len(given))

        sizes, results = image(first.inputs[0]), image(first.output)
        kernel = list(image(weight) if weight else args["kernel_size"])
        stride, dilation, padding = each("stride"), each("dilation"), []
        for dim, before in enumerate(each("padding")):
            kernel[dim] = min(kernel[dim], (sizes[dim] + 2 * before - 1) // dilation[dim] + 1)
            stride[dim] = min(stride[dim], sizes[dim] + 2 * before)
            read = (results[dim] - 1) * stride[dim] + (kernel[dim] - 1) * dilation[dim] + 1
            padding.append((before, max(0, read - before - sizes[dim])))
        return cls(tuple(kernel), tuple(stride), tuple(dilation), tuple(padding))
