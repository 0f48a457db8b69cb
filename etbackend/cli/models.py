"""From the model that a user names to the arguments of `etbackend.lower`."""

import os
from collections.abc import Mapping
from typing import Any

from etbackend import _loading
from etbackend.errors import EtBackendError, summary

EXAMPLE = ("model", "args", "kwargs", "dynamic_shapes")
"""The arguments of `lower` that a quantized program stands for."""
_KEYS = (*EXAMPLE, "passes", "fold_constants", "constant_methods", "calibration")


def require_file(path: str) -> None:
    if not os.path.isfile(path):
        raise EtBackendError(f"There is no file {path!r}. Check the path.")


def check_name(name: str) -> None:
    """Catch what can be caught before torch is imported."""
    if name.endswith(".pt2"):
        require_file(name)
    elif ":" not in name:
        raise EtBackendError(
            f"{name!r} is not a model. Give a .pt2 file from torch.export.save, "
            "or module:function or file.py:function."
        )


def load(name: str) -> Mapping[str, Any]:
    import torch

    import etbackend._ir.tables  # noqa: F401  # A quantized program may call this operator.

    if name.endswith(".pt2"):
        try:
            return {"model": torch.export.load(name)}
        except Exception as error:
            raise EtBackendError(
                f"Cannot load {name!r} ({summary(error)}). Write it with torch.export.save, and "
                "with this version of torch, or give module:function instead."
            ) from error
    found = _loading.find(name)
    if callable(found) and not isinstance(found, torch.nn.Module | torch.export.ExportedProgram):
        try:
            found = found()
        except Exception as error:
            raise EtBackendError(f"Calling {name}() failed ({summary(error)}).") from error
    if isinstance(found, torch.export.ExportedProgram):
        return {"model": found}
    if isinstance(found, tuple) and len(found) in (2, 3):
        return dict(zip(_KEYS, found, strict=False))
    if isinstance(found, Mapping) and "model" in found and set(found) <= set(_KEYS):
        return found
    raise EtBackendError(
        f"{name} gives a {type(found).__name__}. Return (model, args), (model, args, kwargs), an "
        f"ExportedProgram, or a dict with keys among {', '.join(_KEYS)}."
    )


def example(request: Mapping[str, Any], method: str) -> tuple[Any, tuple[Any, ...], Any]:
    """Return one method's model, positional inputs and keyword inputs."""
    from etbackend.lowering.capture import by_method

    models, pick = by_method(request["model"], request.get("args"))
    model = models[method]
    args, kwargs = pick(request.get("args"), method), pick(request.get("kwargs"), method)
    if args is None and kwargs is None:
        if not getattr(model, "example_inputs", None):
            raise EtBackendError(
                "The program was saved without example inputs, so there is nothing to run it on. "
                "Give module:function that returns (program, args)."
            )
        args, kwargs = model.example_inputs
    return model, tuple(args or ()), kwargs
