"""Edits a graph to suit a backend: its operators, its integers and its layout.

docs/architecture.md says how the parts fit together.
"""

from etbackend.legalization.constants import Constants
from etbackend.legalization.driver import has_authors_rule, legalize
from etbackend.legalization.integers import attach
from etbackend.legalization.target import Target, target_of
from etbackend.legalization.transposing import move_channels

__all__ = [
    "Constants",
    "Target",
    "attach",
    "has_authors_rule",
    "legalize",
    "move_channels",
    "target_of",
]
