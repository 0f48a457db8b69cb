"""Exports a model's methods, keeping the state that `torch.export` would lose or damage.

`torch.export` runs plain tensors for real: it bakes in what it reads from them, changes them when
the model does, and forgets a rebinding. So each method is exported with copies in their place. If
one of those turns out to be state, the export is repeated with a buffer in its place.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from etbackend import _compat
from etbackend._compat import fakes, pytree
from etbackend._ir import programs, sources, tensors
from etbackend._ir.attributes import attributes, restoring, restoring_arrays
from etbackend.errors import EtBackendError, summary
from etbackend.lowering import advice, later_calls, tracing
from etbackend.lowering.effects import Effects, trace
from etbackend.lowering.request import Request
from etbackend.lowering.stand_ins import StandIns, State, choose, install, outside_inference_mode


@dataclass(frozen=True)
class _Attempt:
    program: ExportedProgram
    stand_ins: StandIns
    effects: Effects


def export(requests: Mapping[str, Request], is_whole: bool) -> dict[str, ExportedProgram]:
    """Unless these methods are the whole file, what they write is kept even if none reads it."""
    state: State = {}
    while True:
        known = len(state)
        try:
            attempts = {name: _attempt(request, state) for name, request in requests.items()}
        except EtBackendError:
            if len(state) == known:
                raise
        if len(state) == known:
            break
    for name, attempt in attempts.items():
        if changes := attempt.effects.lost:
            later_calls.refuse_lost_state(
                requests[name],
                changes,
                [*requests.values()],
                lambda r: _attempt(r, {**state}).program,
            )
    read = {key for attempt in attempts.values() for key in _state_read(attempt)}
    if not is_whole:
        read |= {key for name in requests for key in _for_others(attempts[name], requests[name])}
    return {name: _finish(attempts[name], requests[name].method, read) for name in requests}


def dynamic_shapes_like(vals: Sequence[Any], args: Any, kwargs: Any) -> ShapesCollection:
    """Return the dynamic sizes of an exported program's inputs, for exporting it again."""
    shapes = ShapesCollection()
    for val, example in zip(vals, pytree.tree_leaves((args, kwargs)), strict=True):
        if isinstance(example, Tensor):
            sizes = enumerate(map(fakes.simplified, val.shape))
            shapes[example] = {
                d: Dim.DYNAMIC(max=fakes.stated_maximum(s))
                for d, s in sizes
                if not isinstance(s, int)
            }
    return shapes


def _attempt(request: Request, state: State) -> _Attempt:
    """Export one method. Whether or not that succeeds, add what turns out to be state."""
    model, method = request.model, request.method
    stand_ins, effects = choose(model, state), Effects()
    depth = max(map(len, attributes(model)), default=0)
    try:
        with restoring_arrays(model) as overwritten, restoring(model), torch.no_grad():
            install(model, stand_ins)
            call = model if method == "forward" else getattr(model, method)
            _intercept(model, call, functools.partial(trace, model, stand_ins, state, effects))
            with tracing.room_for(depth):
                program = torch.export.export(model, **_examples(request))
    except EtBackendError:
        raise
    except Exception as error:
        raise EtBackendError(
            f"torch.export cannot trace {type(model).__name__}.{method} ({summary(error)}). "
            + advice.on_export(error, model)
        ) from error
    finally:
        holders = Counter(id(found.value) for found in stand_ins.originals.values())
        for place, found in stand_ins.originals.items():
            copy = stand_ins.copies.get(id(found.value))
            if place in effects.rebound:  # A copy each, since two may start as one tensor.
                source = sources.source_of(found.value)
                source = source if holders[id(found.value)] == 1 else (source, place)
                state[place] = sources.standing_for(source, found.value.detach().clone())
            elif copy is not None and _was_written(copy, found.value):
                state.setdefault(id(found.value), outside_inference_mode(found.value).detach())
    effects.lost.extend(f"writes into the array {found.name!r}" for found in overwritten)
    return _Attempt(program, stand_ins, effects)


def _was_written(copy: Tensor, original: Tensor) -> bool:
    """Whether the model changed `copy`. A write through `.data` or NumPy shows only in bytes."""
    if _compat.version(copy) or type(original) not in (Tensor, nn.Parameter):
        return bool(_compat.version(copy))
    return not (original.is_meta or original.is_quantized or tensors.same_bytes(copy, original))


def _intercept(model: nn.Module, call: Callable[..., Any], around: Callable[..., Any]) -> None:
    """Have export's call of the model go through `around`, and on to `call` as a user's would."""
    own = _compat.call_attributes(model)

    @functools.wraps(model.forward if call is model else call)
    def enter(*args: Any, **kwargs: Any) -> Any:
        with restoring(model):
            del model.forward
            vars(model).update(own)
            return around(functools.partial(call, *args, **kwargs))

    vars(model).update({key: type(value)() for key, value in own.items() if key != "forward"})
    model.forward = enter


def _state_inputs(attempt: _Attempt) -> Iterator[tuple[Hashable, fx.Node, int]]:
    """Yield each place of state, with its placeholder and the id of its initial value."""
    nodes = {spec.target: node for node, spec in programs.inputs(attempt.program).items()}
    for place, buffer in attempt.stand_ins.buffers.items():
        yield place, nodes[buffer], id(attempt.stand_ins.values[buffer])


def _state_read(attempt: _Attempt) -> Iterator[int]:
    for _, node, key in _state_inputs(attempt):
        if not all(_only_overwrites(user, node) for user in node.users):
            yield key


def _for_others(attempt: _Attempt, request: Request) -> Iterator[int]:
    """Yield the state that a later method may read. `forward` may also keep any tensor for show."""
    for place, _, key in _state_inputs(attempt):
        if place not in attempt.effects.misfits or request.method != "forward":
            yield key


def _finish(attempt: _Attempt, method: str, read: set[int]) -> ExportedProgram:
    """Drop the state that no method reads, and give every tensor the user's name for it."""
    program, stand_ins, effects = attempt.program, attempt.stand_ins, attempt.effects
    names: dict[str, str] = {}
    for place, node, key in _state_inputs(attempt):
        name = stand_ins.originals[place].name
        names.setdefault(stand_ins.buffers[place], name)
        if key not in read:
            for write in list(node.users):
                program.graph.erase_node(write)
        elif place in effects.misfits:
            raise EtBackendError(
                f"{method}() rebinds {name!r} {effects.misfits[place]}, but state has a fixed "
                "shape and dtype. Allocate it at its largest size, and write into part of it."
            )
    plain = [a for a in reversed(stand_ins.originals.values()) if a.place not in stand_ins.buffers]
    originals = {id(stand_ins.copies.get(id(found.value))): found for found in plain}
    for target, value in program.constants.items():
        if found := originals.get(id(value)):
            names[target], program.constants[target] = found.name, found.value.detach()
    programs.rename(program, programs.usable_names(program, names))
    program.graph_module.recompile()
    return program


def _examples(request: Request) -> dict[str, Any]:
    """Return the arguments for export, with each example dense and in memory of its own.

    Export would take a tensor that is given twice for one input, and keep an example's strides.
    """
    args, kwargs, shapes = request.args, dict(request.kwargs or {}), request.dynamic_shapes
    if isinstance(shapes, ShapesCollection):  # It goes by the identity of the examples.
        shapes = shapes.dynamic_shapes(request.model, args, kwargs)
    seen: set[int] = set()

    def separate(tensor: Tensor) -> Tensor:
        if not tensors.has_memory(tensor):
            raise EtBackendError(
                f"An example input has the layout {tensor.layout}, and ExecuTorch has only dense "
                "tensors. Pass x.to_dense(), or its indices and its values as two inputs."
            )
        is_dense = tensors.is_dense(tensor)
        dense = outside_inference_mode(tensor) if is_dense else tensors.row_major(tensor)
        repeated = _compat.storage_id(dense) in seen
        seen.add(_compat.storage_id(tensor))
        return dense.clone() if repeated else dense

    args, kwargs = pytree.tree_map_only(Tensor, separate, (args, kwargs))
    return {"args": args, "kwargs": kwargs, "dynamic_shapes": shapes}


def _only_overwrites(user: fx.Node, node: fx.Node) -> bool:
    is_copy = user.target is torch.ops.aten.copy_.default
    return is_copy and user.args[1] is not node and not user.users
