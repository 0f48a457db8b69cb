"""One function for each command. Its docstring is the command's help."""

import contextlib
import functools
import io
import json
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import etbackend
from etbackend import _files, _progress, _text, testing
from etbackend.cli import models, project, quantizing
from etbackend.errors import EtBackendError, require_method


@dataclass(frozen=True)
class Answer:
    """What a command prints, with and without `--json`."""

    text: str
    json: str
    passed: bool = True


def new(options: Namespace) -> Answer:
    """Write a backend project that installs and passes its tests."""
    kind = "int8" if options.int8 else "float"
    layers = ["common", kind, *(["native", f"{kind}_native"] if options.native else [])]
    names, files = project.create(Path(options.path), options.name, layers)
    folder = os.path.abspath(options.path)
    steps = [f"cd {shlex.quote(folder)}", "pip install -e '.[test]'", "pytest"]
    steps.append(f"etbackend check {names['entry_point']}")
    text = f"Wrote {names['backend']} in {_text.count(len(files), 'file')}. Next:\n  "
    data = {"path": folder, **names, "files": files}
    return Answer(text + "\n  ".join(steps), json.dumps(data, indent=2))


def check(options: Namespace) -> Answer:
    """Run conformance cases against a backend, in ExecuTorch's runtime."""
    settings = _among(options, "route", "native", "timeout", "tolerance")
    settings["quantize"] = not options.no_quantize
    with testing.Conformance(options.backend, **settings) as conformance:
        if options.list:
            names = conformance.names(options.suite, options.only)
            return Answer("\n".join(names), json.dumps(names, indent=2))
        stream = sys.stderr if options.json else options.stdout
        say = None if stream.isatty() else functools.partial(print, file=stream, flush=True)
        report = conformance.check(options.suite, options.only, say)
    logs = [f"{r}\n{r.log}\n" for r in report.results if options.verbose and (r.fault or r.detail)]
    return Answer("\n".join([*logs, str(report)]), report.to_json(), report.passed)


def quantize(options: Namespace) -> Answer:
    """Quantize a model for a backend, write it as a .pt2, and say how close it stays."""
    import torch

    _check_outputs(options, options.output, options.html)
    if not options.output.endswith(".pt2") or options.backend[1:]:
        raise EtBackendError("Give one backend, and a name that ends in .pt2 as the output.")
    request, partitioners = _request(options)
    with _working(options):
        result = quantizing.quantize(options, request, partitioners[0])
    buffer = io.BytesIO()
    torch.export.save(result.program, buffer)
    files = {options.output: buffer.getvalue()}
    if options.html is not None:
        files[options.html] = result.noise.to_html().encode()
    _files.write_bytes(files)
    edges, size = quantizing.edges(result.program), os.path.getsize(options.output)
    reports = filter(None, (result.noise, result.noise.accuracy))
    lines = [*map(str, reports), *quantizing.describe_edges(edges)]
    data = {"files": {options.output: size}, "edges": edges, **result.noise.to_dict()}
    text = "\n".join([*lines, f"Wrote {options.output} ({_text.size(size)})."])
    return Answer(text, json.dumps(data, indent=2))


def lower(options: Namespace) -> Answer:
    """Lower a model to a backend, and write the .pte."""
    from etbackend._ir import graphs

    paths = [path for path in (options.output, options.data_path) if path is not None]
    _check_outputs(options, *paths)
    request, lowered, _ = _lower(options)
    settings = _among(options, "data_path", "keep_zero_state", "artifacts", "shared_arenas")
    etbackend.save(lowered, options.output, **settings)
    modules = [lowered.exported_program(name).graph_module for name in lowered.methods]
    delegates = sum(len(graphs.delegates(module)) for module in modules)
    on_host = sum(len(graphs.operators(module)) for module in modules)
    sizes = {path: os.path.getsize(path) for path in paths}
    files = " and ".join(f"{path} ({_text.size(size)})" for path, size in sizes.items())
    counts = f"{_text.count(delegates, 'delegate')}, {_text.count(on_host, 'operator')}"
    data: dict[str, Any] = {"files": sizes, "delegates": delegates, "host_operators": on_host}
    lines = [f"Wrote {files}: {counts} on the host."]
    if options.integer_io:
        data["edges"] = edges = quantizing.edges(request["model"])
        lines += quantizing.describe_edges(edges)
    return Answer("\n".join(lines), json.dumps(data, indent=2))


def explain(options: Namespace) -> Answer:
    """Say where every operator and tensor goes, and why."""
    _check_outputs(options, options.html)
    _, lowered, noise = _lower(options)
    explanation = etbackend.explain(lowered, noise=noise)
    if options.html is not None:
        _files.write_texts({options.html: explanation.to_html()})
    return Answer(str(explanation), explanation.to_json())


def compare(options: Namespace) -> Answer:
    """Run a lowered model against PyTorch, and find the operator that goes wrong."""
    if options.calls < 1:
        raise EtBackendError(f"--calls must be 1 or more, not {options.calls}.")
    if options.tolerance is not None and not 0 <= options.tolerance < float("inf"):
        raise EtBackendError(f"--tolerance must be a number from 0 up, not {options.tolerance}.")
    request, lowered, _ = _lower(options, native=options.native)
    method = options.method
    require_method(method, lowered.methods)
    model, args, kwargs = models.example(request, method)
    settings = _among(options, "method", "tolerance", "native", "steps") | {"kwargs": kwargs}
    comparison = etbackend.compare(model, lowered, [args] * options.calls, **settings)
    script, hint = None, "--repro FOLDER writes a small program that shows it."
    if options.repro is not None and comparison.culprit and comparison.culprit.program:
        script = str(comparison.save_repro(options.repro))
        hint = f"Wrote {script}, a small program that shows it."
    data = {**comparison.to_dict(), "repro": script}
    return Answer(comparison.describe(hint), json.dumps(data, indent=2), comparison.matches)


def inspect(options: Namespace) -> Answer:
    """List the methods, delegates and tensors in a .pte, and check its weights."""
    models.require_file(options.pte)
    contents = etbackend.diagnostics.inspect(options.pte, data_path=options.data_path)
    return Answer(str(contents), contents.to_json())


def _among(options: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names}


def _lower(options: Namespace, native: bool = False) -> tuple[Mapping[str, Any], Any, Any]:
    """Return the arguments for `etbackend.lower`, its result, and any noise of quantizing."""
    is_quantized = quantizing.is_wanted(options)
    request, partitioners = _request(options, native)
    folder, noise = options.dump_passes, None
    dumping = etbackend.diagnostics.dump_passes(folder) if folder else contextlib.nullcontext()
    with _working(options), dumping:
        if is_quantized:
            result = quantizing.quantize(options, request, partitioners[0])
            kept = {key: value for key, value in request.items() if key not in models.EXAMPLE}
            request, noise = {"model": result.program, **kept}, result.noise
        request = {key: value for key, value in request.items() if key != "calibration"}
        if options.no_fold:
            request["fold_constants"] = False
        settings = _among(options, "cache", "jobs", "legalize")
        request |= {name: value for name, value in settings.items() if value is not None}
        return request, etbackend.lower(**request, partitioner=partitioners), noise


def _request(options: Namespace, native: bool = False) -> tuple[Mapping[str, Any], list[Any]]:
    """Return what the user named as the model, and the partitioners."""
    models.check_name(options.model)
    from etbackend.named_backend import NamedBackend
    from etbackend.partitioning.partitioner import with_legalize

    targets = [NamedBackend(name) for name in options.backend]
    partitioners = [target.partitioner(options.exclude) for target in targets]
    if getattr(options, "legalize", None):  # `--quantize` has to know it too.
        partitioners = [with_legalize(each, True) for each in partitioners]
    for target in targets:
        target.backend(native)  # Fails before the work if there is no C++ to run.
    return models.load(options.model), partitioners


@contextlib.contextmanager
def _working(options: Namespace) -> Iterator[None]:
    """A failed export prints its whole partial graph, so hold what is printed until it succeeds."""
    held = io.StringIO()
    stream = sys.stderr if options.verbose else held
    with _progress.showing("etbackend"), contextlib.redirect_stderr(stream):
        yield
    sys.stderr.write(held.getvalue())


def _check_outputs(options: Namespace, *paths: str | None) -> None:
    """Refuse a path before the work, rather than after it."""
    source = Path(options.model.rpartition(":")[0] if ".py:" in options.model else options.model)
    for path in (Path(path).resolve() for path in paths if path is not None):
        if path == source.resolve():
            raise EtBackendError(f"{str(path)!r} is the model itself. Give another path to write.")
        if path.is_dir() or not path.parent.is_dir():
            raise EtBackendError(
                f"Cannot write {str(path)!r}. Give a file's path, in a folder that exists."
            )
