"""The SDK for writing ExecuTorch backends.

Names are imported on first use, so that the command line starts without torch.
"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etbackend.errors import EtBackendError, OwnershipError

if TYPE_CHECKING:
    from etbackend.backend import Backend, Unsupported, op, pattern
    from etbackend.diagnostics import compare, explain
    from etbackend.fx import register_stray_tensors
    from etbackend.lowering import lower, prepare
    from etbackend.partitioning import AutoTagPartitioner, validate
    from etbackend.quantization import quantize
    from etbackend.rewrites import rewrite
    from etbackend.saving import save
    from etbackend.simulation import Simulator

__all__ = [
    "AutoTagPartitioner",
    "Backend",
    "EtBackendError",
    "OwnershipError",
    "Simulator",
    "Unsupported",
    "compare",
    "explain",
    "lower",
    "op",
    "pattern",
    "prepare",
    "quantize",
    "register_stray_tensors",
    "rewrite",
    "save",
    "validate",
]

_HOMES = {
    "backend": ("Backend", "Unsupported", "op", "pattern"),
    "diagnostics": ("compare", "explain"),
    "fx": ("register_stray_tensors",),
    "lowering": ("lower", "prepare"),
    "partitioning": ("AutoTagPartitioner", "validate"),
    "quantization": ("quantize",),
    "rewrites": ("rewrite",),
    "saving": ("save",),
    "simulation": ("Simulator",),
    **dict.fromkeys(("partitioners", "runtime", "sample", "serialization", "testing"), ()),
}

# A checkout keeps partitioners/ and schemas/ beside this package; a wheel has them inside it.
_HERE = Path(__file__).resolve().parent
if not (_HERE / "partitioners").is_dir():
    __path__.append(str(_HERE.parent))


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name == home or name in names:
            module = importlib.import_module(f"{__name__}.{home}")
            return module if name == home else getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_HOMES})
