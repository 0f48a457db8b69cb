"""Cancels the conversions of all forms against each other, until none is left to cancel."""

from collections.abc import Callable, Sequence

from torch import fx
from torch.export import ExportedProgram

from etbackend import _compat
from etbackend._ir import graphs, meta, programs
from etbackend._ir.constants import Store
from etbackend.backend.views import Views
from etbackend.forms.form import Form
from etbackend.forms.rank import Rank
from etbackend.forms.units import Units
from etbackend.forms.width import Width
from etbackend.forms.worklist import Worklist
from etbackend.target import Target

Step = Callable[[fx.Node, Worklist], None]


class Canceller(Worklist):
    """At first nothing is disposable, but for the conversions of a `new` exact form."""

    def __init__(
        self, program: ExportedProgram, target: Target, store: Store, new: Form | None = None
    ) -> None:
        def commutes(node: fx.Node) -> bool:
            return any(form.converts(node) and form.commutes(node) for form in target.forms)

        super().__init__(program, target, store, commutes)
        active = (f for f in target.forms if f is new or (f.edits and not f.is_exact))
        self._forms = [Rank(), Width(), *active]
        units = Units(Views(programs.stored(program)), target.forms)
        for body in graphs.bodies(program.graph_module):
            self.fixed.update(units.owners(body.graph))
        if target.rewriting.is_weighed:  # It may take the parts of a `linear` by their origin.
            operators = graphs.operators(program.graph_module)
            self.fixed.update(filter(_is_from_a_linear, operators))
        if new:
            self.suffix = new.suffix
            self.disposable = set(filter(new.converts, graphs.operators(program.graph_module)))

    def converts(self, node: fx.Node) -> bool:
        return any(form.converts(node) for form in self._forms)

    def cancel(self) -> None:
        """Apply the steps of rank, width, integers and the new form, until none applies.

        A step runs only when the earlier ones have nothing left to do. So a conversion is folded
        before it is merged, and nothing is moved past one that would have cancelled.
        """
        self.disposable -= self.fixed
        steps: list[tuple[Form, Step]] = [(form, form.fold) for form in self._forms]
        for form in self._forms:
            steps += [(form, form.merge), (form, _drop_or_share)]
        steps += [(form, form.move_past) for form in self._forms]
        self.changed = graphs.operators(self.program.graph_module)[::-1]
        while self.changed:
            _drain(self, steps)
            self.editor.finish()
            for form in self._forms:
                form.finish(self)


def _is_from_a_linear(node: fx.Node) -> bool:
    return graphs.users_call(node)[0] == "aten.linear.default" and not meta.REWRITTEN.is_on(node)


def _drain(work: Worklist, steps: Sequence[tuple[Form, Step]]) -> None:
    stacks: list[dict[fx.Node, None]] = [{} for _ in steps]  # The latest change comes first.
    while work.changed or any(stacks):
        changed, work.changed = work.changed, []
        for (form, _), stack in zip(steps, stacks, strict=True):
            for node in changed:
                if not _compat.is_erased(node) and form.converts(node):
                    stack[node] = stack.pop(node, None)
        for (form, step), stack in zip(steps, stacks, strict=True):
            while stack and not work.changed:
                node, _ = stack.popitem()
                if not _compat.is_erased(node) and form.converts(node):
                    step(node, work)
            if work.changed:
                break


def _drop_or_share(node: fx.Node, work: Worklist) -> None:
    if node in work.disposable:
        work.drop_if_idle(node)
        if not _compat.is_erased(node):
            work.share(node)
