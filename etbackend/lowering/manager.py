"""The `EdgeProgramManager` that `lower()` returns."""

import copy
import dataclasses
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.passes import MemoryPlanningPass

from etbackend import _compat, _progress
from etbackend._compat import exir
from etbackend._ir import programs
from etbackend.errors import EtBackendError, summary
from etbackend.passes import stages
from etbackend.passes.runner import Method, run


class LoweredProgram(EdgeProgramManager):
    """A manager whose methods share their state, and which `to_executorch` leaves usable."""

    @classmethod
    def of(cls, manager: EdgeProgramManager) -> "LoweredProgram":
        result = copy.copy(manager)
        result.__class__ = cls
        return result

    def transform(self, *args: Any, **kwargs: Any) -> "LoweredProgram":
        return self.of(super().transform(*args, **kwargs))

    def to_backend(self, *args: Any, **kwargs: Any) -> "LoweredProgram":
        return self.of(super().to_backend(*args, **kwargs))

    def to_executorch(
        self, config: ExecutorchBackendConfig | None = None
    ) -> ExecutorchProgramManager:
        with _compat.discarding_generated_code():
            return serialize(finished_copy(self), config)


def copy_manager(manager: EdgeProgramManager) -> EdgeProgramManager:
    copies = {name: programs.copy_program(p) for name, p in exir.methods(manager).items()}
    return exir.with_methods(manager, copies)


def finished_copy(manager: EdgeProgramManager) -> EdgeProgramManager:
    """Return a copy to serialize. Any partitioner may have made it, or changed it since `lower`."""
    manager = copy_manager(manager)
    run(stages.AFTER_LOWERING, [Method(p, name) for name, p in exir.methods(manager).items()])
    return manager


def serialize(
    manager: EdgeProgramManager, config: ExecutorchBackendConfig | None
) -> ExecutorchProgramManager:
    """Run ExecuTorch's `to_executorch`, which rewrites the programs of `manager` in place."""
    config, methods = config or ExecutorchBackendConfig(), exir.methods(manager).values()
    if len(methods) > 1 and any(map(programs.updates, methods)):
        config = dataclasses.replace(config, memory_planning_pass=_sharing_state(config))
    _progress.report("planning memory")
    try:
        with exir.quiet():
            return EdgeProgramManager.to_executorch(manager, config)
    except EtBackendError:
        raise
    except Exception as error:
        raise EtBackendError(
            f"ExecuTorch cannot serialize this program ({summary(error)}). If the host lacks an "
            "operator, delegate or avoid it; explain() lists what stayed on the host."
        ) from error
    finally:
        exir.release_graphs()


def _sharing_state(config: ExecutorchBackendConfig) -> MemoryPlanningPass:
    """By default, one method's intermediate values overwrite another's state."""
    if not isinstance(config.memory_planning_pass, MemoryPlanningPass):
        raise EtBackendError(
            "Methods that have state need one MemoryPlanningPass for them all, so that they can "
            "share it. Give that as memory_planning_pass, rather than a dict or a function."
        )
    planner = copy.copy(config.memory_planning_pass)
    planner.share_mutable_buffers = planner.alloc_mutable_buffers
    planner.state = type(planner.state)()
    return planner
