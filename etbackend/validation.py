"""Audits a lowered program: is every tensor where it should be?"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from executorch.exir import EdgeProgramManager
from torch import fx
from torch.export import ExportedProgram

from etbackend import _compat, _text
from etbackend._compat import exir
from etbackend._ir import graphs, meta, mutation, programs, tensors
from etbackend._ir.programs import Stored
from etbackend.errors import EtBackendError, Fault, OwnershipError, require_method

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
    methods = methods_of(lowered)
    faults = []
    for method, program in methods.items():
        label = method if len(methods) > 1 else None
        faults += [replace(fault, method=label) for fault in _Audit(program).faults(strict)]
    refuse([*faults, *_split_between(methods)])


def check_own_delegates(program: ExportedProgram) -> None:
    """The check that follows `to_backend`, where other partitioners' work is not ours to judge."""
    refuse(_Audit(program, only_ours=True).faults(strict=False))


def refuse(faults: Iterable[Fault]) -> None:
    if distinct := list(dict.fromkeys(faults)):
        raise OwnershipError(distinct)


def methods_of(lowered: object) -> dict[str, ExportedProgram]:
    """Return the methods of a manager, or a lone program as `forward`."""
    if isinstance(lowered, EdgeProgramManager):
        return exir.methods(lowered)
    if isinstance(lowered, ExportedProgram):
        return {"forward": lowered}
    raise EtBackendError(
        f"Expected the result of lower() or to_backend(), not a {type(lowered).__name__}. "
        "Pass the program from before to_executorch()."
    )


def method_of(lowered: object, name: str) -> ExportedProgram:
    """Return one method of a manager or of a dict. A lone program answers to any name."""
    if isinstance(lowered, ExportedProgram):
        return lowered
    methods = lowered if isinstance(lowered, dict) else methods_of(lowered)
    require_method(name, methods)
    return methods_of(methods[name])["forward"]


def _taken_by(delegate: Any) -> str | None:
    """Return the name of the etbackend partitioner that made a delegate, if one did."""
    operators = graphs.operators(delegate.original_module.graph_module)
    return next((n.meta[meta.UNIT].partitioner for n in operators if meta.UNIT in n.meta), None)


class _Audit:
    def __init__(self, program: ExportedProgram, only_ours: bool = False) -> None:
        self.program = program
        self.stored = programs.stored(program)
        delegates = {c: d for c, d in graphs.delegates(program.graph_module).items() if d}
        self.number = {call: number for number, call in enumerate(delegates)}
        self.maker = {call: _taken_by(delegate) for call, delegate in delegates.items()}
        self.audited = {call for call in delegates if self.maker[call] or not only_ours}
        self.owned = {c: programs.stored(delegates[c].original_module) for c in delegates}

    def faults(self, strict: bool) -> Iterator[Fault]:
        yield from self.missing()
        for node, entry in self.stored.items():
            if node.op == "get_attr":
                yield from self.unregistered(entry)
            if not entry.is_state and not meta.owner(node).reason:
                yield from self.passed_in(entry, strict)
            lost = entry.mutated and meta.KEEP_INITIAL_VALUE not in node.meta
            if strict and lost and not tensors.is_blank(entry.tensor):
                text = "is state whose initial value to_executorch() would leave out of the file."
                yield _fault("initial-value-lost", entry, f"{text} {_USE_OURS}")
        yield from self.copied_state()
        yield from self.lost_updates()
        everything = (self.stored, *self.owned.values())
        yield from aliased_state([entry for held in everything for entry in held.values()])

    def missing(self) -> Iterator[Fault]:
        absent = [
            graphs.attribute_name(node)
            for node in graphs.host_nodes(self.program.graph_module)
            if node.op == "get_attr" and graphs.attribute(node) is None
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
        registered = any(name in table for table in _compat.module_tables(holder))
        if not registered and not all(map(graphs.is_delegate_call, entry.node.users)):
            text = "is read by the host, but is neither a buffer nor a parameter."
            yield _fault("unregistered", entry, f"{text} Add it with register_buffer().")

    def passed_in(self, entry: Stored, strict: bool) -> Iterator[Fault]:
        node = entry.node
        calls = [user for user in node.users if user in self.audited]
        only = all(map(graphs.is_delegate_call, node.users))
        is_attribute = node.op == "get_attr"
        if not strict and not (is_attribute and only):
            calls = [call for call in calls if self.maker[call]]
        if not calls:
            return
        numbers = ", ".join(str(self.number[call]) for call in calls)
        readers = f"{'only ' if only else ''}by delegate{'s' if calls[1:] else ''} {numbers}"
        if meta.owner(node).tag:
            culprit = meta.owner(node).partitioner
            remedy = f"{culprit}.partition() removed its tag; keep the tags that super() sets."
        elif maker := self.maker[calls[0]]:
            remedy = f"{maker}.partition() tagged its reader after super() had assigned the "
            remedy += "tensors; choose operators in supports() instead."
        else:
            remedy = f"The partitioner did not tag it. {_USE_OURS}"
        kind = "unowned-attribute" if is_attribute else "unowned-constant"
        yield _fault(kind, entry, f"is read {readers}, but the host still holds it. {remedy}")

    def copied_state(self) -> Iterator[Fault]:
        holders: dict[str, list[tuple[fx.Node | None, Stored]]] = defaultdict(list)
        for entry in self.stored.values():
            if entry.is_used:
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
        for index, source in mutation.unsafe_results(self.program):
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
        if entry.is_used:
            by_storage[_compat.storage_id(entry.tensor)].append(entry)
    for entry in (entry for entry in everything if entry.mutated):
        for other in by_storage[_compat.storage_id(entry.tensor)]:
            if other.name != entry.name and tensors.overlap(entry.tensor, other.tensor):
                text = (
                    f"is mutated and shares memory with {other.name!r}, but the two are "
                    "separate once exported. Keep one tensor, and take the view in forward()."
                )
                yield _fault("state-aliased", entry, text)


def _split_between(methods: Mapping[str, ExportedProgram]) -> Iterator[Fault]:
    owned: dict[str, list[Stored]] = {}
    used, changed = {}, {}
    for method, program in methods.items():
        delegates = filter(None, graphs.delegates(program.graph_module).values())
        owned[method] = [e for d in delegates for e in programs.stored(d.original_module).values()]
        entries = [*owned[method], *programs.stored(program).values()]
        used[method] = {entry.name for entry in entries}
        changed[method] = {entry.name for entry in entries if entry.mutated}
    return split_state(owned, mutation.shared_state(used, changed))


def split_state(owned: Mapping[str, list[Stored]], shared: Mapping[str, str]) -> Iterator[Fault]:
    """Yield the `shared` state of which a method's delegates hold a private copy."""
    for method, entries in owned.items():
        private = (entry for entry in entries if meta.IN_THE_RUNTIME not in entry.node.meta)
        for name in (entry.name for entry in private if entry.name in shared):
            text = (
                f"a delegate holds its own copy of state that the methods share: {shared[name]!r} "
                f"changes {name!r}. Lower the methods together with etbackend.lower(), wrapping "
                "other partitioners in OwningPartitioner."
            )
            yield Fault("state-split", name, text, method)


def _fault(kind: str, entry: Stored, text: str) -> Fault:
    tensor = entry.tensor
    about = f"{tensors.kind(tensor)}, {_text.size(tensor.nbytes)}"
    return Fault(kind, entry.name, f"{entry.name!r} ({about}) {text}")
