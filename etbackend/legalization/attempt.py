"""One attempt to fit a method to its target. It edits a copy, so that nothing has to be undone."""

from collections.abc import Collection, Hashable, Mapping

from torch import fx

from etbackend._ir import graphs, meta, programs, watching
from etbackend._ir.meta import REWRITE, Reason
from etbackend.backend.graph import Node, members
from etbackend.backend.views import Views
from etbackend.forms.form import Choices, Form
from etbackend.forms.wrap import wrap
from etbackend.legalization import fusing, regrets, simplifying
from etbackend.legalization.budget import Weight, facts_of
from etbackend.legalization.cancel import Canceller
from etbackend.legalization.choosing import Job
from etbackend.legalization.writing import Writer, Written
from etbackend.rewrites.rule import Declined
from etbackend.target import Outline

Vetoes = Mapping[tuple[str, Hashable], Reason]
"""What later attempts leave out, by the name of a step or a form, and a node or a weight."""

_FUSE = "fuse"


class Attempt:
    """It begins with the rewrites written. `conclude` plans them, and goes on to the forms."""

    def __init__(self, job: Job, own: Collection[Weight], vetoes: Vetoes) -> None:
        self._job, self._target, self._vetoes = job, job.target, vetoes
        self.program = programs.copy_program(job.program)
        both = (graphs.host_nodes(each.graph_module) for each in (job.program, self.program))
        self._copies = dict(zip(*both, strict=True))
        self._originals = {copy: node for node, copy in self._copies.items()}
        self.rewrites: dict[Written, fx.Node] = {}
        """Each with the node of the job's own program that it stands for."""
        self._activations: list[fx.Node] = []
        """Those nodes of that program that were left for a pattern to take."""
        self._rewrite(own)
        self._show("rewrite")
        if self.rewrites or self._activations or job.refusals:
            self._cancel_after_rewriting()
        simplifying.end_step("cancel", self.program, job.target)
        left = set(graphs.host_nodes(self.program.graph_module))
        for rewrite in self.rewrites:
            rewrite.parts = [part for part in rewrite.parts if part in left]
        simplifying.log(self.program, job.target, [each.as_record() for each in self.rewrites])

    def conclude(self, wraps: bool) -> Vetoes:
        """Return what the target turns down, or what does not pay. If nothing, it is finished."""
        forms = [form for form in self._target.forms if form.is_exact and wraps]
        if not (self.rewrites or self._activations or forms):
            return {}
        outline = self._target.plan(self.program)
        judge = regrets.Regrets(self.program, self._target, list(self.rewrites), outline)
        if vetoes := self._unfused(outline) or self._as_vetoes(judge.find()):
            return vetoes
        wrapped: dict[Form, list[fx.Node]] = {}
        for form in forms:
            outline = self._target.plan(self.program) if wrapped else outline
            wrapped[form] = self._wrap(form, list(wrapped), outline)
        is_predicted = any(form.name in unit.assumed for unit in outline.units for form in forms)
        return self._refused_in_the_end(wrapped) if is_predicted or any(wrapped.values()) else {}

    def _rewrite(self, own: Collection[Weight]) -> None:
        job, copies = self._job, self._copies
        facts = facts_of(job.program, own, job.budget.allowance) | job.searches.integer_weights()
        given_up = {n: no.text for n in copies if (no := self._vetoes.get((REWRITE, n)))}
        chosen, blocked = job.choose(facts, given_up)
        found = fusing.candidates(job.program.graph_module, job.target, job.refusals, chosen)
        self._activations = [node for node in found if (_FUSE, node) not in self._vetoes]
        for node in self._activations:
            chosen.pop(node, None)
            blocked.pop(node, None)
        writer = Writer(self.program, job.budget.store)
        for node, choice in chosen.items():
            operands = {copies[operand]: fact for operand, fact in choice.call.operands.items()}
            meta.merge_handles(copies[node], choice.covered)
            try:
                self.rewrites[writer.replace(copies[node], operands, choice.solution)] = node
            except Declined as declined:
                blocked[node] = str(declined)
        for node in self._activations:
            fusing.hoist(copies[node])
        writer.editor.finish()
        if job.target.rewriting.is_weighed:
            for part in (part for rewrite in self.rewrites for part in rewrite.parts):
                graphs.stand_alone(part)
        for node, reason in blocked.items():
            if reason and meta.is_rewritable(job.refusals.get(node)):
                meta.leave_out(copies[node], REWRITE, Reason(reason))

    def _cancel_after_rewriting(self) -> None:
        work = Canceller(self.program, self._target, self._job.budget.store)
        work.folds_weights = bool(self.rewrites)
        work.disposable.update(part for rewrite in self.rewrites for part in rewrite.parts)
        for node, refusal in self._job.refusals.items():
            (work.disposable if meta.is_rewritable(refusal) else work.fixed).add(self._copies[node])
        if self._target.rewriting.is_weighed and self.rewrites:
            work.disposable.update(filter(work.converts, self._copies.values()))
        work.cancel()

    def _unfused(self, outline: Outline) -> Vetoes:
        fused = {part.fx for unit in outline.units for part in unit.parts[1:]}
        alone = [node for node in self._activations if self._copies[node] not in fused]
        return {(_FUSE, node): Reason("no pattern takes it") for node in alone}

    def _wrap(self, form: Form, inner: list[Form], outline: Outline) -> list[fx.Node]:
        """Give a form to the operators that it chooses, and return those."""
        for node, refusal in outline.refusals.items():
            if form.requires(graphs.op_name(node)):
                meta.leave_out(node, form.name, Reason(refusal.reason, refusal.kind))
        units = []
        for unit in outline.units:
            if reason := self._vetoes.get((form.name, self._subject(unit.fx))):
                meta.leave_out(unit.fx, form.name, reason)
            else:
                units.append(unit)
        required = [unit for unit in units if form.name in unit.assumed]
        if not required:
            return []
        optional = self._also_taken_in(form, [u for u in units if form.name not in u.assumed])
        work = Canceller(self.program, self._target, self._job.budget.store, form)
        chosen = form.choose(Choices(units, required, optional, outline.refusals), work)
        wrapped = wrap(chosen, form, inner, work)
        self._show(f"wrap_{form.name}")
        work.cancel()
        simplifying.end_step(f"cancel_{form.name}", self.program, self._target)
        return wrapped

    def _also_taken_in(self, form: Form, units: list[Node]) -> list[Node]:
        views, verdicts = Views(programs.stored(self.program)), dict[fx.Node, object]()
        for body in graphs.bodies(self.program.graph_module):
            verdicts |= self._target.judge(body.graph, views, preferred=form)

        def is_taken(unit: Node) -> bool:
            other = verdicts[unit.fx]
            is_the_same = isinstance(other, Node) and members(other) == members(unit)
            return is_the_same and form.name in other.assumed  # type: ignore[attr-defined]

        return list(filter(is_taken, units))

    def _refused_in_the_end(self, wrapped: Mapping[Form, list[fx.Node]]) -> Vetoes:
        """Only this plan has the real graph, to show to `keep` and `partition_fits`."""
        outline = self._target.plan(self.program, is_final=True)
        # A rewrite's permute may by now have merged with one of a form's.
        refused = outline.refusals.items()
        refusals = {n: no for n, no in refused if not any(form.converts(n) for form in wrapped)}
        return self._as_vetoes(regrets.parts_left_on_the_host(self.rewrites, refusals)) or {
            (form.name, self._subject(node)): Reason(refusals[node].reason, refusals[node].kind)
            for form, nodes in wrapped.items()
            for node in nodes
            if node in refusals
        }

    def _as_vetoes(self, reasons: regrets.Reasons) -> Vetoes:
        return {(REWRITE, self.rewrites[each]): Reason(why) for each, why in reasons.items()}

    def _subject(self, node: fx.Node) -> Hashable:
        """Return what stands for a node in every attempt. The parts of a rewrite go by name."""
        return self._originals.get(node) or (self._job, node.name)

    def _show(self, step: str) -> None:
        watching.show(f"fit_to_target.{step}", {self._target.name: self.program.graph_module})
