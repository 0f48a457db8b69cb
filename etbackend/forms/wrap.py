"""Gives operators an exact form, by wrapping each in the conversions that its `Wrapping` names."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from etbackend._compat import pytree
from etbackend._ir import binding, graphs, programs
from etbackend.backend.graph import Node, Value
from etbackend.backend.views import Views
from etbackend.forms.form import Exact, Form
from etbackend.forms.units import Part, Units
from etbackend.forms.worklist import Worklist


def wrap(units: Sequence[Node], form: Form, inner: Sequence[Form], work: Worklist) -> list[fx.Node]:
    """Wrap each operator by itself, and return them. `cancel` then removes what is between them.

    Args:
        inner: The forms that the operators have already, and whose conversions stay inside.
    """
    views, wrapped = Views(programs.stored(work.program)), []
    for unit in units:
        for operator in unit.operators:
            if not work.commutes(operator.fx):  # Conversions cancel across such a one.
                (part,), _ = Units(views, inner).recognize([operator.fx], inner)
                _Wrapper(part, unit, form, views, work).wrap()
                wrapped.append(operator.fx)
    return wrapped


class _Wrapper:
    def __init__(self, part: Part, unit: Node, form: Form, views: Views, work: Worklist) -> None:
        self._part, self._outer, self._work = part, set(unit.absorbed), work
        self._wrapping = form.wrapping(part.node, views)
        self._absorbs = form.requires(part.node.op)

    def wrap(self) -> None:
        node, encoding = self._part.node, self._wrapping.results
        results = [result for result in self._part.results if result] if encoding else []
        stand_ins = list(map(_stand_in, results))
        for name in self._wrapping.operands:
            self._encode_operand(name)
        self._set_arguments()
        for each in sorted([node.fx, *node.absorbed]):
            graphs.retrace(each)
        for stand_in in stand_ins:
            assert isinstance(encoding, Exact)
            self._decode_result(stand_in, encoding)

    def _encode_operand(self, name: str) -> None:
        operator, given = self._part.node.fx, self._part.operands[name]
        encoding = self._wrapping.operands[name]
        assert isinstance(encoding, Exact)
        reader, read = operator, binding.arguments(operator)[name]
        while read != given:
            reader, read = read, read.args[0]  # It is a conversion of an inner form.

        def converted(operand: fx.Node) -> fx.Node:
            encoded = encoding.encode(operand, reader, self._work)
            if operand in self._outer:
                self._enclose(encoded, operand)
            if self._absorbs:
                return self._absorbed(encoding.decode(encoded, reader, self._work))
            return encoded

        if reader is operator:
            binding.set_argument(operator, name, fx.node.map_arg(given, converted))
        else:
            reader.update_arg(0, converted(given))

    def _set_arguments(self) -> None:
        """Change the arguments that are no tensors. A dynamic size among them is a `Value`."""
        values, nodes = map(pytree.tree_leaves, (self._part.node.args, self._part.operands))
        held = {x: node for x, node in zip(values, nodes, strict=True) if isinstance(x, Value)}
        for name, given in self._wrapping.arguments.items():
            argument: Any = pytree.tree_map_only(Value, held.__getitem__, given)
            binding.set_argument(self._part.node.fx, name, argument)

    def _decode_result(self, stand_in: fx.Node, encoding: Exact) -> None:
        encoded = stand_in.all_input_nodes[0]
        if self._absorbs:
            encoded = self._absorbed(encoding.encode(encoded, stand_in, self._work))
        decoded = encoding.decode(encoded, stand_in, self._work)
        if not self._outer.isdisjoint(stand_in.users):
            self._enclose(decoded, encoded)
        self._work.replace(stand_in, decoded)

    def _enclose(self, last: fx.Node, source: fx.Node) -> None:
        while last is not source:
            self._work.enclosed.add(last)
            last = last.all_input_nodes[0]

    def _absorbed(self, conversion: fx.Node) -> fx.Node:
        self._work.made.remove(conversion)
        self._work.disposable.remove(conversion)
        self._work.fixed.add(conversion)
        return conversion


def _stand_in(result: fx.Node) -> fx.Node:
    """Return a node that has the readers of `result`, and remembers its shape and its strides."""
    stand_in = graphs.pass_through(result, graphs.CLONE)
    stand_in.meta["val"] = result.meta["val"]
    graphs.inherit_place(stand_in, graphs.producer(result))
    return stand_in
