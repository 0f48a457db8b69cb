"""Cancels the conversions of all forms against each other, until none is left to cancel."""

from collections.abc import Callable, Sequence

from torch import fx
from torch.export import ExportedProgram

from etbackend import _compat
from etbackend._ir import graphs, programs
from etbackend._ir.constants import Store
from etbackend.backend.views import Views
from etbackend.forms.form import Form
from etbackend.forms.rank import Rank
from etbackend.forms.units import Units
from etbackend.forms.width import Width
from etbackend.forms.worklist import Worklist
from etbackend.target import Target

Step = Callable[[fx.Node, Worklist], None]


def worklist(
    program: ExportedProgram, target: Target, store: Store, new: Form | None = None
) -> Worklist:
    """Return one in which nothing is disposable, but for the conversions of a `new` form."""
    forms = target.forms

    def commutes(node: fx.Node) -> bool:
        return any(form.converts(node) and form.commutes(node) for form in forms)

    work = Worklist(program, target, store, commutes)
    units = Units(Views(programs.stored(program)), forms)
    for body in graphs.bodies(program.graph_module):
        work.fixed.update(units.owners(body.graph))
    if new:
        work.suffix = new.suffix
        work.disposable = set(filter(new.converts, graphs.operators(program.graph_module)))
    return work


def cancel(work: Worklist, target: Target, new: Form | None = None) -> None:
    """Apply the steps of rank, width, integers and a `new` exact form, until none applies.

    A step runs only when the earlier ones have nothing left to do. So a conversion is folded before
    it is merged, and nothing is moved past one that would have cancelled.
    """
    active = (form for form in target.forms if form is new or (form.edits and not form.is_exact))
    forms = [Rank(), Width(), *active]
    work.disposable -= work.fixed
    steps: list[tuple[Form, Step]] = [(form, form.fold) for form in forms]
    for form in forms:
        steps += [(form, form.merge), (form, _drop_or_share)]
    steps += [(form, form.move_past) for form in forms]
    work.changed = graphs.operators(work.program.graph_module)[::-1]
    while work.changed:
        _drain(work, steps)
        work.editor.finish()
        for form in forms:
            form.finish(work)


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
