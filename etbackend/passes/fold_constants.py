from collections.abc import Sequence

from torch import fx

from etbackend._ir import constants
from etbackend._ir.constants import Constant, Store
from etbackend.legalization import folding
from etbackend.passes.runner import Method


def fold_constants(methods: Sequence[Method]) -> None:
    """Compute ahead of time what depends on constants alone, where that costs no space."""
    known: dict[fx.Node, Constant] = {}
    # To pass over unread results folds more, so it is only for backends that ask for rewrites.
    legalizes = any(t and t.rewriting.is_enabled for method in methods for t in method.targets)
    for method in (method for method in methods if method.fold_constants):
        program = method.program
        kept = folding.leading_into_products(program) if method.keeps_transposes else set()
        known |= folding.constant_nodes(program, constants.stored_in(program), kept, not legalizes)
    folding.fold(known, Store(method.program for method in methods))
