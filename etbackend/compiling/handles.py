"""Ties a delegate's events to the model's operators, by the handles that the Inspector reads."""

from collections.abc import Mapping

from etbackend._ir import meta
from etbackend.backend.graph import Graph
from etbackend.compiling.outcomes import Places, operators


def debug_handles(
    graph: Graph, events: Mapping[str | int, Places]
) -> dict[str | int, tuple[int, ...]]:
    every = operators(graph)
    return {
        name: tuple(
            every[place].fx.meta[meta.HANDLE]
            for place in places
            if meta.HANDLE in every[place].fx.meta
        )
        for name, places in events.items()
    }
