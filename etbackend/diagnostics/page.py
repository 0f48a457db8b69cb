"""An explanation as one HTML page. Every name in it is the user's text, and is escaped."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from etbackend import _text
from etbackend.diagnostics.placements import DELEGATE_COLUMNS, TENSOR_COLUMNS, Block, Method

_HEIGHT, _GAP = 44, 26  # Of a block, and between two of them.
_LANES = {True: 46, False: 150}  # The top of the delegates' lane, and of the host's.


def render(methods: Sequence[Method]) -> str:
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    parts = (part for number, method in enumerate(methods) for part in _method(number, method))
    return template.replace("<!-- methods -->", "\n".join(parts))


def _method(number: int, method: Method) -> Iterator[str]:
    yield f"<h1>{escape(method.name)}</h1><p>{escape(method.summary())}.</p>"
    if method.unrunnable:
        yield "<h2>It will not load: the host has no kernel for these</h2>"
        missing = [(r.operators(), r.reason, "\n".join(r.sources)) for r in method.unrunnable]
        yield _table(("operator", "why it is on the host", "source"), missing)
    yield from _strip(number, method)
    yield from _picture(number, method)
    if method.advice:
        yield "<h2>Add next</h2><ol>"
        yield from (f"<li>{escape(str(advice))}</li>" for advice in method.advice[:5])
        yield "</ol>"
    if method.refusals:
        yield "<h2>Why operators stayed on the host</h2>"
        rows = [
            (r.reason, str(r.count), r.operators(), "\n".join(r.sources)) for r in method.refusals
        ]
        yield _table(("reason", "nodes", "operators", "source"), rows)
    yield '<h2>Everything</h2><input type="search" placeholder="Filter by any text">'
    yield _details("Delegates", _table(DELEGATE_COLUMNS, (d.row() for d in method.delegates)))
    yield _details("Tensors", _table(TENSOR_COLUMNS, (tensor.row() for tensor in method.tensors)))
    for index, block in enumerate(method.blocks):
        rows = [(o.op, o.module, o.reason or "", o.source or "") for o in block.operations]
        table = _table(("operator", "module", "reason", "source"), rows)
        yield _details(_title(method, block), table, f' id="block-{number}-{index}"')


def _title(method: Method, block: Block) -> str:
    place = "Host"
    if block.delegate is not None:
        place = f"Delegate {block.delegate} ({method.delegates[block.delegate].backend})"
    inside = f", in control-flow body {block.body}" if block.body else ""
    return f"{place}: {_text.count(len(block.operations), 'operator')}{inside}"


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
    labels = [_labels(block) for block in method.blocks]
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


def _labels(block: Block) -> tuple[str, str]:
    if block.delegate is not None:
        return f"delegate {block.delegate}", _text.count(len(block.operations), "operator")
    op, _ = Counter(operation.op for operation in block.operations).most_common(1)[0]
    more = f" +{len(block.operations) - 1}" if block.operations[1:] else ""
    return "host", (op.split(".")[1] if "." in op else op) + more


def _details(title: str, body: str, attributes: str = "") -> str:
    return f"<details{attributes}><summary>{escape(title)}</summary>{body}</details>"


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{column}</th>" for column in columns)
    body = ("".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows)
    return f"<table><thead><tr>{head}</thead><tbody>{''.join(f'<tr>{r}' for r in body)}</table>"
