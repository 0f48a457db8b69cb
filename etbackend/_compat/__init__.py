"""The private torch names that etbackend uses. `exir` has ExecuTorch's, and version differences.

This half does not import ExecuTorch, so that `etbackend.fx` works without it.
"""

import contextlib
import copy
import functools
import linecache
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._export import utils as export_utils
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FakeTensorMode", "OpOverload", "OpOverloadPacket", "TorchDispatchMode", "pytree"]

OPINFO_MODULE = "torch.testing._internal.common_methods_invocations"
_INTERNAL = frozenset(vars(nn.Module()))


def schema(op: OpOverload) -> Any:
    return op._schema


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def real_tensors(mode: FakeTensorMode) -> dict[int, torch.Tensor]:
    """Return the living tensors that `mode` has made fakes of, by the id of the fake."""
    converter = mode.fake_tensor_converter
    numbers = converter.meta_converter.describer.lookup_tensor
    fakes = ((converter.tensor_memo.get(number), real) for real, number in numbers.items())
    return {id(fake): real for fake, real in fakes if fake is not None}


def list_composite_operators_once() -> None:
    """Spare each `to_edge` a dozen scans of the dispatcher, in a process that is ours alone."""
    scan = export_utils._materialize_cpp_cia_ops
    export_utils._materialize_cpp_cia_ops = functools.cache(scan)


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def below_autograd() -> Any:
    """Return a context in which a dispatch mode sees composite operators and views whole."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def untraced() -> Any:
    """Return a context in which operators run without any dispatch mode."""
    return _disable_current_modes()


def dispatcher_names() -> list[str]:
    """Return every registered operator, as `aten::add.Tensor`."""
    return torch._C._dispatch_get_all_op_names()


def runs_on_cpu(op: OpOverload) -> bool:
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")


def is_dispatched(op: OpOverload) -> bool:
    """Tell tensor operators from TorchScript's overloads for ints, lists and strings."""
    return torch._C._dispatch_has_kernel(op.name())


def is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


@contextlib.contextmanager
def discarding_generated_code() -> Iterator[None]:
    """FX keeps the source of every graph that it ever compiled, for tracebacks. Drop these."""
    sources = torch.fx.graph_module._loader.eval_cache
    earlier = set(sources)
    yield
    for name in set(sources) - earlier:
        sources.pop(name, None)
        linecache.cache.pop(name, None)


@contextlib.contextmanager
def recompiling_once(module: torch.fx.GraphModule) -> Iterator[None]:
    """Generate a module's code only at the end of a block, in which it must not be called."""
    vars(module)["recompile"] = lambda: None
    yield
    del module.recompile
    module.recompile()


def version(tensor: torch.Tensor) -> int:
    """Return a number that grows with every in-place change."""
    return tensor._version


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def module_tables(module: nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers, module._modules]


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def call_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the instance attributes that decide what calling `module` does."""
    names = ("forward", "_forward_hooks", "_forward_pre_hooks")
    return {name: vars(module)[name] for name in names if name in vars(module)}


def forward_hooks(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def input_spec(module: torch.fx.GraphModule) -> Any:
    """Return how an exported module nests its inputs, or None if it takes them flat."""
    return getattr(module, "_in_spec", None)


def graph_called_like(other: torch.fx.Graph) -> torch.fx.Graph:
    """Return an empty graph that nests its inputs and its outputs as another does."""
    graph = torch.fx.Graph()
    graph.set_codegen(copy.deepcopy(other._codegen))
    return graph


def recomputed_attributes(module: nn.Module) -> set[str]:
    """Return the attributes that hook-based weight norm or pruning sets before each call."""
    hooks = module._forward_pre_hooks.values()
    return {getattr(hook, key, "") for hook in hooks for key in ("name", "_tensor_name")}


def internal_attributes(module: nn.Module) -> frozenset[str]:
    """Return the attributes in which torch keeps its own records."""
    return _INTERNAL | {"_graph", "meta"} if isinstance(module, torch.fx.GraphModule) else _INTERNAL


@contextlib.contextmanager
def on_replace(module: torch.fx.GraphModule, hook: Callable[..., None]) -> Iterator[None]:
    """Call `hook(old=node, new=name, user=node)` whenever a node's input is replaced."""
    module._register_replace_node_hook(hook)
    try:
        yield
    finally:
        module._unregister_replace_node_hook(hook)


def detached_program(
    program: ExportedProgram, graph_module: torch.fx.GraphModule | None = None
) -> ExportedProgram:
    """Return a program with its own signature and tensor tables, without running the verifier."""
    result = copy.copy(program)
    result._graph_signature = copy.deepcopy(program.graph_signature)
    result._state_dict = dict(program.state_dict)
    result._constants = dict(program.constants)
    result._module_call_graph = list(program.module_call_graph)
    if graph_module is not None:
        result._graph_module = graph_module
    return result


def set_constants(program: ExportedProgram, constants: dict[str, Any]) -> None:
    program._constants = constants
