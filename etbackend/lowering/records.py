"""What `lower` adds for ExecuTorch's own tools: an ETRecord, and methods that return constants."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from executorch.exir import EdgeProgramManager

from etbackend._compat import exir, pytree
from etbackend._ir import programs, tensors
from etbackend.errors import EtBackendError
from etbackend.passes.runner import Method

_CONSTANTS = (bool, int, float, str, torch.dtype, torch.layout, torch.Tensor)


def etrecord(methods: Sequence[Method]) -> Any:
    """Record the methods as `to_edge` left them, so that events lead to the model's operators."""
    from executorch.devtools.etrecord import ETRecord  # It imports pandas, which is slow.

    copies = {method.name: programs.with_own_tensors(method.program) for method in methods}
    record = ETRecord()
    record.add_exported_program({method.name: method.aten for method in methods})
    record.add_edge_dialect_program(EdgeProgramManager(copies, compile_config=exir.unchecked()))
    return record


def checked_constants(given: object, methods: Collection[str]) -> dict[str, Any] | None:
    """Return a copy of `constant_methods`. ExecuTorch would object to them only when it saves."""
    if given is None:
        return None
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise EtBackendError('constant_methods must be a dict by name, as {"get_eos_id": 2}.')
    for name, value in given.items():
        if name in methods:
            raise EtBackendError(f"{name!r} is both a method and a constant one. Rename either.")
        for leaf in pytree.tree_leaves(value):
            if not isinstance(leaf, _CONSTANTS):
                raise EtBackendError(
                    f"The constant method {name!r} would return {leaf!r}, which a .pte cannot "
                    "hold. Give numbers, strings, dtypes and tensors, or lists of them."
                )
    return tensors.clones(dict(given))
