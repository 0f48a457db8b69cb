"""Turns a float program into the operators that a backend takes once they are quantized."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, meta, quantization, tables
from etbackend.backend.schemes import is_narrower
from etbackend.forms import propagation
from etbackend.passes import stages
from etbackend.passes.runner import Entry, Pass, each_method, each_program, run, stage
from etbackend.quantization import blocks, selecting, tabulating, unfit
from etbackend.quantization.choosing import Request, on_edge
from etbackend.quantization.masks import Masks
from etbackend.rewrites import integer_idioms


class Preparation:
    """It begins with edge copies of ATen programs, on which calibration may look around."""

    def __init__(self, programs: Mapping[str, ExportedProgram], request: Request) -> None:
        self._request, self.masks = request, {name: Masks(request.target) for name in programs}
        self._methods = [
            replace(method, is_traced_again=True, is_to_be_quantized=True)
            for method in on_edge(programs, request)
        ]
        self._run(stages.ZERO_UNWRITTEN + stages.MARK_SHARED_STATE)
        self._mark_what_may_be_quantized()
        if request.needs_data:
            self._with_masks(Masks.open_attention)
            self._with_masks(Masks.find_masks)

    @property
    def programs(self) -> dict[str, ExportedProgram]:
        return {method.name: method.program for method in self._methods}

    def legalized(self, seen: Mapping[str, unfit.Seen] | None = None) -> dict[str, ExportedProgram]:
        """Finish the programs, with what calibration has shown of them if there was any."""
        target = self._request.target

        def make_tables(program: ExportedProgram) -> None:
            spared = integer_idioms.NORMS if target.rewriting.is_enabled else ()
            tabulating.tabulate(program, target, spared)

        def join_tables(program: ExportedProgram) -> None:
            tabulating.tabulate(program, target)

        def add_biases_apart(program: ExportedProgram) -> None:
            if target.rewriting.is_enabled:
                blocks.add_biases_apart(program, self._request.declared)

        has_tables = target.declares(tables.NAME)
        if self._request.needs_data:
            self._with_masks(Masks.apply_masks)
        for name, program in self.programs.items():
            masks, shown = self.masks[name], seen[name] if seen else None
            blank = shown.blank if shown else masks.suspects  # Without data, any may be blank.
            unfit.leave_in_float(program, masks.unsafe | unfit.blank_terms(program, blank), shown)
        self._run(stages.ON_EDGE)
        rewriting = stage("EDGE", _asking(make_tables)) if has_tables else []
        rewriting += stages.FOR_A_PARTITIONER + stages.ZERO_UNWRITTEN
        if self._lacks_a_preferred_width():  # A rewrite in those bits is better than fewer bits.
            for node in self._nodes():
                node.meta[meta.INSISTS] = True
            self._run(rewriting)
            for node in self._nodes():
                node.meta.pop(meta.INSISTS, None)
        self._run(rewriting + stage("EDGE", each_program(add_biases_apart)))
        for program in self.programs.values():
            unfit.leave_in_float(program)  # A rewrite may bring huge constants of its own.
        self._run(stage("EDGE", _asking(join_tables)) if has_tables else [])
        self._run(stages.TO_ATEN)
        return self.programs

    def _run(self, entries: Sequence[Entry]) -> None:
        run(entries, self._methods)

    def _with_masks(self, step: Callable[[Masks, ExportedProgram], None]) -> None:
        each = each_method(lambda method: step(self.masks[method.name], method.program), True)
        self._run(stage("EDGE", replace(each, name=step.__name__)))

    def _nodes(self) -> list[fx.Node]:
        return [node for method in self._methods for node in method.program.graph.nodes]

    def _lacks_a_preferred_width(self) -> bool:
        """Whether one of its operators is declared only in fewer bits than it is wanted in."""
        declared = self._request.declared
        for node in self._nodes():
            schemes = [
                rule.scheme
                for rule in declared.singles.get(graphs.op_name(node), ())
                if rule.scheme
            ]
            wanted = meta.TO_QUANTIZE.of(node)
            if wanted and schemes and all(is_narrower(each, wanted) for each in schemes):
                return True
        return False

    def _mark_what_may_be_quantized(self) -> None:
        modules, request = [each.graph_module for each in self.programs.values()], self._request
        done = set().union(*map(propagation.reading_integers, modules))
        nodes = [node for module in modules for node in graphs.operators(module)]
        in_float = selecting.select("in_float", request.in_float, nodes)
        preferring = selecting.select("prefer", list(request.prefer), nodes)
        for node in nodes:
            if node in in_float:
                meta.leave_in_float(
                    node, f"{selecting.name_of(in_float[node])!r} was left in float"
                )
                meta.PINNED.put(node)
            elif node.graph.owning_module not in modules:
                meta.leave_in_float(node, "what is inside control flow is not quantized")
            elif node not in done and not quantization.is_conversion(node):
                meta.TO_QUANTIZE.put(node, request.prefer.get(preferring.get(node)))


def _asking(function: Callable[[ExportedProgram], None]) -> Pass:
    """Return a pass that asks the backend's checks."""
    return replace(each_program(function), calls_author=True)
