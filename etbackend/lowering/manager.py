"""The `EdgeProgramManager` that `lower()` returns."""

import copy
import dataclasses
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.passes import MemoryPlanningPass

from etbackend import _compat, _graphs, _programs
from etbackend._compat import exir
from etbackend.errors import EtBackendError, summary
from etbackend.lowering import quantized
from etbackend.partitioning import copies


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
            return finalize(copy_manager(self), config)


def copy_manager(manager: EdgeProgramManager) -> EdgeProgramManager:
    programs = {name: _programs.copy_program(p) for name, p in exir.programs(manager).items()}
    return exir.with_programs(manager, programs)


def finalize(
    manager: EdgeProgramManager, config: ExecutorchBackendConfig | None
) -> ExecutorchProgramManager:
    """Run ExecuTorch's `to_executorch`, which rewrites the programs of `manager` in place."""
    config, programs = config or ExecutorchBackendConfig(), exir.programs(manager).values()
    if len(programs) > 1 and any(map(_programs.updates, programs)):
        config = dataclasses.replace(config, memory_planning_pass=_sharing_state(config))
    for program in programs:
        quantized.load_host_kernels(program)
        copies.protect_cond_results(program)
        # ExecuTorch 1.5 makes an attribute's sizes symbolic, unless it finds a stand-in for it.
        for body in _graphs.bodies(program.graph_module):
            for node, tensor in _graphs.tensor_attributes(body).items():
                node.meta["val"] = exir.fake(tensor, program.graph)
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
