import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from etbackend.backend.weights import Spool


@pytest.mark.parametrize("has_pread", [True, False])
def test_threads_can_share_a_spool(monkeypatch, has_pread):
    if not has_pread:
        monkeypatch.delattr(os, "pread")
    spool = Spool()

    def round_trip(number):
        data = bytes([number]) * ((2 << 20) + number)
        return spool.snapshot(memoryview(data), hashlib.sha256(data).digest()).to_bytes() == data

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(round_trip, range(32)))
