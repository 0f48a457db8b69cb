"""The sample backend's partitioner."""

from collections.abc import Iterable
from typing import Any

from etbackend import AutoTagPartitioner
from etbackend.sample import SampleBackend


class SamplePartitioner(AutoTagPartitioner):
    """Delegates to `SampleBackend`. It takes every option of `AutoTagPartitioner`."""

    def __init__(self, exclude: Iterable[Any] = (), **options: Any) -> None:
        backend = SampleBackend(owns_state=bool(options.get("own_state")))
        super().__init__(backend, exclude=exclude, **options)
