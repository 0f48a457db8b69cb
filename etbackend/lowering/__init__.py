"""From a model to a lowered program."""

from etbackend.lowering.pipeline import lower

__all__ = ["lower"]
