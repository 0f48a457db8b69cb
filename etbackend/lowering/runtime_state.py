"""Moves the state that methods share from the host to the runtime of the delegates that use it.

Nothing in a `.pte` can make a default `Module` give two methods the same memory. The delegates were
compiled with such a buffer as an input and its new value as an output, and their blobs stay so.
ExecuTorch stops passing the two, and `native_sdk/etbackend/shared_state.h` adds them to each call.
"""

import hashlib
import struct
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)

from etbackend._compat import exir
from etbackend._ir import graphs, meta, programs, tensors
from etbackend.backend.base import Backend
from etbackend.backend.device import SHARED_STATE
from etbackend.backend.weights import WeightStore, key_for
from etbackend.passes.runner import Method, Pass
from etbackend.passes.state import Use, buffers
from etbackend.serialization.format import DTYPE_CODES, MAX_RANK

_SPEC = struct.Struct(f"<32s32s5i{MAX_RANK}i")


def hand_over(backends: Collection[Backend]) -> Pass:
    """Return the pass, for the backends whose runtimes keep such state."""

    def keep_state_in_the_runtime(methods: Sequence[Method]) -> None:
        shared = [uses for uses in buffers(methods) if uses[1:]]
        by_call: dict[Any, list[Use]] = defaultdict(list)
        for use in _movable(shared, backends):
            by_call[_call(use)].append(use)
        for call, moved in by_call.items():
            _move(call, moved)

    return Pass(keep_state_in_the_runtime.__name__, keep_state_in_the_runtime, dialect="EDGE")


def _movable(shared: Collection[list[Use]], backends: Collection[Backend]) -> list[Use]:
    """A buffer has one keeper in all the methods."""

    def keeper(use: Use) -> str | None:
        backend = (call := _call(use)) and exir.delegate_info(_delegate(call))
        return next((each.id for each in backends if each is backend), None)

    found = [uses for uses in shared if keeper(uses[0]) and len(set(map(keeper, uses))) == 1]
    updates = {use.update for uses in found for use in uses}

    def keeps_a_result(use: Use) -> bool:
        """A delegate with none is dead code to ExecuTorch."""
        return bool((call := _call(use)) and not updates.issuperset(call.users))

    return [use for uses in found if all(map(keeps_a_result, uses)) for use in uses]


def _call(use: Use) -> fx.Node | None:
    """Return the one delegate that reads and writes a buffer, if nothing else sees its values."""
    node, update = use.entry.node, use.update
    calls = {*node.users, *([graphs.producer(update)] if update else [])}
    is_seen = update and (len(update.users) > 1 or graphs.results(node.graph).count(update) > 1)
    if len(calls) != 1 or is_seen or not graphs.is_delegate_call(call := calls.pop()):
        return None
    vals = [each.meta["val"] for each in (node, update) if each]
    is_plain = all(val.is_contiguous() and 0 < val.numel() < 2**31 for val in vals)
    return call if is_plain and call.args.count(node) <= 1 else None


def _delegate(call: fx.Node) -> Any:
    return graphs.attribute(call.all_input_nodes[0])


def _move(call: fx.Node, uses: Sequence[Use]) -> None:
    delegate, given, weights = _delegate(call), call.args[1:], WeightStore()
    inner = delegate.original_module
    inputs, outputs = programs.user_inputs(inner), programs.user_outputs(inner)
    read = {u.entry: given.index(u.entry.node) for u in uses if u.entry.node.users}
    written: dict[Any, Any] = {u.entry: u.update.args[1] for u in uses if u.update}
    for entry in (use.entry for use in uses):
        output = len(inputs) + written[entry] if entry in written else -1
        places = read.get(entry, -1), output, len(inputs) + len(outputs)
        delegate.compile_specs.append(_spec(entry, places, weights))
        _store_inside(inner, entry, inputs[read[entry]] if entry in read else None)
    _update_inside(inner, {entry.name: index for entry, index in written.items()})
    programs.restore_invariants(inner)
    exir.restate_delegate(delegate, weights.output())
    _stop_passing(uses[0].program, call, uses)


def _spec(entry: programs.Stored, places: tuple[int, ...], weights: WeightStore) -> CompileSpec:
    name, shape = key_for(hashlib.sha256(entry.name.encode()).digest()), entry.tensor.shape
    initial = weights.add(_pattern(entry.tensor), alignment=16)
    form = DTYPE_CODES[entry.tensor.dtype], len(shape), *shape, *[0] * (MAX_RANK - len(shape))
    return CompileSpec(SHARED_STATE, _SPEC.pack(name.encode(), initial.encode(), *places, *form))


def _pattern(initial: Tensor) -> Tensor:
    """The runtime repeats it, so an empty cache takes one element."""
    first = initial.detach().flatten()[:1]
    return first if tensors.same_bytes(first.expand(initial.numel()), initial) else initial


def _store_inside(inner: ExportedProgram, entry: programs.Stored, given: fx.Node | None) -> None:
    """Make it a buffer of the program that stands for the delegate in PyTorch."""
    spec = InputSpec(InputKind.BUFFER, TensorArgument(""), entry.name, persistent=False)
    node = programs.add_input(inner, entry.name, spec, next(iter(inner.graph.nodes)))
    node.meta |= {"val": entry.node.meta["val"], meta.IN_THE_RUNTIME: True}
    inner.constants[entry.name] = entry.tensor.detach().clone()
    if given:
        given.replace_all_uses_with(node)
        programs.remove_input(inner, given)


def _update_inside(inner: ExportedProgram, written: dict[str, int]) -> None:
    """Turn some of its user's outputs, by their places among those, into updates."""
    outputs = programs.outputs(inner)
    own = [pair for pair in outputs if pair[0].kind not in programs.RETURNED]
    returned = outputs[len(own) :]
    for name, index in written.items():
        spec, node = returned[index]
        own.append((OutputSpec(OutputKind.BUFFER_MUTATION, spec.arg, name), node))
    kept = [pair for index, pair in enumerate(returned) if index not in written.values()]
    programs.set_outputs(inner, own + kept)


def _stop_passing(program: ExportedProgram, call: fx.Node, uses: Sequence[Use]) -> None:
    updates = [use.update for use in uses if use.update]
    programs.set_outputs(program, [x for x in programs.outputs(program) if x[1] not in updates])
    gone = {update.args[1] for update in updates}
    kept = [index for index in range(len(call.meta["val"])) if index not in gone]
    for item in list(call.users):
        if item in updates:
            program.graph.erase_node(item)
        else:
            item.update_arg(1, kept.index(item.args[1]))  # type: ignore[arg-type]
    call.meta["val"] = [call.meta["val"][index] for index in kept]
    passed = [use.entry.node for use in uses]
    call.args = tuple(arg for arg in call.args if arg not in passed)
    programs.drop_unread_tensors(program)
