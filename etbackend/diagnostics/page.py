"""An explanation as one HTML page. Every name in it is the user's text, and is escaped."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from etbackend import _files, _text
from etbackend.diagnostics import plot
from etbackend.diagnostics.placements import (
    DELEGATE_COLUMNS,
    LAYER_COLUMNS,
    TENSOR_COLUMNS,
    Block,
    Layer,
    Method,
    Operation,
    noise_advice,
    shared_start,
    short_name,
)
from etbackend.diagnostics.report import Report
from etbackend.quantization.accuracy import findings
from etbackend.quantization.accuracy.findings import Findings

_HEIGHT, _GAP = 44, 26  # Of a block, and between two of them.
_SOURCES, _LETTERS = 2, 28  # Source lines in a row of a table, and letters of a module's name.
_FOLDERS = re.compile(r"^[^:]*/(?=[^/:]*/[^/:]*:\d)")
_LANES = {True: 46, False: 150}  # The top of the delegates' lane, and of the host's.


def render(methods: Sequence[Method], layers: Sequence[Layer], accuracy: Findings | None) -> str:
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    parts, numbers = list[str](), [*_accuracy(accuracy), *_noise(layers)]
    for number, method in enumerate(methods):
        parts += _method(number, method, () if number else numbers)
    return template.replace("<!-- methods -->", "\n".join(parts or numbers))


class Paged(Report):
    """A report that has a page too."""

    def to_html(self) -> str:
        """Return one page that needs no other file and no network."""
        methods, layers = getattr(self, "methods", ()), getattr(self, "layers", ())
        return render(methods, layers, getattr(self, "accuracy", None))

    def save(self, path: _files.StrPath) -> None:
        """Write the page for a `.html` path, JSON for a `.json` path, and otherwise text."""
        formats = {".html": self.to_html, ".htm": self.to_html, ".json": self.to_json}
        _files.write_texts({path: formats.get(Path(path).suffix.lower(), self.__str__)() + "\n"})

    def _repr_html_(self) -> str:
        """A frame keeps a notebook from mixing the page with its own."""
        return (
            '<iframe title="Partitions" sandbox="allow-scripts" style="width: 100%; height: 640px; '
            f'border: 0" srcdoc="{escape(self.to_html())}"></iframe>'
        )


def _accuracy(found: Findings | None) -> Iterator[str]:
    if not found:
        return
    yield f'<h2>Accuracy</h2><p class="gain">{escape(found.summary())}</p>'
    if found.verdict:
        yield f"<p>{escape(found.verdict)}</p>"
    if found.methods:
        yield _table(findings.METHOD_COLUMNS, (each.row() for each in found.methods))
    if found.curve[1:]:
        yield from plot.widths(found)
    if found.wide:
        yield _details("Wide layers", _table(findings.WIDE_COLUMNS, (w.row() for w in found.wide)))
    rows = ((name, f"{decibels:.1f}") for name, decibels in found.parts.items())
    yield _details("Where it was measured", _table(("part", "dB"), rows))


def _noise(layers: Sequence[Layer]) -> Iterator[str]:
    if layers:
        yield "<h2>Signal-to-noise against the float model</h2>"
        yield f'<p class="gain">{escape(noise_advice(layers))}</p>'
        yield from plot.noise(layers)
        rows = ([*layer.row(), _sources([layer.source])] for layer in layers)
        yield _details("Layers", _table((*LAYER_COLUMNS, "source"), rows))


def _method(number: int, method: Method, numbers: Sequence[str]) -> Iterator[str]:
    yield f"<h1>{escape(method.name)}</h1><p>{escape(method.summary())}.</p>"
    if method.unrunnable:
        yield "<h2>It will not load: the host has no kernel for these</h2>"
        missing = [(r.operators(), r.reason, _sources(r.sources)) for r in method.unrunnable]
        yield _table(("operator", "why it is on the host", "source"), missing)
    yield from _strip(number, method)
    yield from _picture(number, method)
    yield from (f"<p>{escape(sentence)}</p>" for sentence in method.splits())
    if gain := method.gain():
        yield f'<p class="gain">{escape(gain)}</p>'
    yield from numbers
    if method.advice:
        yield "<h2>Add next</h2><ol>"
        yield from (f"<li>{escape(str(advice))}</li>" for advice in method.advice[:5])
        yield "</ol>"
    if method.refusals:
        yield "<h2>Why operators stayed on the host</h2>"
        yield _table(("operator", "nodes", "part of", "reason", "source"), _on_host(method))
    if method.rewrites:
        yield "<h2>What was rewritten</h2>"
        rewrites = [(r.op, r.count, r.result(), _sources(r.sources)) for r in method.rewrites]
        yield _table(("operator", "calls", "into", "source"), rewrites)
    yield '<h2>Everything</h2><input type="search" placeholder="Filter by any text">'
    delegates = ([*d.row(), ", ".join(d.modules)] for d in method.delegates)
    yield _details("Delegates", _table((*DELEGATE_COLUMNS, "modules"), delegates))
    yield _details("Tensors", _table(TENSOR_COLUMNS, (tensor.row() for tensor in method.tensors)))
    for index, block in enumerate(method.blocks):
        rows = [
            (o.op, _wholes([o]), o.module, o.reason or "", _sources([o.source]))
            for o in block.operations
        ]
        table = _table(("operator", "part of", "module", "reason", "source"), rows)
        yield _details(_title(method, block), table, f' id="block-{number}-{index}"')


def _on_host(method: Method) -> Iterator[tuple[object, ...]]:
    """Yield a row for each operator and reason, the most frequent first."""
    found = defaultdict(list)
    for operation in (each for block in method.blocks for each in block.operations if each.reason):
        found[operation.op, operation.reason].append(operation)
    for (op, reason), operations in sorted(found.items(), key=lambda item: -len(item[1])):
        sources = _sources([operation.source for operation in operations])
        yield op, len(operations), _wholes(operations), reason, sources


def _wholes(operations: Iterable[Operation]) -> str:
    """Return the model's own operators, where they are not simply these."""
    pairs = ((short_name(each.origin), short_name(each.op)) for each in operations)
    return ", ".join(dict.fromkeys(whole for whole, part in pairs if whole != part))


def _sources(sources: Iterable[str | None]) -> str:
    """Return the first few lines, each with only its file and that file's folder."""
    lines = list(dict.fromkeys(_FOLDERS.sub("", source) for source in sources if source))
    more = [f"and {len(lines) - _SOURCES:,} more"] if lines[_SOURCES:] else []
    return "\n".join([*lines[:_SOURCES], *more])


def _title(method: Method, block: Block) -> str:
    place = "Host"
    if block.delegate is not None:
        place = f"Delegate {block.delegate} ({method.delegates[block.delegate].backend})"
    inside = f", in control-flow body {block.body}" if block.body else ""
    held = "" if block.delegate is None else ", ".join(method.delegates[block.delegate].modules)
    return (
        f"{place}: {_text.count(len(block.operations), 'operator')}{inside}{held and ' of '}{held}"
    )


def _style(method: Method, block: Block) -> str:
    if block.delegate is None:
        return "host"
    backends = list(dict.fromkeys(delegate.backend for delegate in method.delegates))
    return f"backend{backends.index(method.delegates[block.delegate].backend) % 3}"


def _strip(number: int, method: Method) -> Iterator[str]:
    """The whole method at a glance, each block as wide as its share of the operators."""
    yield '<div class="strip">'
    for index, block in enumerate(method.blocks):
        yield (
            f'<span class="{_style(method, block)}" style="flex: {len(block.operations)}" '
            f'data-show="shape-{number}-{index}" title="{escape(_title(method, block))}"></span>'
        )
    yield "</div>"


def _picture(number: int, method: Method) -> Iterator[str]:
    """The blocks from left to right in two lanes, joined by what crosses between them."""
    labels = [_labels(method, block) for block in method.blocks]
    widths = [20 + 7 * max(map(len, lines)) for lines in labels]
    lefts = [8]
    for width in widths:
        lefts.append(lefts[-1] + width + _GAP)
    tops = [_LANES[block.delegate is not None] for block in method.blocks]
    yield f'<div class="picture"><svg width="{lefts[-1]}" height="204" role="img">'
    for cut in method.cuts:
        x1, x2 = lefts[cut.source] + widths[cut.source] * 0.8, lefts[cut.target] + 14
        y1, y2 = tops[cut.source], tops[cut.target]
        if y1 == y2:  # From one delegate to another, over the top.
            bend = y1 - min(56, 24 + 4 * (cut.target - cut.source))
        else:
            y1, y2 = (y1 + _HEIGHT, y2) if y1 < y2 else (y1, y2 + _HEIGHT)
            bend = (y1 + y2) // 2
        size = _text.size(cut.nbytes)
        yield (
            f'<path d="M{x1:.0f},{y1} C{x1:.0f},{bend} {x2},{bend} {x2},{y2}" '
            f'stroke-width="{1 + math.log2(1 + cut.nbytes / 1024) / 3:.1f}">'
            f"<title>{_text.count(cut.tensors, 'tensor')}, {size}</title></path>"
        )
        if cut.target == cut.source + 1:
            height = bend + 4 if tops[cut.source] != tops[cut.target] else y1 - 26
            yield f'<text class="bytes" x="{(x1 + x2) / 2:.0f}" y="{height}">{size}</text>'
    for index, block in enumerate(method.blocks):
        left, top, middle = lefts[index], tops[index], lefts[index] + widths[index] // 2
        yield (
            f'<g id="shape-{number}-{index}" data-show="block-{number}-{index}">'
            f"<title>{escape(_title(method, block))}</title>"
            f'<rect class="{_style(method, block)}" x="{left}" y="{top}" width="{widths[index]}" '
            f'height="{_HEIGHT}" rx="6"/>'
        )
        for line, text in enumerate(labels[index], start=1):
            yield f'<text x="{middle}" y="{top + 17 * line + 1}">{escape(text)}</text>'
        yield "</g>"
    yield "</svg></div>"
    yield '<p class="hint">Delegates are above and the host below. Click a block for its nodes.</p>'


def _labels(method: Method, block: Block) -> tuple[str, str]:
    if block.delegate is not None:
        size = _text.count(len(block.operations), "operator")
        return f"delegate {block.delegate}: {size}", _span(method.delegates[block.delegate].modules)
    op, _ = Counter(operation.op for operation in block.operations).most_common(1)[0]
    more = f" +{len(block.operations) - 1}" if block.operations[1:] else ""
    return "host", short_name(op) + more


def _span(modules: Sequence[str]) -> str:
    """Name the first and the last module, by the ends of their names."""
    ends = [name if len(name) <= _LETTERS else "…" + name[-_LETTERS:] for name in modules[:1]]
    if modules[1:]:
        shared = len(shared_start([name.split(".") for name in modules]))
        ends.append(".".join(modules[-1].split(".")[shared:]))
    return (" to " if modules[2:] else ", ").join(ends)


def _details(title: str, body: str, attributes: str = "") -> str:
    return f"<details{attributes}><summary>{escape(title)}</summary>{body}</details>"


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{column}</th>" for column in columns)
    body = ("".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows)
    return f"<table><thead><tr>{head}</thead><tbody>{''.join(f'<tr>{r}' for r in body)}</table>"
