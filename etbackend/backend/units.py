"""Builds the one `Node` that stands for what a declaration takes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from torch import fx

from etbackend._ir import graphs, meta
from etbackend.backend import layout as layouts
from etbackend.backend import wiring as wirings
from etbackend.backend.fitting import Misfit
from etbackend.backend.graph import Node, Value
from etbackend.backend.integer_view import IntegerView
from etbackend.backend.layout import Layout
from etbackend.backend.schemes import Scheme
from etbackend.backend.views import Views
from etbackend.backend.wiring import Wiring

NOT_MOVED = "its channels are not last: use etbackend.lower(), or call etbackend.prepare() first"


class Assume(Enum):
    """The layouts in which a backend with `channels_last` is shown an operator."""

    NOTHING = auto()  # The graph is final.
    EITHER = auto()  # As it is, and then as it could be made.
    MOVED = auto()  # Only with its channels last.


@dataclass(frozen=True)
class Units:
    views: Views
    layout: Layout | None = None
    assume: Assume = Assume.NOTHING

    def forms(self, chain: Sequence[fx.Node], emitter: str, scheme: Scheme | None) -> list[Node]:
        """Return the forms in which to offer these operators to a check, or raise `Misfit`."""
        if scheme is None and self.layout is None:
            return [_joined(list(map(self.views.node, chain)), emitter)]
        wired = [wirings.wiring(node, self.views, self.layout) for node in chain]
        parts, absorbed = self._parts(chain, wired, scheme)
        unit = _joined(parts, emitter, absorbed)
        if self.layout is None:
            return [unit]
        spatial = [part for part in parts if self.layout.is_spatial(part.op)]
        if spatial and all(part.channels_last for part in spatial):
            return [unit]
        if any(self.layout.move(self.views.node(part.fx)) is None for part in spatial):
            raise Misfit("it has no batch dimension, so its channels cannot go last")
        if self.assume is Assume.NOTHING:
            if spatial:
                raise Misfit(*meta.why_unmoved(spatial[0].fx) or (NOT_MOVED, meta.Kind.UNPREPARED))
            return [unit]
        moved = _moved(parts, self.layout)
        if spatial or self.assume is Assume.MOVED:
            if moved is None:
                raise Misfit("not all of it can have its channels last")
            return [_joined(moved, emitter, absorbed)]
        return [unit, _joined(moved, emitter, absorbed)] if moved else [unit]

    def readers(self, node: fx.Node) -> set[fx.Node]:
        """Return the operators that read the results of `node`, past the permutes of either."""
        results = [user for user in node.users if graphs.is_getitem(user)] or [node]
        if self.layout and (wiring := wirings.wiring(node, self.views, self.layout)).move:
            results = [result for result in wiring.results if result]
        return {self.owner(user) or user for result in results for user in result.users}

    def owner(self, permute: fx.Node) -> fx.Node | None:
        return wirings.owner(permute, self.views, self.layout)

    def _parts(
        self, chain: Sequence[fx.Node], wired: Sequence[Wiring], scheme: Scheme | None
    ) -> tuple[list[Node], list[fx.Node]]:
        integers = IntegerView(self.views, scheme, chain, wired) if scheme else None
        value_of = integers.result if integers else self.views.value
        parts = []
        for node, wiring in zip(chain, wired, strict=True):
            plain = self.views.node(node)
            args = integers.args(node, wiring) if integers else self.views.values(wiring.args)
            outputs = list(plain.outputs)
            for index, result in enumerate(wiring.results):
                if result:
                    outputs[index] = value_of(result)
                elif wiring.move:
                    outputs[index] = layouts.transposed(outputs[index], wiring.move.results)
            form: dict[str, Any] = {"scheme": scheme, "channels_last": wiring.move is not None}
            form["least_scale"] = integers and integers.least_scale
            parts.append(replace(plain, args=args, outputs=tuple(outputs), **form))
        absorbed = [permute for wiring in wired for permute in wiring.permutes]
        if integers:
            integers.finish()
            absorbed += integers.absorbed
        return parts, absorbed


def _joined(parts: Sequence[Node], emitter: str, absorbed: Sequence[fx.Node] = ()) -> Node:
    unit = replace(parts[0], emitter=emitter, absorbed=tuple(absorbed))
    if len(parts) == 1:
        return unit
    return replace(
        unit,
        op="+".join(part.op for part in parts),
        outputs=parts[-1].outputs,
        parts=tuple(parts),
        channels_last=any(part.channels_last for part in parts),
    )


def _moved(parts: Sequence[Node], layout: Layout) -> list[Node] | None:
    """Return the operators as they would be with their channels last, if they all can be."""
    transposed = functools.cache(layouts.transposed)

    def operand(given: Any, order: layouts.Order) -> Any:
        if isinstance(given, list):
            return [operand(item, order) for item in given]
        return transposed(given, order) if isinstance(given, Value) else given

    moved, made = [], dict[Value, layouts.Order]()
    for part in parts:
        if part.channels_last or (move := layout.move(part)) is None:
            return None
        operands = {name: operand(part.args[name], order) for name, order in move.operands.items()}
        args = {**part.args, **move.arguments, **operands}
        outputs = tuple(transposed(value, move.results) for value in part.outputs)
        moved.append(replace(part, args=args, outputs=outputs, channels_last=True))
        if any(transposed(x, made[x]) not in moved[-1].inputs for x in part.inputs if x in made):
            return None  # Two steps of a pattern want the value between them in different orders.
        made |= dict.fromkeys(part.outputs, move.results)
    return moved
