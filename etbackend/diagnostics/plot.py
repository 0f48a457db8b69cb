"""The plots of signal-to-noise, as SVG."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from etbackend.diagnostics.placements import Layer
from etbackend.quantization.accuracy.findings import Findings

_WIDTH, _HEIGHT, _LEFT, _TOP = 900, 200, 48, 24
_CEILING, _FLOOR = 100, -20  # Decibels. An exact layer would flatten all the others.
_WIDEST = 48  # Of one layer.


def noise(layers: Sequence[Layer]) -> Iterator[str]:
    """A bar for each layer alone, and a line for the model up to it."""
    numbers = [number for layer in layers for number in (layer.alone, layer.so_far)]
    top = min(_CEILING, max(10, 10 * math.ceil(max(numbers) / 10)))
    bottom = max(_FLOOR, min(0, 10 * math.floor(min(numbers) / 10)))
    step, worst = min(_WIDEST, _WIDTH / len(layers)), min(layers, key=lambda layer: layer.alone)
    right = _LEFT + step * len(layers)

    def y(decibels: float) -> float:
        return _TOP + _HEIGHT * (top - max(bottom, min(top, decibels))) / (top - bottom)

    size = f"0 0 {_LEFT + _WIDTH + 8} {_TOP + _HEIGHT + 26}"
    yield f'<div class="picture"><svg class="noise" viewBox="{size}" role="img">'
    for level in range(bottom, top + 1, 10 if top - bottom <= 70 else 20):
        yield f'<line x1="{_LEFT}" x2="{right:.1f}" y1="{y(level):.1f}" y2="{y(level):.1f}"/>'
        yield f'<text class="end" x="{_LEFT - 6}" y="{y(level) + 4:.1f}">{level} dB</text>'
    points = []
    for index, layer in enumerate(layers):
        left, ends = _LEFT + step * index, sorted((y(layer.alone), y(0)))
        points.append(f"{left + step / 2:.1f},{y(layer.so_far):.1f}")
        title = f"{layer.name}: {layer.alone:.1f} dB alone, {layer.so_far:.1f} dB so far"
        kind, height = "worst" if layer is worst else "backend0", max(1, ends[1] - ends[0])
        yield (
            f'<rect class="{kind}" x="{left + step * 0.1:.1f}" y="{ends[0]:.1f}" '
            f'width="{step * 0.8:.1f}" height="{height:.1f}"><title>{escape(title)}</title></rect>'
        )
        if layer is worst:
            side, x = ("end", left + step) if left > _WIDTH / 2 else ("start", left)
            low = _TOP + _HEIGHT + 17
            yield f'<text class="{side}" x="{x:.1f}" y="{low}">{escape(layer.name)}</text>'
    yield f'<polyline points="{" ".join(points)}"/></svg></div>'
    yield (
        '<p class="hint">Each bar is one layer alone, on the inputs that it has in float. The line '
        "is the model so far. Higher is better, and the worst layer is marked.</p>"
    )


def widths(found: Findings) -> Iterator[str]:
    """The figure of each choice of widths, against its share of the multiplications."""
    figures = [found.goal, *(point.figure for point in found.curve)]
    top, bottom = max(figures), min(figures)

    def x(share: float) -> str:
        return f"{2 * _LEFT + (_WIDTH - 2 * _LEFT) * share:.1f}"

    def y(figure: float) -> str:
        return f"{_TOP + _HEIGHT * (top - figure) / (top - bottom or 1):.1f}"

    size = f"0 0 {_LEFT + _WIDTH + 8} {_TOP + _HEIGHT + 26}"
    yield f'<div class="picture"><svg class="noise" viewBox="{size}" role="img">'
    for share in (0, 0.25, 0.5, 0.75, 1):
        yield f'<line x1="{x(share)}" x2="{x(share)}" y1="{_TOP}" y2="{_TOP + _HEIGHT}"/>'
        yield f'<text x="{x(share)}" y="{_TOP + _HEIGHT + 20}">{share:.0%}</text>'
    far = [level for level in (top, bottom) if abs(level - found.goal) > (top - bottom) / 10]
    for level in (found.goal, *far):
        kind = "goal" if level == found.goal else ""
        yield f'<line class="{kind}" x1="{x(0)}" x2="{x(1)}" y1="{y(level)}" y2="{y(level)}"/>'
        words = f"{kind} {found.shown(level)}"
        yield f'<text class="end" x="{x(-0.012)}" y="{y(level)}" dy="4">{words}</text>'
    yield f'<polyline points="{" ".join(f"{x(p.share)},{y(p.figure)}" for p in found.curve)}"/>'
    for point in found.curve:
        is_chosen = math.isclose(point.share, found.wide_share) and point.figure == found.figure
        yield (
            f'<circle class="{"worst" if is_chosen else "backend0"}" cx="{x(point.share)}" '
            f'cy="{y(point.figure)}" r="{6 if is_chosen else 4}">'
            f"<title>{found.shown(point.figure)} with {point.share:.1%}</title></circle>"
        )
    yield (
        '</svg></div><p class="hint">Each dot is a choice of widths that was measured, by its '
        "share of the multiplications that are widened. The one that was taken is marked.</p>"
    )
