"""`lower()`: from a model to a lowered, validated program."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from executorch.exir import EdgeProgramManager, to_edge
from executorch.exir.backend.partitioner import Partitioner
from torch import Tensor, nn
from torch.export import ExportedProgram

from etbackend import _compat, _graphs, _programs, _progress
from etbackend._compat import OpOverload, exir
from etbackend.backend.operators import can_stay_whole
from etbackend.errors import EtBackendError, summary
from etbackend.lowering import exporting, folding, quantized, repairs, sharing
from etbackend.lowering.manager import LoweredProgram
from etbackend.partitioning import aten, finishing, ownership, state, support, validate
from etbackend.partitioning.decomposition import Decomposer

Model = nn.Module | ExportedProgram | Callable[..., Any]
Partitioners: TypeAlias = Partitioner | Sequence[Partitioner] | None


@_compat.discarding_generated_code()
def lower(
    model: Model | Mapping[str, Model],
    args: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    partitioner: Partitioners | Mapping[str, Partitioners] = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    passes: Sequence[Callable[..., Any]] | Mapping[str, Sequence[Callable[..., Any]]] = (),
) -> EdgeProgramManager:
    """Repair, export, lower and validate a model. The model is not changed.

    For several methods, give a dict keyed by method name as `model`, or as `args` to name methods
    of one module. Any other argument may then be such a dict too.

    Args:
        model: A module, a bound method of one, or an `ExportedProgram`.
        args: Example positional inputs. An `ExportedProgram` needs none.
        partitioner: One partitioner, or a list to apply in order. None delegates nothing.
        kwargs: Example keyword inputs.
        dynamic_shapes: As for `torch.export.export`.
        passes: ExecuTorch passes to run on the edge program, before partitioning.
    """
    with _progress.showing("etbackend.lower"), exir.quiet():
        _progress.report("exporting")
        models, several = _models(model, args)

        def pick(value: Any, method: str) -> Any:
            keyed = several and isinstance(value, Mapping) and not models.keys().isdisjoint(value)
            return value.get(method) if keyed else value

        chains = {name: _partitioners(pick(partitioner, name)) for name in models}
        inputs = {name: [pick(v, name) for v in (args, kwargs, dynamic_shapes)] for name in models}
        programs = _export(models, inputs)
        _progress.report("converting to the edge dialect")
        programs = {name: _to_edge(program, chains[name]) for name, program in programs.items()}
        _progress.report("folding constants")
        for name, program in programs.items():
            if own := pick(passes, name):
                programs[name] = exir.transform(program, *own)
        whole = _rewrite(programs, chains)
        _progress.report("partitioning")
        manager = _delegate(programs, chains)
        _progress.report("validating")
        for name, program in exir.programs(manager).items():
            finishing.fall_back(program, whole[name])
            _programs.drop_unread(program)
            state.keep_initial_values(program)
            quantized.load_host_kernels(program)
            del program.graph_module.meta[_graphs.UNDER_LOWER]
        validate(manager)
        return LoweredProgram.of(manager)


def _models(model: Any, args: Any) -> tuple[dict[str, Any], bool]:
    """Return what to export for each method, and whether the caller named the methods."""
    if isinstance(model, Mapping):
        models = dict(model)
    elif isinstance(args, Mapping):
        models = {name: getattr(model, name, None) for name in args}
        if missing := [name for name, method in models.items() if not callable(method)]:
            raise EtBackendError(
                f"A dict as `args` names methods, and {type(model).__name__} has none called "
                f"{missing[0]!r}. Give keyword inputs as `kwargs`."
            )
    else:
        return {"forward": model}, False
    if not models or not all(isinstance(name, str) for name in models):
        raise EtBackendError("Give at least one method, under a name that is a string.")
    return models, True


def _partitioners(given: Any) -> list[Partitioner]:
    chain = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for item in chain:
        if not isinstance(item, Partitioner):
            raise EtBackendError(
                f"{item!r} is not a partitioner. Pass one such as AutoTagPartitioner(MyBackend())."
            )
    return chain


def _export(models: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, ExportedProgram]:
    requests, programs = {}, {}
    repaired = functools.cache(repairs.repair_module)  # Methods of one module must stay so.
    for name, model in models.items():
        args, kwargs, dynamic_shapes = inputs[name]
        if isinstance(model, ExportedProgram):
            if (
                model.dialect == "EDGE"
                or dynamic_shapes is not None
                or isinstance(args, Partitioner)
            ):
                raise EtBackendError(
                    "Give an ExportedProgram as torch.export made it, with its dynamic shapes "
                    "already set: lower(program, partitioner=...)."
                )
            if request := repairs.repair_program(model):
                requests[name] = request
            else:
                programs[name] = _programs.copy_program(model)
            continue
        module, method = model, "forward"
        if inspect.ismethod(model):
            module, method = model.__self__, model.__name__
        if not isinstance(module, nn.Module):
            raise EtBackendError(
                f"Cannot lower a {type(model).__name__}. Give an nn.Module or an ExportedProgram."
            )
        if not isinstance(args, tuple | list) and not (args is None and kwargs):
            hint = "(x,) rather than x" if isinstance(args, Tensor) else "lower(model, (x,), ...)"
            raise EtBackendError(f"{name!r} needs a tuple of example inputs: write {hint}.")
        module = repaired(module)
        requests[name] = exporting.Request(
            module, method, tuple(args or ()), kwargs, dynamic_shapes
        )
    programs.update(exporting.export(requests))
    programs = {name: programs[name] for name in models}
    for program in programs.values():
        support.refuse_what_cannot_run(program.graph_module)
        repairs.name_ties(program)
        sharing.separate_updates(program)
    if len(programs) > 1:
        sharing.unify_names(programs)
    sharing.refuse_aliased_state(programs.values())
    return programs


def _kept_whole(program: ExportedProgram, partitioner: Partitioner) -> tuple[list[OpOverload], Any]:
    ops, is_taken = partitioner.ops_to_not_decompose(program)
    return list(filter(can_stay_whole, ops)), is_taken or (lambda node: True)


def _to_edge(program: ExportedProgram, chain: Sequence[Partitioner]) -> ExportedProgram:
    program.graph_module.meta[_graphs.UNDER_LOWER] = True
    aten.make_convertible(program)
    for partitioner in chain:
        program = partitioner.transform_for_pre_decomposition(program)
    whole = [op for partitioner in chain for op in _kept_whole(program, partitioner)[0]]
    with _rewording("convert the model to its edge dialect"):
        return to_edge(program, compile_config=exir.unchecked(whole)).exported_program()


def _rewrite(
    programs: Mapping[str, ExportedProgram], chains: Mapping[str, Sequence[Partitioner]]
) -> dict[str, set[OpOverload]]:
    """Make the edits that a partitioner may not, and return the operators kept whole."""
    for program in programs.values():
        program.graph_module.meta[_graphs.UNDER_LOWER] = True
        _programs.lift_attributes(program)
        ownership.register_strays(program)
    sharing.mark_shared_state(programs)
    _fold(programs.values())

    whole: dict[str, set[OpOverload]] = {}
    decomposer, refused = Decomposer(), []
    for name, program in programs.items():
        _programs.lift_attributes(program)
        wishes = [_kept_whole(program, partitioner) for partitioner in chains[name]]
        whole[name] = {op for ops, _ in wishes for op in ops}
        nodes = [
            node
            for node in filter(_graphs.is_operator, _graphs.host_nodes(program.graph_module))
            if (op := exir.unwrap(node.target)) in whole[name]
            and not any(op in ops and is_taken(node) for ops, is_taken in wishes)
        ]
        decomposer.replace(program, nodes)  # So that a backend can still take some of the parts.
        refused += nodes
    if refused:
        _fold(programs.values())

    for program in programs.values():
        _programs.lift_attributes(program)
        quantized.attach_to_neighbours(program)
        sharing.copy_unsafe_results(program)
        _programs.drop_unread(program)
        operators = filter(_graphs.is_operator, _graphs.host_nodes(program.graph_module))
        targets = {exir.unwrap(node.target) for node in operators}
        with _rewording("verify the edge program"):
            # A backend may take operators that are not core ATen, so their absence is not checked.
            exir.verify(program, allowed=(op for op in targets if isinstance(op, OpOverload)))
    return whole


def _fold(programs: Collection[ExportedProgram]) -> None:
    """Folding makes constants to move into branches, where there may be more to fold."""
    folding.fold(programs)
    while sum(map(sharing.move_into_branches, programs)):
        folding.fold(programs)


def _delegate(
    programs: Mapping[str, ExportedProgram], chains: Mapping[str, Sequence[Partitioner]]
) -> EdgeProgramManager:
    manager = EdgeProgramManager(dict(programs), compile_config=exir.unchecked())
    for step in range(max(map(len, chains.values()))):
        current = {name: chain[step] for name, chain in chains.items() if step < len(chain)}
        for name in current:
            sharing.split_uncopyable(manager.exported_program(name))
        try:
            manager = manager.to_backend(current)
        finally:
            exir.release_graphs()
    return manager


@contextlib.contextmanager
def _rewording(doing: str) -> Iterator[None]:
    try:
        yield
    except EtBackendError:
        raise
    except Exception as error:
        remedy = "Rewrite that part of the model; the cause above has the details."
        if "is mutated in the forward method" in str(error):
            remedy = "Make that tensor a buffer or an attribute, and give lower() the module."
        raise EtBackendError(f"ExecuTorch cannot {doing} ({summary(error)}). {remedy}") from error
