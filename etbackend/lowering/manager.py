"""The `EdgeProgramManager` that `lower()` returns."""

import copy
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportedProgram

from etbackend import _progress, constraints, edges
from etbackend._compat import exir
from etbackend._ir import graphs, meta, programs
from etbackend.backend.device import PROGRAM_KEY
from etbackend.errors import EtBackendError, summary, warn
from etbackend.lowering import advice, tracing
from etbackend.passes import refusing, stages
from etbackend.passes.runner import Method, run


class LoweredProgram(EdgeProgramManager):
    """A manager whose methods share their state, and which `to_executorch` leaves usable."""

    assumed: Mapping[str, constraints.Constraints | None]
    """What export assumed of each method's inputs. Later tracing blurs it."""

    @classmethod
    def of(cls, manager: EdgeProgramManager, assumed: Mapping[str, Any]) -> "LoweredProgram":
        result = copy.copy(manager)
        result.__class__, result.assumed = cls, assumed
        return result

    @tracing.exclusively()
    def transform(self, *args: Any, **kwargs: Any) -> "LoweredProgram":
        self._refuse_changed_weights()
        return self.of(super().transform(*args, **kwargs), self.assumed)

    @tracing.exclusively()
    def to_backend(self, *args: Any, **kwargs: Any) -> "LoweredProgram":
        self._refuse_changed_weights()
        return self.of(super().to_backend(*args, **kwargs), self.assumed)

    def _refuse_changed_weights(self) -> None:
        for program in exir.methods(self).values():
            refusing.refuse_changed_weights(program)

    def to_executorch(
        self, config: ExecutorchBackendConfig | None = None, *, shared_arenas: bool = False
    ) -> ExecutorchProgramManager:
        with tracing.exclusively():
            return serialize(finished_copy(self, config), config, shared_arenas)


def assumed_by(edge: object, methods: Iterable[Method]) -> Mapping[str, Any]:
    """Return the constraints that a `LoweredProgram` has kept, or else those of the methods now."""
    return getattr(edge, "assumed", None) or {m.name: constraints.of(m.program) for m in methods}


def copy_manager(manager: EdgeProgramManager) -> EdgeProgramManager:
    copies = {name: programs.copy_program(p) for name, p in exir.methods(manager).items()}
    return exir.with_methods(manager, copies)


def finished_copy(
    manager: EdgeProgramManager, config: ExecutorchBackendConfig | None
) -> EdgeProgramManager:
    """Return a copy to serialize. Any partitioner may have made it, or changed it since `lower`."""
    manager = copy_manager(manager)
    methods = [Method(program, name) for name, program in exir.methods(manager).items()]
    if stated := {name: each for name, each in assumed_by(manager, methods).items() if each}:
        _refuse_unbounded(stated)
        exir.add_named_data(manager, constraints.KEY, json.dumps(stated).encode())
    for method in methods:
        exir.add_constant_methods(manager, edges.as_constants(method.name, method.program))
    held = programs.with_delegated(*(method.program for method in methods))
    if any(meta.IN_THE_RUNTIME in entry.node.meta for entry in held):
        exir.add_named_data(manager, PROGRAM_KEY, b"\0")
    run(stages.AFTER_LOWERING + stages.BEFORE_SAVING + stages.FOR_THE_HOST, methods)
    if config and config.external_constants:
        run(stages.STORE_VIEWS, methods)
    return manager


def serialize(
    manager: EdgeProgramManager, config: ExecutorchBackendConfig | None, shared_arenas: bool
) -> ExecutorchProgramManager:
    """Run ExecuTorch's `to_executorch`, which rewrites the programs of `manager` in place."""
    config, methods = config or ExecutorchBackendConfig(), exir.methods(manager)
    if not shared_arenas:
        _refuse_shared_state(methods.values())
    if len(methods) > 1 and any(map(programs.updates, methods.values())):
        config = dataclasses.replace(config, memory_planning_pass=_sharing_state(config))
    alignment = math.lcm(config.segment_alignment, *_alignments(methods.values()))
    config = dataclasses.replace(config, segment_alignment=alignment)
    missing = advice.on_missing_kernels(methods)
    _progress.report("planning memory")
    try:
        final = EdgeProgramManager.to_executorch(manager, config)
    except EtBackendError:
        raise
    except Exception as error:
        fatal = [text for op, text in missing.items() if not exir.kernel_name(op)]
        remedy = " ".join(fatal) or "Avoid that in the model. explain() lists the host's operators."
        raise EtBackendError(
            f"ExecuTorch cannot serialize this program ({summary(error)}). {remedy}"
        ) from error
    finally:
        exir.release_graphs()
    called = exir.emitted_kernels(final)  # A pass of the config may have replaced an operator.
    for op, text in missing.items():
        if exir.kernel_name(op) in called:
            warn(text)
    return final


def _refuse_unbounded(stated: Mapping[str, constraints.Constraints]) -> None:
    for method, each in stated.items():
        if where := constraints.unbounded(each):
            raise EtBackendError(
                f"The size of {where} of {method!r} is dynamic and has no maximum, so ExecuTorch "
                "would refuse anything larger than the example. Give it one in dynamic_shapes, "
                'as Dim("n", max=512) or Dim.AUTO(max=512).'
            )


def _refuse_shared_state(methods: Iterable[ExportedProgram]) -> None:
    """Nothing in a `.pte` can make `Module` give two methods the same memory."""
    held = [entry for program in methods for entry in programs.stored(program).values()]
    if names := [entry.name for entry in held if meta.SHARED_STATE in entry.node.meta]:
        raise EtBackendError(
            f"The methods share state on the host, such as {min(names)!r}, but a default "
            "ExecuTorch Module, as on Android and iOS, gives each method its own copy. Have a "
            "backend with owns_state take all that reads and writes it, merge the methods, or pass "
            "the state in and out. If your application uses etbackend.runtime.load, or makes its "
            "Module with share_memory_arenas=true and loads every method before it runs one, say "
            "so with shared_arenas=True, or --shared-arenas on the command line."
        )


def _alignments(methods: Iterable[ExportedProgram]) -> Iterator[int]:
    """Yield what the delegates ask for. ExecuTorch aligns named data only within its segments."""
    for program in methods:
        for delegate in graphs.delegates(program.graph_module).values():
            yield from exir.alignments(delegate)


def _sharing_state(config: ExecutorchBackendConfig) -> MemoryPlanningPass:
    """Return a planner under which one method's temporaries cannot overwrite another's state."""
    if not isinstance(config.memory_planning_pass, MemoryPlanningPass):
        raise EtBackendError(
            "Methods that have state need one MemoryPlanningPass for them all, so that they can "
            "share it. Give that as memory_planning_pass, rather than a dict or a function."
        )
    planner = copy.copy(config.memory_planning_pass)
    planner.share_mutable_buffers = planner.alloc_mutable_buffers
    planner.state = type(planner.state)()
    return planner
