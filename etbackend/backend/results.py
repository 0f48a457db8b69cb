"""What `compile` can return beside its bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from etbackend.backend.graph import Node


@dataclass(frozen=True)
class Compiled:
    """A blob, and what else the compiler has to tell. Only the blob goes into the `.pte`."""

    blob: bytes
    source_map: Mapping[str, Sequence[Node]] | Mapping[int, Sequence[Node]] | None = None
    """For each event that the runtime reports, by name or by number, the nodes that it computes.

    By default each node is one event, under its `label`.
    """
    artifacts: Mapping[str, bytes | str] = field(default_factory=dict)
    """Files for people, such as a listing, by file name. `save(artifacts=)` writes them."""
