"""Why a node went where it did, where the numbers go wrong, and what a `.pte` holds."""

from etbackend._ir.watching import dump_passes
from etbackend.diagnostics.accuracy import Accuracy, accuracy_of
from etbackend.diagnostics.comparison import Comparison, compare
from etbackend.diagnostics.contents import Contents, inspect
from etbackend.diagnostics.explanation import Explanation, explain
from etbackend.diagnostics.noise import Noise, signal_to_noise

__all__ = [
    "Accuracy",
    "Comparison",
    "Contents",
    "Explanation",
    "Noise",
    "accuracy_of",
    "compare",
    "dump_passes",
    "explain",
    "inspect",
    "signal_to_noise",
]
