"""The passes that ready a program for its next partitioner."""

from collections.abc import Sequence

from torch.export import ExportedProgram

from etbackend._ir import graphs, meta
from etbackend.legalization.driver import fit
from etbackend.passes.runner import Method
from etbackend.target import edits_graphs


def remove_tags(program: ExportedProgram) -> None:
    """Remove the tags that ExecuTorch leaves in control flow, which trip the next partitioner."""
    for node in graphs.host_nodes(program.graph_module):
        for key in (meta.TAG, meta.UNIT, meta.ABSORBED, meta.JOB):
            node.meta.pop(key, None)


def fit_to_target(methods: Sequence[Method]) -> None:
    """Give each method's next partitioner the operators and the forms that it asks for."""
    found = [method.next_target for method in methods]
    targets = [target if edits_graphs(target) else None for target in found]
    if any(targets):
        folds_weights = all(method.fold_constants for method in methods)
        wraps = not any(method.is_to_be_quantized for method in methods)
        results = fit([method.program for method in methods], targets, folds_weights, wraps)
        for method, program in zip(methods, results, strict=True):
            method.program = program
