"""Turns a float program into the operators that a backend takes once they are quantized."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch.export import ExportedProgram

from etbackend._ir import graphs, meta, quantization, tables
from etbackend.backend.schemes import is_narrower
from etbackend.forms import propagation
from etbackend.passes import stages
from etbackend.passes.runner import Entry, Pass, each_program, run, stage
from etbackend.quantization import selecting, tabulating, unfit
from etbackend.quantization.choosing import Request, on_edge
from etbackend.quantization.masks import Masks
from etbackend.rewrites import integer_idioms


class Preparation:
    """It begins with an edge copy of an ATen program, on which calibration may look around."""

    def __init__(self, program: ExportedProgram, request: Request) -> None:
        self._request, self.masks = request, Masks(request.target)
        self._method = replace(
            on_edge(program, request), is_traced_again=True, is_to_be_quantized=True
        )
        self._run(stages.ZERO_UNWRITTEN)
        self._mark_what_may_be_quantized()
        if request.needs_data:
            self._run(
                stage("EDGE", *map(_asking, (self.masks.open_attention, self.masks.find_masks)))
            )

    @property
    def program(self) -> ExportedProgram:
        return self._method.program

    def legalized(self, seen: unfit.Seen | None = None) -> ExportedProgram:
        """Finish the program, with what calibration has shown of it if there was any."""
        target = self._request.target

        def make_tables(program: ExportedProgram) -> None:
            spared = integer_idioms.NORMS if target.rewriting.is_enabled else ()
            tabulating.tabulate(program, target, spared)

        def join_tables(program: ExportedProgram) -> None:
            tabulating.tabulate(program, target)

        has_tables = target.declares(tables.NAME)
        if self._request.needs_data:
            self._run(stage("EDGE", each_program(self.masks.apply_masks)))
        blank = seen.blank if seen else self.masks.suspects  # Without data, any may be blank.
        masks = self.masks.unsafe | unfit.blank_terms(self.program, blank)
        unfit.leave_in_float(self.program, masks, seen)
        self._run(stages.ON_EDGE)
        rewriting = stage("EDGE", _asking(make_tables)) if has_tables else []
        rewriting += stages.FOR_A_PARTITIONER + stages.ZERO_UNWRITTEN
        if self._lacks_a_preferred_width():  # A rewrite in those bits is better than fewer bits.
            for node in self.program.graph.nodes:
                node.meta[meta.INSISTS] = True
            self._run(rewriting)
            for node in self.program.graph.nodes:
                node.meta.pop(meta.INSISTS, None)
        self._run(rewriting)
        unfit.leave_in_float(self.program)  # A rewrite may bring huge constants of its own.
        self._run(stage("EDGE", _asking(join_tables)) if has_tables else [])
        self._run(stages.TO_ATEN)
        return self.program

    def _run(self, entries: Sequence[Entry]) -> None:
        run(entries, [self._method])

    def _lacks_a_preferred_width(self) -> bool:
        """Whether one of its operators is declared only in fewer bits than it is wanted in."""
        declared = self._request.declared
        for node in self.program.graph.nodes:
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
        module, request = self.program.graph_module, self._request
        done = propagation.reading_integers(module)
        nodes = graphs.operators(module)
        in_float = selecting.select("in_float", request.in_float, nodes)
        preferring = selecting.select("prefer", list(request.prefer), nodes)
        for node in nodes:
            if node in in_float:
                meta.leave_in_float(
                    node, f"{selecting.name_of(in_float[node])!r} was left in float"
                )
                meta.PINNED.put(node)
            elif node.graph is not module.graph:
                meta.leave_in_float(node, "what is inside control flow is not quantized")
            elif node not in done and not quantization.is_conversion(node):
                meta.TO_QUANTIZE.put(node, request.prefer.get(preferring.get(node)))


def _asking(function: Callable[[ExportedProgram], None]) -> Pass:
    """Return a pass that asks the backend's checks."""
    return replace(each_program(function), calls_author=True)
