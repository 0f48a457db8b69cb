"""Audits a lowered program: is every tensor where it should be?"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from executorch.exir import EdgeProgramManager
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend import _compat, _graphs, _programs, _text
from etbackend._compat import exir
from etbackend._programs import Stored
from etbackend.errors import EtBackendError, Fault, OwnershipError
from etbackend.partitioning import state

Lowered: TypeAlias = EdgeProgramManager | ExportedProgram
_USE_OURS = "Use AutoTagPartitioner, or wrap the partitioner in OwningPartitioner."


def validate(lowered: Lowered, *, strict: bool = False) -> None:
    """Check who owns each tensor of a program that any partitioner lowered.

    Args:
        strict: Also report weights that are passed to other partitioners' delegates at run time,
            and state whose initial value would be left out of the file.

    Raises:
        OwnershipError: With every fault found, in `faults`.
    """
    methods = programs_of(lowered)
    faults = []
    for method, program in methods.items():
        label = method if len(methods) > 1 else None
        faults += [replace(fault, method=label) for fault in _Audit(program).faults(strict)]
    faults += _split_state(methods)
    if faults:
        raise OwnershipError(list(dict.fromkeys(faults)))


def check_own_delegates(program: ExportedProgram) -> None:
    """The check that follows `to_backend`, where other partitioners' work is not ours to judge."""
    if faults := list(dict.fromkeys(_Audit(program, only_ours=True).faults(strict=False))):
        raise OwnershipError(faults)


def programs_of(lowered: object) -> dict[str, ExportedProgram]:
    """Return the methods of a manager, or a lone program as `forward`."""
    if isinstance(lowered, EdgeProgramManager):
        return exir.programs(lowered)
    if isinstance(lowered, ExportedProgram):
        return {"forward": lowered}
    raise EtBackendError(
        f"Expected the result of lower() or to_backend(), not a {type(lowered).__name__}. "
        "Pass the program from before to_executorch()."
    )


def taken_by(delegate: Any) -> str | None:
    """Return the name of the etbackend partitioner that made a delegate, if one did."""
    operators = filter(_graphs.is_operator, delegate.original_module.graph.nodes)
    return next(filter(None, (node.meta.get(_graphs.TAKEN_BY) for node in operators)), None)


class _Audit:
    def __init__(self, program: ExportedProgram, only_ours: bool = False) -> None:
        self.program = program
        self.stored = _programs.stored(program)
        delegates = {c: d for c, d in _graphs.delegates(program.graph_module).items() if d}
        self.number = {call: number for number, call in enumerate(delegates)}
        self.maker = {call: taken_by(delegate) for call, delegate in delegates.items()}
        self.audited = {call for call in delegates if self.maker[call] or not only_ours}
        self.owned = {c: _programs.stored(delegates[c].original_module) for c in delegates}

    def faults(self, strict: bool) -> Iterator[Fault]:
        yield from self.missing()
        for node, entry in self.stored.items():
            if node.op == "get_attr":
                yield from self.unregistered(entry)
            if not entry.is_state and _graphs.HOST_REASON not in node.meta:
                yield from self.passed_in(entry, strict)
            lost = entry.mutated and _graphs.KEEP_INITIAL_VALUE not in node.meta
            if strict and lost and not _programs.is_blank(entry.tensor):
                text = "is state whose initial value to_executorch() would leave out of the file."
                yield _fault("initial-value-lost", entry, f"{text} {_USE_OURS}")
        yield from self.copied_state()
        yield from self.lost_updates()
        everything = (self.stored, *self.owned.values())
        yield from aliased_state([entry for held in everything for entry in held.values()])

    def missing(self) -> Iterator[Fault]:
        absent = [
            _graphs.attribute_name(node)
            for node in _graphs.host_nodes(self.program.graph_module)
            if node.op == "get_attr" and _graphs.attribute(node) is None
        ]
        present = self.program.state_dict.keys() | self.program.constants.keys()
        specs = self.program.graph_signature.input_specs
        absent += [spec.target for spec in specs if spec.target and spec.target not in present]
        for name in absent:
            remedy = "Keep the attribute, or remove its readers, in the pass that dropped it."
            yield Fault("missing", name, f"{name!r} is read, but it does not exist. {remedy}")

    def unregistered(self, entry: Stored) -> Iterator[Fault]:
        path, _, name = str(entry.node.target).rpartition(".")
        assert entry.node.graph.owning_module is not None
        holder = entry.node.graph.owning_module.get_submodule(path)
        registered = name in _compat.own_buffers(holder) or name in _compat.own_parameters(holder)
        if not registered and not all(map(_graphs.is_delegate_call, entry.node.users)):
            text = "is read by the host, but is neither a buffer nor a parameter."
            yield _fault("unregistered", entry, f"{text} Add it with register_buffer().")

    def passed_in(self, entry: Stored, strict: bool) -> Iterator[Fault]:
        node = entry.node
        calls = [user for user in node.users if user in self.audited]
        only = all(map(_graphs.is_delegate_call, node.users))
        is_attribute = node.op == "get_attr"
        if not strict and not (is_attribute and only):
            calls = [call for call in calls if self.maker[call]]
        if not calls:
            return
        numbers = ", ".join(str(self.number[call]) for call in calls)
        readers = f"{'only ' if only else ''}by delegate{'s' if calls[1:] else ''} {numbers}"
        if culprit := node.meta.get(_graphs.MEANT_FOR):
            remedy = f"{culprit}.partition() removed its tag; keep the tags that super() sets."
        elif culprit := self.maker[calls[0]]:
            remedy = f"{culprit}.partition() tagged its reader after super() had assigned the "
            remedy += "tensors; choose operators in supports() instead."
        else:
            remedy = f"The partitioner did not tag it. {_USE_OURS}"
        kind = "unowned-attribute" if is_attribute else "unowned-constant"
        yield _fault(kind, entry, f"is read {readers}, but the host still holds it. {remedy}")

    def copied_state(self) -> Iterator[Fault]:
        holders: dict[str, list[tuple[fx.Node | None, Stored]]] = defaultdict(list)
        for entry in self.stored.values():
            if entry.node.users or entry.mutated:
                holders[entry.name].append((None, entry))
        for call, owned in self.owned.items():
            for entry in {entry.name: entry for entry in owned.values()}.values():
                holders[entry.name].append((call, entry))
        for held in holders.values():
            calls = [call for call, _ in held if call in self.audited]
            if len(held) > 1 and calls and any(entry.mutated for _, entry in held):
                where = [f"delegate {self.number[c]}" if c else "the host" for c, _ in held]
                text = (
                    f"changes from call to call, but {' and '.join(dict.fromkeys(where))} each "
                    "hold a copy, and only one copy is updated. Leave such a buffer untagged."
                )
                yield _fault("state-copied", held[0][1], text)

    def lost_updates(self) -> Iterator[Fault]:
        specs = self.program.graph_signature.output_specs
        for index, source in state.unsafe_results(self.program):
            name = self.stored[source].name if source in self.stored else source.name
            target = specs[index].target
            what = f"{target!r} takes" if target else f"output {index} is"
            text = (
                f"{what} the value of {name!r} with no operator in between, and ExecuTorch would "
                "drop that copy or make it too late. Lower with etbackend.lower(), which adds one."
            )
            yield Fault("update-lost", target or name, text)


def aliased_state(everything: Sequence[Stored]) -> Iterator[Fault]:
    """Yield each mutated tensor that overlaps another one which is in use."""
    by_storage: dict[int, list[Stored]] = defaultdict(list)
    for entry in everything:
        if entry.node.users or entry.mutated:
            by_storage[_compat.storage_id(entry.tensor)].append(entry)
    for entry in (entry for entry in everything if entry.mutated):
        for other in by_storage[_compat.storage_id(entry.tensor)]:
            if other.name != entry.name and state.overlap(entry.tensor, other.tensor):
                text = (
                    f"is mutated and shares memory with {other.name!r}, but the two are "
                    "separate once exported. Keep one tensor, and take the view in forward()."
                )
                yield _fault("state-aliased", entry, text)


def _split_state(methods: Mapping[str, ExportedProgram]) -> Iterator[Fault]:
    """Yield the state that several methods use while a delegate holds a private copy."""
    users: dict[str, dict[str, bool]] = defaultdict(dict)
    private: list[tuple[str, Stored]] = []
    for method, program in methods.items() if len(methods) > 1 else ():
        delegates = filter(None, _graphs.delegates(program.graph_module).values())
        owned = [e for d in delegates for e in _programs.stored(d.original_module).values()]
        private += [(method, entry) for entry in owned]
        for entry in (*owned, *_programs.stored(program).values()):
            users[entry.name][method] = users[entry.name].get(method, False) or entry.mutated
    for method, entry in private:
        if len(users[entry.name]) > 1 and any(users[entry.name].values()):
            others = ", ".join(repr(other) for other in users[entry.name] if other != method)
            text = (
                f"is state shared with {others}, but a delegate holds a copy of its own. Lower the "
                "methods with etbackend.lower(), wrapping other partitioners in OwningPartitioner."
            )
            yield replace(_fault("state-split", entry, text), method=method)


def _fault(kind: str, entry: Stored, text: str) -> Fault:
    return Fault(kind, entry.name, f"{entry.name!r} ({_describe(entry.tensor)}) {text}")


def _describe(tensor: Tensor) -> str:
    return f"{_text.signature(tensor.dtype, tensor.shape)}, {_text.size(tensor.nbytes)}"
