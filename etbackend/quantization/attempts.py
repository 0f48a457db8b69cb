"""From captured methods to quantized ones, again and again while the backend refuses a part."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend import _memory, _progress
from etbackend._ir import meta, programs
from etbackend.backend.schemes import Scheme
from etbackend.lowering import capture, exporting
from etbackend.quantization import calibration, choosing, converting, samples
from etbackend.quantization.accuracy import rotation
from etbackend.quantization.accuracy.findings import Findings
from etbackend.quantization.accuracy.tuning import Aim, tune
from etbackend.quantization.joint import Joint
from etbackend.quantization.places import Chosen, Plan, plan_in
from etbackend.quantization.preparing import Preparation
from etbackend.quantization.sequences import Call

Programs = dict[str, ExportedProgram]


class Veto(NamedTuple):
    method: str
    operator: str
    was_widened: bool


class Result(NamedTuple):
    chosen: Programs
    quantized: Programs
    findings: Findings | None


class Attempts:
    """Call it for one attempt. A check may go by the scales, which are known only at the end.

    An operator that it refuses goes back to its first scheme, and from that to float.
    """

    def __init__(
        self,
        atens: Programs,
        examples: Mapping[str, samples.Call],
        calls: Sequence[Call],
        request: choosing.Request,
        aim: Aim,
    ) -> None:
        self._atens, self._examples, self._calls = atens, examples, calls
        self._request, self._aim = request, aim
        preparation = Preparation(atens, request)
        seen = calibration.survey(preparation.programs, calls, preparation.masks)
        self._edges = preparation.legalized(seen)

    def __call__(self, vetoes: Mapping[Veto, str]) -> tuple[Result, dict[Veto, str]]:
        chosen = {method: self._chosen(method, vetoes) for method in self._edges}
        modules, widened, findings = self._converted(chosen, vetoes)
        _progress.report("exporting")
        self._tidy()
        quantized, refused = {}, {}
        for method, module in modules.items():
            vals, example = programs.input_vals(self._atens[method]), self._examples[method]
            shapes = exporting.dynamic_shapes_like(vals, *example)
            result = quantized[method] = capture.capture_one(module, *example, shapes)
            for name, why in choosing.not_taken(result, self._edges[method], self._request).items():
                refused[Veto(method, name, (method, name) in widened)] = why
            self._tidy()
        return Result(chosen, quantized, findings), refused

    def _tidy(self) -> None:
        edges = self._edges.values()
        weights = max(sum(x.tensor.nbytes for x in programs.stored(e).values()) for e in edges)
        _memory.release_after((edge.graph for edge in edges), weights)

    def _chosen(self, method: str, vetoes: Mapping[Veto, str]) -> ExportedProgram:
        chosen = choosing.choose(self._edges[method], self._request.target, _in(method, vetoes))
        calibration.refuse_zeros([x.inputs for x in self._calls if x.method == method], chosen)
        return chosen

    def _converted(
        self, chosen: Programs, vetoes: Mapping[Veto, str]
    ) -> tuple[dict[str, fx.GraphModule], set[tuple[str, str]], Findings | None]:
        """Also return the operators that were widened."""
        state: dict[str, Tensor] = {}
        modules = {m: choosing.as_module(chosen[m], self._atens[m], state) for m in chosen}

        @functools.cache
        def by_name(method: str, scheme: Scheme, pins: bool) -> dict[str, Chosen]:
            edge, target = self._edges[method], self._request.target
            wanted = choosing.plan_by_name(edge, target, _in(method, vetoes), scheme, pins)
            return {name: x for name, x in wanted.items() if (method, name, True) not in vetoes}

        def planner(joint: Joint, scheme: Scheme, pins: bool) -> Plan:
            found = {}
            for node in plan_in(joint.module):
                name = node.meta.get(meta.LIKE) or meta.QUANTIZED.of(node)
                found[node] = by_name(node.meta[meta.METHOD], scheme, pins).get(name)
            return {node: each for node, each in found.items() if each}

        may_rotate = all(veto.operator != rotation.NAME for veto in vetoes)
        declared = self._request.declared
        joint, scales, divisors, findings = tune(
            modules, self._calls, self._aim, declared, planner, may_rotate
        )
        widened = {
            (node.meta[meta.METHOD], meta.QUANTIZED.of(node))
            for node, each in scales.places.plan.items()
            if each != node.meta[meta.CHOSEN]
        }
        self._tidy()
        scales = converting.installed(scales)
        self._tidy()
        joint.module = converting.converted(joint.module, scales, divisors)
        return joint.split(), widened, findings


def _in(method: str, vetoes: Mapping[Veto, str]) -> dict[str, str]:
    """Return the operators of a method that are to be in float, with the reasons."""
    own = (veto for veto in vetoes if veto.method == method and not veto.was_widened)
    return {veto.operator: vetoes[veto] for veto in own}
