"""Answers whether a partitioner takes a call, with as few calls of it as can be."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import fx

from etbackend._compat import exir, fakes
from etbackend._ir import graphs
from etbackend.probing.black_box import BlackBox
from etbackend.probing.probes import Company, Probe, Question

_aten = exir.edge_ops.aten
_COMPANIONS = [(_aten.add.Tensor, 2), (_aten.mul.Tensor, 2), (_aten.relu.default, 1)]
_COMPANY_LENGTHS = (1, 2, 4, 8, 16)


class Oracle:
    """Questions share a probe, since one call of Vulkan's partitioner takes over a second.

    Args:
        compiles: Whether a call also has to compile.
    """

    def __init__(self, box: BlackBox, compiles: bool) -> None:
        self._box, self._compiles = box, compiles
        self._company: Company | None = None
        self._answers: dict[object, bool] = {}

    def taken(self, questions: Iterable[Question]) -> set[fx.Node]:
        given = list(questions)
        if new := list({q.key: q for q in given if q.key not in self._answers}.values()):
            company = self.company(new[0].node.graph)
            taken = self._tagged(new, company)
            taken = self._compiled(taken, company) if self._compiles else taken
            self._answers |= {question.key: question in taken for question in new}
        return {question.node for question in given if self._answers[question.key]}

    def company(self, beside: fx.Graph) -> Company:
        self._company = self._company or self._least_company(beside)
        return self._company

    def _tagged(self, questions: Sequence[Question], company: Company) -> list[Question]:
        """A partitioner that raises has refused one of them, so ask about each half."""
        probe = Probe(questions, company, with_data=False)
        if tags := self._box.tags(probe.program):
            pairs = zip(questions, probe.places, strict=True)
            return [question for question, place in pairs if tags[place] is not None]
        return [each for half in _halves(questions) for each in self._tagged(half, company)]

    def _compiled(self, questions: Sequence[Question], company: Company) -> list[Question]:
        if not questions or self._box.compiles(Probe(questions, company, with_data=True).program):
            return list(questions)
        return [each for half in _halves(questions) for each in self._compiled(half, company)]

    def _least_company(self, beside: fx.Graph) -> Company:
        """Find what must follow a lone view, or else a lone operator, for it to be tagged."""
        graph, shape = fx.Graph(), [1, 2, 4, 8]
        x = graph.placeholder("x")
        x.meta["val"] = fakes.fake_empty(fakes.fake_mode(beside), torch.empty(shape))

        def is_tagged(op: object, args: tuple[object, ...], company: Company) -> bool:
            node = graph.call_function(op, args)  # type: ignore[arg-type]
            node.meta["val"] = x.meta["val"]
            return bool(self._tagged([Question(node, lambda operand: False)], company))

        if is_tagged(graphs.VIEW, (x, shape), Company()):
            return Company()
        for length, (op, operands) in itertools.product(_COMPANY_LENGTHS, _COMPANIONS):
            if is_tagged(op, (x,) * operands, company := Company(op, operands, length)):
                return company
        return Company()


def _halves(questions: Sequence[Question]) -> list[Sequence[Question]]:
    middle = len(questions) // 2
    return [questions[:middle], questions[middle:]] if middle else []
