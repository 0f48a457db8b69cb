"""Compiles the partitions of one lowering, through as many attempts as that takes."""

import contextlib
import contextvars
import functools
import hashlib
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx
from torch.export import ExportedProgram

from etbackend import _progress, _text
from etbackend._files import StrPath
from etbackend._ir import feedback, graphs
from etbackend.backend.base import Backend
from etbackend.backend.graph import Graph
from etbackend.backend.weights import Spool
from etbackend.compiling import keys, outcomes, reading
from etbackend.compiling.bisecting import Bisection
from etbackend.compiling.cache import Cache
from etbackend.compiling.outcomes import Accepted, Outcome, Rejected
from etbackend.errors import EtBackendError

_LINES = 5  # Of the model's source, in an error.


class Task(NamedTuple):
    backend: Backend
    program: ExportedProgram
    compile_specs: Mapping[str, bytes]
    title: str
    """What an error calls it."""


class Refused(Exception):
    """Carries a compiler's refusals out of ExecuTorch's `to_backend`, for another attempt."""

    def __init__(self, blames: Sequence[feedback.Blame]) -> None:
        self.blames = blames


@dataclass
class _Work:
    task: Task
    graph: Graph
    twins: int = 0
    """How many earlier partitions have the same key. Each has its own entry, with its own names."""
    outcomes: list[tuple[Graph, Outcome]] = field(default_factory=list)
    """That of the graph, and then those of the parts of it that bisection tried."""
    blames: list[feedback.Blame] = field(default_factory=list)


class Compiler:
    """What it returns does not depend on `jobs`, nor on `cache` but for generated names.

    Args:
        can_retry: Whether its caller catches `Refused`. Otherwise a refusal is an error.
    """

    def __init__(
        self, cache: StrPath | None = None, jobs: int = 1, *, can_retry: bool = False
    ) -> None:
        if type(jobs) is not int or jobs < 1:
            raise EtBackendError(f"jobs must be a whole number from 1 up, not {jobs!r}.")
        if not isinstance(cache, str | os.PathLike | None):
            raise EtBackendError(f"cache must be the path of a folder, not {cache!r}.")
        self._cache = None if cache is None else Cache(cache)
        self._jobs, self._can_retry, self._spool = jobs, can_retry, Spool()
        self._code: dict[type, str] = {}
        self._this_attempt: list[_Work] = []
        self._earlier: dict[Hashable, Outcome] = {}

    def check(self, backend: Backend) -> None:
        """Refuse a backend that the cache cannot serve, before any work is done."""
        if self._cache:
            keys.of_options(backend)

    def compile(self, tasks: Sequence[Task]) -> list[tuple[Graph, Accepted]]:
        works, seen = [], Counter[str]()
        for task in tasks:
            with _naming(task):
                graph = reading.for_compiling(task.backend, task.program, task.compile_specs)
            works.append(work := _Work(task, graph))
            if self._cache:
                if type(task.backend) not in self._code:
                    self._code[type(task.backend)] = keys.of_code(task.backend)
                work.twins = seen[key := keys.of_graph(graph)]
                seen[key] += 1
        _run_all(self._do, works, self._jobs)
        if self._can_retry:  # Each backend's partitions come in a call of their own.
            self._this_attempt += works
        if blames := [blame for work in works for blame in work.blames]:
            for work in self._this_attempt:
                for graph, outcome in work.outcomes:
                    self._earlier[_identity(work.task.backend, graph)] = outcome
            self._this_attempt = []
            raise Refused(blames)
        return [work.outcomes[0] for work in works]  # type: ignore[misc]

    def finish(self) -> None:
        """End a partitioner's turn."""
        self._this_attempt, self._earlier = [], {}

    def _do(self, work: _Work) -> None:
        backend = work.task.backend

        def attempt(graph: Graph) -> Outcome:
            with _naming(work.task):
                work.outcomes.append((graph, outcome := self._outcome(work, graph)))
            return outcome

        if isinstance(outcome := attempt(work.graph), Accepted):
            return
        if self._can_retry:
            search = Bisection(backend, attempt)
            findings = search.findings(work.graph, outcome)
            if self._earlier and outcome.places:  # It did not name them all the last time.
                findings += search.unnamed(work.graph, outcome)
            for found in findings:
                nodes = _as_tagged([node.fx for node in found.nodes], work.task.program)
                work.blames += feedback.blame(nodes, backend.id, found.reason, found.is_cut)
        if not work.blames:
            raise _cannot_retry(work, outcome, self._can_retry)

    def _outcome(self, work: _Work, graph: Graph) -> Outcome:
        backend = work.task.backend
        if self._earlier and (outcome := self._earlier.get(_identity(backend, graph))):
            return outcome
        if not self._cache:
            return outcomes.call(backend, graph, self._spool)
        options = keys.of_options(backend)
        parts = self._code[type(backend)], options, keys.of_graph(graph), work.twins
        key = hashlib.sha256(repr(parts).encode()).hexdigest()
        if not (outcome := self._cache.get(key, self._spool)):
            outcome = outcomes.call(backend, graph, self._spool)
            if keys.of_options(backend) == options:  # Or a hit would skip that change.
                self._cache.put(key, outcome)
        return outcome


def _identity(backend: Backend, graph: Graph) -> Hashable:
    origins = tuple(feedback.number(node.fx) for node in outcomes.operators(graph))
    return id(backend), keys.of_graph(graph), origins


def _run_all(do: Callable[[_Work], None], works: Sequence[_Work], jobs: int) -> None:
    """Do the works on `jobs` threads. Raise the first failure in order, and cancel what waits."""
    pool = ThreadPoolExecutor(jobs, "etbackend-compile")
    try:
        calls: list[Callable[[], None]] = [functools.partial(do, work) for work in works]
        if jobs > 1:
            calls = [pool.submit(contextvars.copy_context().run, call).result for call in calls]
        for number, call in enumerate(calls, 1):
            _progress.report(f"compiling delegate {number} of {len(calls)}")
            call()
    finally:
        pool.shutdown(cancel_futures=True)


def _as_tagged(nodes: Sequence[fx.Node], program: ExportedProgram) -> Sequence[fx.Node]:
    """For nodes that a backend's own passes have made, return those that they came from."""
    if all(node.graph is program.graph for node in nodes):
        return nodes
    origins = set(map(feedback.number, nodes))
    return [n for n in graphs.operators(program.graph_module) if feedback.number(n) in origins]


def _cannot_retry(work: _Work, refusal: Rejected, under_lower: bool) -> EtBackendError:
    nodes = [node.fx for node in refusal.blamed(work.graph)]
    remedy = "Use etbackend.lower(), which gives the host what a compiler refuses, or refuse"
    return EtBackendError(
        f"{type(work.task.backend).__name__}.compile() refused {work.task.title}, at "
        f"{_sources(nodes)}: {refusal.reason}. {'Refuse' if under_lower else remedy} its "
        "operators in a check, or the partition in partition_fits() or keep()."
    )


@contextlib.contextmanager
def _naming(task: Task) -> Iterator[None]:
    """Say where an exception comes from. It keeps its type, which the caller may be catching."""
    try:
        yield
    except Exception as error:
        nodes = graphs.operators(task.program.graph_module)
        where = (
            f"While {task.backend.id} compiled {task.title}, which has "
            f"{_text.count(len(nodes), 'operator')} from {_sources(nodes)}"
        )
        if type(error) is EtBackendError:
            error.args = (f"{error} ({where}.)",)
        else:
            error.add_note(f"{where}.")
        raise


def _sources(nodes: Sequence[fx.Node]) -> str:
    places = ((graphs.module_path(node), graphs.source_line(node) or node.name) for node in nodes)
    lines = [f"{line} (in {module})" if module else line for module, line in dict.fromkeys(places)]
    if len(lines) > _LINES:
        lines[_LINES - 2 : -1] = [f"{len(lines) - _LINES + 1:,} more lines"]
    return "; ".join(lines)
