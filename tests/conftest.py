import gc


def pytest_collection_finish():
    """Tracing makes many short-lived objects, and each collection would walk all of torch's too."""
    gc.freeze()
    gc.set_threshold(50_000)
