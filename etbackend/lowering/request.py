"""`Request`: one method to export."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn


class Request(NamedTuple):
    model: nn.Module
    method: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] | None
    dynamic_shapes: Any
