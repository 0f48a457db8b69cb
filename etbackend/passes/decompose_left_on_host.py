from etbackend._compat import exir
from etbackend._ir import decomposition, graphs
from etbackend.passes.runner import Method


def decompose_left_on_host(method: Method) -> None:
    """Decompose the operators that were kept whole and then left to the host, which lacks them."""
    nodes = graphs.operators(method.program.graph_module)
    decomposition.decompose(n for n in nodes if exir.unwrap(n.target) in method.preserved_ops)
