"""A partitioner that delegates chosen parts of a model."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from executorch.exir.backend.partitioner import PartitionResult
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import fx, nn
from torch.export import ExportedProgram

from etbackend import AutoTagPartitioner, Backend, EtBackendError, Unsupported
from etbackend.backend import Node
from etbackend.errors import nearest

Choice = str | type[nn.Module]


class SubmodulePartitioner(AutoTagPartitioner):
    """Delegates only what the chosen submodules compute.

    Args:
        modules: Dotted names, in which `*` matches anything, or classes with their subclasses.
        options: As for `AutoTagPartitioner`.
    """

    def __init__(
        self, backend: Backend | type | str, modules: Choice | Iterable[Choice], **options: Any
    ) -> None:
        super().__init__(backend, **options)
        single = isinstance(modules, str | type | nn.Module)
        self.modules: tuple[Any, ...] = (modules,) if single else tuple(modules)  # type: ignore[arg-type]
        if not self.modules or not all(isinstance(item, str | type) for item in self.modules):
            raise EtBackendError("Choose at least one submodule, by its dotted name or its class.")

    def supports(self, node: Node) -> bool | Unsupported:
        chosen = any(_matches(item, *frame) for item in self.modules for frame in _stack(node.fx))
        return chosen or Unsupported("it is outside the chosen submodules")

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        frames = {frame for node in _nodes(exported_program) for frame in _stack(node)}
        if not any(_matches(item, *frame) for item in self.modules for frame in frames):
            name = getattr(self.modules[0], "__name__", self.modules[0])
            raise EtBackendError(
                f"No operator comes from {name!r}.{nearest(name, {path for path, _ in frames})} "
                "Choose a submodule that forward() calls, as named_modules() names it."
            )
        return super().partition(exported_program)


def _nodes(program: ExportedProgram) -> Iterator[fx.Node]:
    """Yield every node, those in control flow and in earlier delegates included."""
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            yield from module.graph.nodes
        elif isinstance(module, LoweredBackendModule):
            yield from _nodes(module.original_module)


def _stack(node: fx.Node) -> Iterable[tuple[str, str]]:
    """Return the dotted name and the class name of each module that `node` ran inside."""
    return map(tuple, (node.meta.get("nn_module_stack") or {}).values())


def _matches(choice: Choice, path: str, class_name: str) -> bool:
    if isinstance(choice, str):  # A ModuleList is never called, so it shows only as a prefix.
        return path == choice or fnmatchcase(path, choice) or fnmatchcase(path, f"{choice}.*")
    if class_name == f"{choice.__module__}.{choice.__qualname__}":
        return True
    return any(_matches(subclass, path, class_name) for subclass in choice.__subclasses__())
