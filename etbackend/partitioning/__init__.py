"""Support, grouping, the ownership plan, tags and validation, in that order."""

from etbackend.partitioning.partitioner import AutoTagPartitioner
from etbackend.partitioning.validation import validate

__all__ = ["AutoTagPartitioner", "validate"]
