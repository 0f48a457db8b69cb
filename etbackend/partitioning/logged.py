"""The reasons that other partitioners log, through ExecuTorch's two helpers for that."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

from executorch.exir.backend.utils import WhyNoPartition, WhyNoPartitionReporter
from torch import fx

_turn = threading.RLock()


@contextlib.contextmanager
def logged_reasons() -> Iterator[dict[fx.Node, str]]:
    """Collect what a partitioner tells `WhyNoPartition` or `WhyNoPartitionReporter` in the block.

    It listens to the helpers and not to the log, which is usually off at their level.
    """
    reasons: dict[fx.Node, str] = {}

    def listening(cls: type, name: str) -> Any:
        original = getattr(cls, name)

        def listen(helper: object, node: fx.Node, reason: str) -> None:
            original(helper, node, reason)
            text = " ".join(str(reason).split()).rstrip(".")
            if text and text not in reasons.get(node, ""):
                reasons[node] = f"{reasons[node]}; {text}" if node in reasons else text

        return mock.patch.object(cls, name, listen)

    with (
        _turn,
        listening(WhyNoPartition, "__call__"),
        listening(WhyNoPartitionReporter, "report_reject"),
    ):
        yield reasons
