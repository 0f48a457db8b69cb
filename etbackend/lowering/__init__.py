"""From a model to a lowered program."""

from etbackend.lowering.pipeline import lower
from etbackend.lowering.preparing import prepare

__all__ = ["lower", "prepare"]
