"""Calibration as sequences of calls, each of which starts from the initial state."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import pytree
from etbackend._ir import costs, tensors
from etbackend.errors import EtBackendError, nearest
from etbackend.quantization import samples

_WORK = 120_000  # Operators to run, over all the calls of a trial.
_BYTES = 2**18  # Of weights, that take as long to read as an operator takes to start.
_LEAST_CALLS = 32
_SHAPE = 'Give a list of sequences, each like [("prefill", args), ("decode", args), ...].'


class Call(NamedTuple):
    method: str
    inputs: Sequence[Any]
    """Flattened."""
    is_first: bool
    """Whether it starts a sequence."""


def one_sequence(calls: Iterable[tuple[str, samples.Call]]) -> list[Call]:
    return [Call(name, pytree.tree_leaves(call), not n) for n, (name, call) in enumerate(calls)]


def calls_in(
    calibration: Any, examples: Mapping[str, samples.Call], methods: Mapping[str, ExportedProgram]
) -> list[Call]:
    """Read sequences of `(method, args)`. One sequence alone may stand for a list of it."""
    if isinstance(calibration, str | bytes | Mapping | Tensor) or not samples.can_iterate(
        calibration
    ):
        raise EtBackendError(f"`calibration` is a {type(calibration).__name__}. {_SHAPE}")
    given = list(calibration)
    calls: list[Call] = []
    for number, sequence in enumerate([given] if all(map(_is_a_call, given)) else given):
        is_a_list = samples.can_iterate(sequence) and not isinstance(sequence, Tensor | Mapping)
        steps = list(sequence) if is_a_list else [sequence]
        calls += one_sequence(
            _read(step, f"call {index} of sequence {number}", examples, methods)
            for index, step in enumerate(steps)
        )
    if uncalled := methods.keys() - {call.method for call in calls}:
        raise EtBackendError(
            f"No sequence in `calibration` calls {min(uncalled)!r}, so it would have no scales. "
            f"{_SHAPE} A generator is empty once it has been used."
        )
    return calls


def _is_a_call(step: Any) -> bool:
    return isinstance(step, tuple | list) and len(step) == 2 and isinstance(step[0], str)


def _read(
    step: Any,
    place: str,
    examples: Mapping[str, samples.Call],
    methods: Mapping[str, ExportedProgram],
) -> tuple[str, samples.Call]:
    if not _is_a_call(step):
        raise EtBackendError(f"In `calibration`, {place} does not name its method. {_SHAPE}")
    name, args = step
    if name not in methods:
        raise EtBackendError(
            f"In `calibration`, {place} is of {name!r}, and the methods are {list(methods)}."
            f"{nearest(name, methods)}"
        )
    return name, samples.one_call(args, examples[name], methods[name], f"{place} ({name!r})")


def numbers_by_sequence(calls: Sequence[Call]) -> list[range]:
    starts = [number for number, call in enumerate(calls) if call.is_first]
    return [range(*ends) for ends in itertools.pairwise([*starts, len(calls)])]


def place_of(number: int, calls: Sequence[Call]) -> str:
    every = numbers_by_sequence(calls)
    index, own = next((index, each) for index, each in enumerate(every) if number in each)
    return f"call {number - own.start} of sequence {index}" if every[1:] else f"call {number}"


def held_out(calls: Sequence[Call]) -> list[int]:
    """Return the calls of the last quarter of the sequences that differ, with all their repeats.

    If there is only one, its calls count as sequences.
    """
    digests = [
        (call.method, *(tensors.digest(x) if isinstance(x, Tensor) else x for x in call.inputs))
        for call in calls
    ]
    whole = [tuple(digests[n] for n in each) for each in numbers_by_sequence(calls)]
    keys = [key for key in whole for _ in key] if len(set(whole)) > 1 else digests
    distinct = list(dict.fromkeys(keys))
    last = set(distinct[-max(len(distinct) // 4, 1) :]) if distinct[1:] else set()
    return [number for number, key in enumerate(keys) if key in last]


def thinned(calls: Sequence[Call], nodes: Collection[fx.Node]) -> list[int]:
    """Return the calls to make often, of methods that have these nodes between them.

    If all would take too long, they are the last sequence and the beginnings of some more. A
    beginning goes at least as far as it takes to call each of its methods.
    """
    steps = [node for node in nodes if node.op == "call_function"]
    read = {x for node in steps for x in node.all_input_nodes if x.op != "call_function"}
    sizes = {(x.name, costs.nbytes(x)) for x in read}  # The methods have their weights in common.
    work = len(steps) / len({call.method for call in calls}) + sum(n for _, n in sizes) / _BYTES
    (*others, last), most = numbers_by_sequence(calls), max(int(_WORK / (work + 1)), _LEAST_CALLS)
    if len(calls) <= most:
        return list(range(len(calls)))
    beginnings = []
    for each in others:
        firsts = {calls[number].method: number for number in reversed(each)}
        beginnings.append(range(each.start, max(firsts.values()) + 1))
    room = max(most - len(last), most // 2)
    count = room * len(beginnings) // max(sum(map(len, beginnings)), 1)
    chosen = set(evenly(range(len(others)), max(count, 1)))
    for method in {call.method for call in calls} - {calls[number].method for number in last}:
        has_it = (any(calls[number].method == method for number in each) for each in beginnings)
        chosen.add(list(has_it).index(True))
    more = (room - sum(len(beginnings[index]) for index in chosen)) // max(len(chosen), 1)
    kept = [others[i][: len(beginnings[i]) + max(more, 0)] for i in sorted(chosen)]
    return list(itertools.chain(*kept, last))


def evenly(numbers: Sequence[int], most: int) -> list[int]:
    count = min(len(numbers), most)
    return [numbers[index * len(numbers) // count] for index in range(count)]


def evenly_by_method(calls: Sequence[Call], numbers: Sequence[int], most: int) -> list[int]:
    """Return up to so many of the calls of each method."""
    methods = dict.fromkeys(calls[number].method for number in numbers)
    own = ([number for number in numbers if calls[number].method == each] for each in methods)
    return sorted(number for each in own for number in evenly(each, most))
