from etbackend._compat import exir
from etbackend._ir import decomposition, graphs
from etbackend.passes.runner import Method


def decompose_refused(method: Method) -> None:
    """Decompose the whole operators that no partitioner takes, so that one can take the parts."""
    wishes = [each.ops_to_not_decompose(method.program) for each in method.partitioners]
    refused = []
    for node in graphs.operators(method.program.graph_module):
        if (op := exir.unwrap(node.target)) in method.preserved_ops:
            tests = [is_taken for ops, is_taken in wishes if op in ops]
            if tests and not any(is_taken is None or is_taken(node) for is_taken in tests):
                refused.append(node)
    decomposition.decompose(refused)
