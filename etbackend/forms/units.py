"""Builds the one `Node` that stands for what a declaration takes, in the forms of its backend."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx

from etbackend._ir import binding, graphs, meta, traits
from etbackend.backend.graph import Node, Value
from etbackend.backend.schemes import Scheme
from etbackend.backend.views import Views
from etbackend.forms.form import PREPARE, Encoding, Form, Misfit


class Part(NamedTuple):
    """One operator as the chip has it, and the nodes of the graph that hold its tensors."""

    node: Node
    operands: Mapping[str, Any]
    results: Sequence[fx.Node | None]
    """None for one that is not read."""


class Units:
    """Recognizes the forms that operators have, and predicts those that they will get.

    Args:
        is_final: Whether the graph stays as it is, so that nothing may be predicted.
        first: A form to offer first, where an operator can also do without it.
    """

    def __init__(
        self, views: Views, forms: Sequence[Form], is_final: bool = True, first: Form | None = None
    ) -> None:
        self.views, self.forms = views, forms
        self._is_final, self._preferred = is_final, first
        self._exact = [form for form in forms if form.is_exact]
        self._owners: dict[fx.Graph, dict[fx.Node, fx.Node]] = {}

    def offers(self, chain: Sequence[fx.Node], emitter: str, scheme: Scheme | None) -> list[Node]:
        """Return the units to offer to a check for these operators, or raise `Misfit`."""
        nodes = list(map(self.views.node, chain))
        required = [f for f in self.forms if any(f.requires(n.op, scheme) for n in nodes)]
        if required:
            parts, missing = self.recognize(chain, required, scheme)
            nodes = [part.node for part in parts]
            # A graph is quantized before it gets any other form.
            for form in sorted(missing, key=lambda form: form.is_exact):
                if self._is_final or not form.is_pending(chain, scheme):
                    raise form.why_missing(chain, missing[form])
                nodes = self._predicted(nodes, form)
        offers = [nodes]
        for form in () if self._is_final else self._exact:
            if form not in required:
                with contextlib.suppress(Misfit):
                    place = 0 if form is self._preferred else len(offers)
                    offers.insert(place, self._predicted(nodes, form))
        return [_joined(each, emitter) for each in offers]

    def recognize(
        self, chain: Sequence[fx.Node], forms: Sequence[Form], scheme: Scheme | None = None
    ) -> tuple[list[Part], dict[Form, Misfit]]:
        """Return the operators in those of `forms` that they have, and why they lack the others."""
        parts = [_plain(replace(self.views.node(node), scheme=scheme)) for node in chain]
        missing = {}
        for form in forms:
            try:
                parts = self._recognized(parts, form)
            except Misfit as misfit:
                missing[form] = misfit
        return parts, missing

    def owners(self, graph: fx.Graph) -> Mapping[fx.Node, fx.Node]:
        """Return the conversions of exact forms that are inside units, each with its operator."""
        if graph not in self._owners:
            needy = filter(self._requires_a_form, graph.nodes)
            parts = (part for node in needy for part in self.recognize([node], self._exact)[0])
            self._owners[graph] = {c: part.node.fx for part in parts for c in part.node.absorbed}
        return self._owners[graph]

    def readers(self, node: fx.Node) -> set[fx.Node]:
        """Return the operators that read the results of `node`, past the conversions of either."""
        owners, users = self.owners(node.graph), list(node.users)
        for user in users:
            if graphs.is_getitem(user) or owners.get(user) is node:
                users += user.users
        return {owners.get(user, user) for user in users if not graphs.is_getitem(user)} - {node}

    def _requires_a_form(self, node: fx.Node) -> bool:
        forms = self._exact if graphs.is_operator(node) else []
        return any(f.requires(graphs.op_name(node)) for f in forms) and not traits.obstacle(node)

    def _recognized(self, parts: Sequence[Part], form: Form) -> list[Part]:
        inner = _left_as_they_are([part.node for part in parts], form)
        parts = [self._found(part, form, inner) for part in parts]
        inside = {each for part in parts for each in (part.node.fx, *part.node.absorbed)}
        for node in (part.node for part in parts):
            for decoder in (each for each in node.absorbed if each < node.fx):
                readers = (u for result in graphs.tensor_results(decoder) for u in result.users)
                if not inside.issuperset(readers):
                    reason = f"its {graphs.family(decoder)} has other readers too: {PREPARE}"
                    raise Misfit(reason, meta.Kind.UNPREPARED)
        nodes = form.complete([part.node for part in parts], self.views)
        return [part._replace(node=node) for part, node in zip(parts, nodes, strict=True)]

    def _found(self, part: Part, form: Form, inner: set[Value]) -> Part:
        if not form.requires(part.node.op, part.node.scheme):
            return part
        wrapping = form.wrapping(part.node, self.views)
        args, operands = dict(part.node.args), dict(part.operands)
        absorbed = list(part.node.absorbed)

        def find(search: Callable[..., Any], node: Any, value: Any) -> tuple[Any, Any]:
            if isinstance(value, list):
                pairs = [find(search, *pair) for pair in zip(node, value, strict=True)]
                return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            if value in inner:
                return node, value
            found = search(node, self.views)
            absorbed.extend(found.absorbed)
            return found.node, found.value

        for name, encoding in wrapping.operands.items():
            operands[name], args[name] = find(encoding.find_operand, operands[name], args[name])
        results, outputs = list(part.results), list(part.node.outputs)
        for index, result in enumerate(part.results if wrapping.results else ()):
            assert wrapping.results is not None
            if result:
                search = wrapping.results.find_result
                results[index], outputs[index] = find(search, result, outputs[index])
            elif form.is_exact:
                outputs[index] = wrapping.results.predict(outputs[index], self.views)
        node = replace(part.node, args=args, outputs=tuple(outputs), absorbed=tuple(absorbed))
        return Part(replace(node, **wrapping.fields), operands, results)

    def _predicted(self, nodes: Sequence[Node], form: Form) -> list[Node]:
        inner, predicted = _left_as_they_are(nodes, form), []

        @functools.cache
        def encoded(encoding: Encoding | None, value: Value) -> Value:
            return encoding.predict(value, self.views) if encoding and value not in inner else value

        for node in nodes:
            wrapping, args = form.wrapping(node, self.views), dict(node.args)
            for name, encoding in wrapping.operands.items():
                if isinstance(args[name], list):
                    args[name] = [encoded(encoding, value) for value in args[name]]
                else:
                    args[name] = encoded(encoding, args[name])
            outputs = tuple(encoded(wrapping.results, value) for value in node.outputs)
            fields = {"assumed": (*node.assumed, form.name), **wrapping.fields}
            args |= wrapping.arguments
            predicted.append(replace(node, args=args, outputs=outputs, **fields))
        if len(_joined(predicted).inputs) != len(_joined(nodes).inputs):
            raise Misfit(f"two of its steps want the value between them in another {form.name}")
        return form.complete(predicted, self.views)


def _plain(node: Node) -> Part:
    results = [node.fx]
    if isinstance(node.fx.meta["val"], list | tuple):
        items = {item.args[1]: item for item in node.fx.users if item.users}
        results = [items.get(index) for index in range(len(node.outputs))]
    return Part(node, binding.arguments(node.fx), results)


def _left_as_they_are(nodes: Sequence[Node], form: Form) -> set[Value]:
    """A form that rounds does not round what is inside a pattern, nor what is unread."""
    if form.is_exact:
        return set()
    unread = (value for value in nodes[-1].outputs if value.is_unused)
    return {*unread, *(value for node in nodes[:-1] for value in node.outputs)}


def _joined(parts: Sequence[Node], emitter: str = "") -> Node:
    absorbed = tuple(dict.fromkeys(each for part in parts for each in part.absorbed))
    unit = replace(parts[0], emitter=emitter, absorbed=absorbed)
    if len(parts) == 1:
        return unit
    return replace(
        unit,
        op="+".join(part.op for part in parts),
        outputs=parts[-1].outputs,
        parts=tuple(replace(part, absorbed=()) for part in parts),
        channels_last=any(part.channels_last for part in parts),
    )
