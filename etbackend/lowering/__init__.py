"""`lower()`, and the edits to a program that it makes before partitioning."""

from etbackend.lowering.pipeline import lower

__all__ = ["lower"]
