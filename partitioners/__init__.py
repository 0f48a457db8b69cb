"""Ready-made partitioners."""

from .owning import OwningPartitioner
from .sample import SamplePartitioner
from .submodule import SubmodulePartitioner

__all__ = ["OwningPartitioner", "SamplePartitioner", "SubmodulePartitioner"]
