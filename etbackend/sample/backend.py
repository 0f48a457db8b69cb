"""A complete backend, written against etbackend's public names only."""

from dataclasses import replace
from pathlib import Path

from etbackend import Backend, Unsupported, op, serialization
from etbackend.backend import Executor, Graph, Node, Weights, kernel_lookup
from etbackend.quantization import DYNAMIC_INTX, WEIGHT_INTX
from etbackend.runtime.native import LOADER, fallback_kernels
from etbackend.sample import packed, packed_kernels
from etbackend.sample.operators import COMPLEX, CORE, WHOLE
from etbackend.sample.own_kernels import has_own_kernel
from etbackend.simulation import Interpreter


def _can_run(node: Node) -> bool | Unsupported:
    if reason := serialization.why_not_writable(node):
        return Unsupported(reason)
    values = (*node.inputs, *node.outputs)
    if node.op not in COMPLEX and any(value.dtype.is_complex for value in values):
        return Unsupported("it has no complex kernel: compute on the real and imaginary parts")
    if node.args.get("dropout_p"):
        return Unsupported("attention with dropout: call eval() on the model")
    if node.op == "aten.as_strided_copy.default":
        order = node.inputs[0].dim_order
        return order == tuple(sorted(order)) or Unsupported("its input is not row-major")
    return True


class SampleBackend(Backend):
    """Serializes each partition to FlatBuffers, and runs it from those bytes.

    Args:
        owns_state: Keep mutated buffers, such as a KV cache, inside the delegate.
    """

    shares_state = True
    native_sources = (*LOADER, *sorted(Path(__file__).with_name("native").glob("*.cpp")))

    def __init__(self, *, owns_state: bool = False) -> None:
        self.owns_state = owns_state

    @op(*WHOLE, check=_can_run)
    @op(*CORE, check=_can_run, preserve=False)
    def operator(self, node: Node) -> Node:
        """The format holds any operator as it is. A real target would translate it here."""
        return node

    @op("linear", check=packed.can_pack, quantized=DYNAMIC_INTX)
    @op("linear", "embedding", check=packed.can_pack, quantized=WEIGHT_INTX)
    def _with_packed_weight(self, node: Node) -> Node:
        return packed.emit(node)

    def compile(self, graph: Graph) -> bytes:
        return serialization.write(replace(graph, nodes=tuple(map(self.emit, graph.nodes))))

    def cache_key(self) -> object:
        """No option decides its bytes. A subclass may have some, and has to say so itself."""
        return () if type(self) is SampleBackend else None

    def load(self, blob: bytes, weights: Weights) -> Executor:
        return Interpreter(serialization.read(blob, weights), CORE | WHOLE, packed_kernels.KERNELS)

    @kernel_lookup
    def _registry_kernels(self, blob: bytes) -> set[str]:
        """What the C++ runtime may pass on to ExecuTorch."""
        nodes = [part for node in serialization.read(blob).nodes for part in node.operators]
        # A subclass may have other kernels.
        if self.native_sources == SampleBackend.native_sources:
            nodes = [node for node in nodes if not has_own_kernel(node)]
        return fallback_kernels(nodes)
