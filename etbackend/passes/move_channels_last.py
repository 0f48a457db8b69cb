from collections.abc import Sequence

from etbackend import legalization
from etbackend.passes.runner import Method


def move_channels_last(methods: Sequence[Method]) -> None:
    """Give each method's next partitioner NHWC, if its backend asks for that."""
    found = [legalization.target_of(m.partitioners[0]) if m.partitioners else None for m in methods]
    wanting = [
        (m, target) for m, target in zip(methods, found, strict=True) if target and target.layout
    ]
    if wanting:
        constants = legalization.Constants([method.program for method in methods])
        for method, target in wanting:
            method.program = legalization.move_channels(method.program, target, constants)
