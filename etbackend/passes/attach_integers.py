from collections.abc import Sequence

from etbackend import legalization
from etbackend.passes.runner import Method


def attach_integers(methods: Sequence[Method]) -> None:
    """For a backend with integer operators, bring each quantize and dequantize up to its own."""
    constants = None
    for method in methods:
        targets = list(map(legalization.target_of, method.partitioners))
        # ExecuTorch's own backends count on finding a weight's transpose in the graph.
        can_fold = all(target and not target.keeps_transposes for target in targets)
        for target in targets:
            if target and target.has_integers:
                constants = constants or legalization.Constants([m.program for m in methods])
                legalization.attach(method.program, target, constants if can_fold else None)
