"""Rewrites the operators that a backend refuses into ones that it accepts.

docs/architecture.md says how the parts fit together.
"""

from etbackend.legalization.driver import has_authors_rule, legalize
from etbackend.legalization.target import Target, target_of

__all__ = ["Target", "has_authors_rule", "legalize", "target_of"]
