"""`lower()`: from a model to a lowered, validated program."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch import nn
from torch.export import ExportedProgram

from etbackend import _progress, constraints
from etbackend._compat import exir
from etbackend._files import StrPath
from etbackend.compiling import Compiler
from etbackend.errors import EtBackendError
from etbackend.lowering import capture, records, rehearsal, runtime_state, tracing
from etbackend.lowering.delegating import Probing, delegate
from etbackend.lowering.manager import LoweredProgram
from etbackend.partitioning.partitioner import backend_of, state_keeper_of, with_legalize
from etbackend.passes import stages
from etbackend.passes.author_passes import author_passes
from etbackend.passes.runner import Method, run
from etbackend.validation import validate

Model = nn.Module | ExportedProgram | Callable[..., Any]
Partitioners: TypeAlias = Partitioner | Sequence[Partitioner] | None


@tracing.exclusively()
def lower(
    model: Model | Mapping[str, Model],
    args: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    partitioner: Partitioners | Mapping[str, Partitioners] = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    passes: Sequence[Callable[..., Any]] | Mapping[str, Sequence[Callable[..., Any]]] = (),
    legalize: bool | None = None,
    fold_constants: bool = True,
    cache: StrPath | None = None,
    jobs: int = 1,
    constant_methods: Mapping[str, Any] | None = None,
    generate_etrecord: bool = False,
) -> EdgeProgramManager:
    """Repair, export, lower and validate a model. The model is not changed.

    For several methods, give a dict keyed by method name as `model`, or as `args` to name methods
    of one module. The inputs, `partitioner` and `passes` may then be such dicts too.

    Args:
        model: A module, a bound method of one, or an `ExportedProgram`.
        args: Example positional inputs. An `ExportedProgram` needs none.
        partitioner: One partitioner, or a list to apply in order. None delegates nothing.
        kwargs: Example keyword inputs.
        dynamic_shapes: As for `torch.export.export`.
        passes: ExecuTorch passes to run on the edge program, before partitioning.
        legalize: Rewrite the operators that a partitioner refuses into ones that it takes. This
            works for any partitioner. By default, it is done for those that ask for it.
        fold_constants: Compute ahead of time what depends on the weights alone.
        cache: A folder in which to keep what each `Backend` compiles, and to look for it first.
            Each needs a `cache_key`.
        jobs: How many partitions to compile at once, each on a thread.
        constant_methods: Further methods that return these values, as for `to_edge`.
        generate_etrecord: Keep an ETRecord, which `to_executorch().get_etrecord()` then returns.
    """
    compiler = Compiler(cache, jobs, can_retry=True)
    with _progress.showing("etbackend.lower"):
        _progress.report("exporting")
        models, pick = capture.by_method(model, args)
        constants = records.checked_constants(constant_methods, models)
        chains = {name: _partitioners(pick(partitioner, name), legalize) for name in models}
        if legalize and not any(chains.values()):
            raise EtBackendError("legalize=True needs a partitioner. Pass one as `partitioner=`.")
        for each in itertools.chain(*chains.values()):
            if backend := backend_of(each):
                compiler.check(backend)
        examples = {
            name: [pick(v, name) for v in (args, kwargs, dynamic_shapes)] for name in models
        }
        programs = capture.capture(models, examples)
        methods = [
            Method(programs.pop(name), name, chains[name], fold_constants=fold_constants)
            for name in models
        ]
        run(stages.AFTER_EXPORT + stages.BEFORE_DECOMPOSITION + stages.TO_EDGE, methods)
        record = records.etrecord(methods) if generate_etrecord else None
        # A decomposition can assume more than export did, such as the length of an LSTM's input.
        assumed = {m.name: constraints.of(m.program, examples[m.name][2], m.aten) for m in methods}
        for method in methods:
            if own := pick(passes, method.name):
                run([author_passes(own)], [method])
        run(stages.ON_EDGE + stages.WHOLE_FILE, methods)

        def finish(methods: Sequence[Method], probing: Probing) -> LoweredProgram:
            edge = {method.name: method.program for method in methods}
            manager = EdgeProgramManager(edge, constants, exir.unchecked())
            exir.set_etrecord(manager, record)
            manager = delegate(manager, methods, compiler, probing)
            validate(manager)
            keepers = filter(None, map(state_keeper_of, itertools.chain(*chains.values())))
            sharing = [runtime_state.hand_over(list(keepers))]
            run([*stages.AFTER_LOWERING, *sharing, *stages.KEEP_OLD_VALUES], methods)
            exir.collect_named_data(manager)
            return LoweredProgram.of(manager, assumed)

        if legalize and any(None in method.targets for method in methods):
            return rehearsal.if_it_works(finish, methods)
        return finish(methods, Probing.NONE)


def _partitioners(given: Any, legalize: bool | None) -> list[Partitioner]:
    if not isinstance(legalize, bool | None):
        raise EtBackendError(f"legalize must be True, False or None, not {legalize!r}.")
    if given is None:
        return []
    chain = list(given) if isinstance(given, list | tuple) else [given]
    for item in chain:
        if not isinstance(item, Partitioner):
            raise EtBackendError(
                f"{item!r} is not a partitioner. Pass an instance, such as XnnpackPartitioner() or "
                "AutoTagPartitioner(MyBackend())."
            )
    return chain if legalize is None else [with_legalize(each, legalize) for each in chain]
