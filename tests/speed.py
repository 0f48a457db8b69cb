"""Takes out of the tests the fixed costs of torch's: importing it, and listing its operators."""

import contextlib
import functools
import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from types import SimpleNamespace

# Its processes are forks of one that has imported ExecuTorch, but not etbackend, and run nothing.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["executorch.exir"])


def tune_torch():
    # Tracing makes many short-lived objects, and each collection would walk all of torch's too.
    gc.freeze()
    gc.set_threshold(50_000)
    if os.environ.get("CI"):  # It proves torch as users have it.
        return
    from torch._export import utils
    from torch.export import exported_program

    # Every to_edge looks up each of torch's composite operators about 80 times, for no result.
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    exported_program._override_composite_implicit_decomp = _remembering(
        exported_program._override_composite_implicit_decomp
    )


def _remembering(override):
    """Every decomposition registers kernels for hundreds of operators, and removes them again.

    For a table that it has seen, put back the kernels that torch's own function left.
    """
    from torch._export.utils import _special_op_to_preserve_cia
    from torch._subclasses.fake_impls import op_implementations_dict as fakes

    seen = {}

    @contextlib.contextmanager
    def remembered(table):
        key = frozenset((op, kernel is _special_op_to_preserve_cia) for op, kernel in table.items())
        if key not in seen:
            with override(table):
                seen[key] = [(op, dict(op.py_kernels), fakes.get(op)) for op in table]
                yield
            return
        before = {op: dict(op.py_kernels) for op in table}
        for op, kernels, fake in seen[key]:
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()
            fakes.setdefault(op, fake)
        try:
            yield
        finally:
            for op, kernels in before.items():
                op.py_kernels.clear()
                op.py_kernels.update(kernels)
                op._dispatch_cache.clear()
                fakes.pop(op, None)

    return remembered


def script(*arguments, cwd=".", site=None):
    """Like `support.python`, in a process that does not have to import torch. No atexit runs.

    It runs a file, or a module after "-m". `site` is a folder to import from first.
    """
    argv = list(map(str, arguments))
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = _start(_run_script, [argv, site], os.path.abspath(cwd), out, err)
        process.join()
        out.seek(0), err.seek(0)
        return subprocess.CompletedProcess(argv, process.exitcode, out.read(), err.read())


def launch_supervisor(connection, log):
    """Stands in for the function that starts the process behind a `Conformance`."""
    process = _start(_supervise, [connection], os.getcwd(), log, log)
    return SimpleNamespace(terminate=process.terminate, wait=process.join)


def _start(function, args, cwd, *files):
    streams = [Connection(os.dup(file.fileno())) for file in files]  # These can be sent.
    process = FORKS.Process(target=_main, args=(function, args, cwd, dict(os.environ), streams))
    process.start()
    return process


def _main(function, args, cwd, environment, streams):
    for descriptor, stream in enumerate(streams, start=1):
        os.dup2(stream.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tune_torch()
    function(*args)


def _run_script(argv, site):
    sys.path[:0] = [str(site)] if site else []
    if argv[0] == "-m":
        sys.argv = argv[1:]
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = argv
        sys.path.insert(0, os.path.dirname(os.path.abspath(argv[0])))
        runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")


def _supervise(connection):
    from etbackend.testing.supervisor import serve

    serve(os.dup(connection.fileno()))
