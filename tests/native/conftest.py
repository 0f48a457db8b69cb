import sys
from pathlib import Path

import pytest
from filelock import FileLock

sys.path.insert(0, str(Path(__file__).parent))

from native_support import need

import etbackend
from etbackend.runtime import build
from etbackend.sample import SampleBackend


@pytest.fixture(autouse=True)
def native_runtime(tmp_path_factory):
    """Each test starts on the C++ runtime, and leaves the Python one for the other folders."""
    try:
        build.compiler(), build.flatbuffers()
    except etbackend.EtBackendError as error:
        need(False, str(error))
    with FileLock(tmp_path_factory.getbasetemp().parent / "native.lock"):  # One worker builds it.
        etbackend.runtime.register(SampleBackend(), native=True)
    yield
    etbackend.runtime.register(SampleBackend())
