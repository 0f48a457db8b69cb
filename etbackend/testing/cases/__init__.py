"""Tiny models that ask who owns a tensor. Each module is one kind of question."""

from etbackend.testing.case import Builder
from etbackend.testing.cases import (
    boundary,
    control,
    layers,
    layout,
    names,
    quantized,
    sharing,
    state,
    stray,
)

CASES: dict[str, Builder] = {
    f"{module.__name__.rpartition('.')[2]}/{name}": value
    for module in (boundary, control, layers, layout, names, quantized, sharing, state, stray)
    for name, value in vars(module).items()
    if isinstance(value, Builder)
}
