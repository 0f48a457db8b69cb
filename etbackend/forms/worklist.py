"""The conversions of one program that are being cancelled, and the edits that forms make."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import fx
from torch.export import ExportedProgram

from etbackend import _compat
from etbackend._ir import editing, graphs, meta, traits
from etbackend._ir.constants import Constant, Store, given_as_constants, stored_in


class Judge(Protocol):
    """The part of a target that forms consult."""

    def declares(self, op: str) -> bool: ...

    def refusals(self, program: ExportedProgram) -> meta.Refusals: ...


class Worklist:
    """Each edit notes the nodes around it in `changed`, for `cancel` to look at again."""

    def __init__(
        self, program: ExportedProgram, target: Judge, store: Store, commutes: Callable[..., bool]
    ) -> None:
        self.program, self.target, self.commutes = program, target, commutes
        self.editor, self._store = editing.Editor(program.graph_module), store
        self.constants = stored_in(program)
        self.suffix = "_folded"
        self.changed: list[fx.Node] = []
        self.disposable: set[fx.Node] = set()
        """The conversions that may be dropped, shared, or merged with any neighbour."""
        self.made: set[fx.Node] = set()
        """Those of them that a form has added."""
        self.enclosed: set[fx.Node] = set()
        """Those that part an operator from its outer conversions, which must move past them."""
        self.fixed: set[fx.Node] = set()
        """The conversions that stay as they are: those inside units, and excluded ones."""
        self.folds_weights = True
        """Whether the model's own views and transposes of integer weights may be folded."""
        self._first_of_its_kind: dict[object, fx.Node] = {}

    def behind(self, node: fx.Node) -> tuple[fx.Node, list[fx.Node]]:
        """Return what `node` reads beyond the conversions that commute, and those in order."""
        source, crossed = node.all_input_nodes[0], list[fx.Node]()
        while self.commutes(source):
            crossed.insert(0, source)
            source = source.all_input_nodes[0]
        return source, crossed

    def previous(self, node: fx.Node) -> fx.Node:
        return self.behind(node)[0]

    def only_reader(self, node: fx.Node) -> fx.Node | None:
        """Return the one node that reads `node` beyond the conversions that commute."""
        reader = graphs.only_reader(node)
        while reader and self.commutes(reader):
            reader = graphs.only_reader(reader)
        return reader

    def may_merge(self, first: fx.Node, second: fx.Node) -> bool:
        return self.fixed.isdisjoint((first, second)) and bool(self.disposable & {first, second})

    def skip_previous(self, node: fx.Node, *args: Any) -> None:
        """Have `node` read what the previous one does, with these arguments after the tensor.

        The conversions between the two are repeated on that operand.
        """
        (previous, crossed), old = self.behind(node), node.all_input_nodes[0]
        source = previous.all_input_nodes[0]
        for conversion in crossed:
            with node.graph.inserting_before(node):
                copy = node.graph.node_copy(conversion)
            copy.update_arg(0, source)
            graphs.retrace(source := copy)
            self.changed.append(copy)
        node.args = (source, *args)
        self.disposable.add(node)
        self.discard(old)
        self.touch(node)

    def add(self, before: fx.Node, op: Any, *args: Any) -> fx.Node:
        """Add a conversion, which counts as coming from the same place in the model as `before`."""
        node = graphs.add_call(before, op, *args)
        graphs.inherit_place(node, before)
        self.made.add(node)
        self.disposable.add(node)
        self.changed.append(node)
        return node

    def hold(self, before: fx.Node, op: Any, *args: Any) -> fx.Node:
        """Return a node that holds `op(*args)`, where each node among `args` is a constant."""
        constant = Constant.call(op, *given_as_constants(args, self.constants))
        held = self._store.hold(constant, before, constant.name(self.suffix))
        self.constants[held] = constant
        return held

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        self.editor.swap(old, new)
        self.discard(old)
        self.touch(new)

    def drop_if_idle(self, node: fx.Node) -> None:
        if traits.is_idle(node) and editing.can_bypass(node, node.all_input_nodes[0]):
            self.replace(node, node.all_input_nodes[0])

    def share(self, node: fx.Node) -> None:
        """Let the readers of one value share one conversion of it."""
        key = self._call(node)
        other = self._first_of_its_kind.get(key, node)
        if _compat.is_erased(other) or self._call(other) != key:
            other = node
        first, second = sorted((node, other))
        self._first_of_its_kind[key] = first
        if first is not second and editing.can_bypass(second, first):
            if second in self.enclosed:
                self.enclosed.add(first)
            self.replace(second, first)

    def discard(self, node: fx.Node) -> None:
        """Erase a node if nothing reads it now. What is left of its operands has fewer readers."""
        for operand in editing.erase_unread(node):
            self.touch(operand)

    def touch(self, node: fx.Node) -> None:
        """Note a change to a node, which concerns its neighbours too."""
        nearby = [node]
        for each in nearby:
            if each is node or self.commutes(each):
                nearby += each.users
        self.changed += [*reversed(nearby), *node.all_input_nodes]

    def _call(self, node: fx.Node) -> object:
        source, crossed = self.behind(node)
        return source, repr([(graphs.op_name(n), n.args[1:], n.kwargs) for n in (*crossed, node)])
