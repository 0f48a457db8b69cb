"""Groups the nodes that a backend takes into partitions, in linear time and without cycles."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def group(
    order: Sequence[T],
    readers: Callable[[T], Iterable[T]],
    taken: Collection[T],
    leaders: Mapping[T, T],
) -> list[list[T]]:
    """Return the partitions of `taken`, in the order in which they run.

    A node's stage is the largest number of times that a path from it to the outputs passes from
    the backend to the host. A path that leaves a stage never returns to it, so each stage is a
    partition with no cycle. Counting from the outputs runs each node as late as it can, which
    keeps weights and what is derived from them next to their readers.

    Args:
        order: Every node, each after those that it reads.
        leaders: Nodes that move up to the stage of the one node that they read.
    """
    stage: dict[T, int] = {}
    for node in reversed(order):
        inside = node in taken
        steps = (stage[each] + (1 if inside and each not in taken else 0) for each in readers(node))
        stage[node] = max(steps, default=1 if inside else 0)
    groups: dict[int, list[T]] = {}
    for node in order:
        if node in taken:
            stage[node] = stage[leaders.get(node, node)]
            groups.setdefault(stage[node], []).append(node)
    return [groups[number] for number in sorted(groups, reverse=True)]
