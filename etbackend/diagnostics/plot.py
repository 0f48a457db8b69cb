"""The plot of each layer's signal-to-noise, as SVG."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from etbackend.diagnostics.placements import Layer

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
