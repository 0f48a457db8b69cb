from collections.abc import Sequence

from etbackend import legalization
from etbackend.passes.runner import Method


def legalize(methods: Sequence[Method]) -> None:
    """Rewrite what each method's next partitioner refuses, if it asks for that."""
    found = [legalization.target_of(m.partitioners[0]) if m.partitioners else None for m in methods]
    targets = [target if target and target.edits_graphs else None for target in found]
    if any(targets):
        fold_weights = all(method.fold_constants for method in methods)
        results = legalization.legalize([m.program for m in methods], targets, fold_weights)
        for method, program in zip(methods, results, strict=True):
            method.program = program
