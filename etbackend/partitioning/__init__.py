"""From a program to a plan, and from the plan to ExecuTorch's tags.

`AutoTagPartitioner` does it all. `OwningPartitioner` shows how to use the steps by themselves.
"""

from etbackend.partitioning.logged import logged_reasons
from etbackend.partitioning.partitioner import AutoTagPartitioner
from etbackend.partitioning.plan import Plan, plan_from_tags
from etbackend.partitioning.tagging import before_decomposition, before_planning, write_plan
from etbackend.validation import validate

__all__ = [
    "AutoTagPartitioner",
    "Plan",
    "before_decomposition",
    "before_planning",
    "logged_reasons",
    "plan_from_tags",
    "validate",
    "write_plan",
]
