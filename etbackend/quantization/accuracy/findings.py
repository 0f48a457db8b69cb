"""What `quantize` did to keep a model's answers, as data and as text."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from etbackend import _text

METHOD_COLUMNS = ("method", "gain", "kept")
WIDE_COLUMNS = ("widened", "scheme", "multiplications")
_LISTED = 12  # Wide layers in the text. The page and the JSON have them all.


@dataclass(frozen=True)
class Gain:
    method: str
    gain: float
    """The figure with it, less that without."""
    is_kept: bool

    def row(self) -> list[str]:
        return [
            self.method,
            f"{self.gain:+.3g}" if abs(self.gain) >= 0.005 else "0",
            "yes" if self.is_kept else "no",
        ]


@dataclass(frozen=True)
class Wide:
    """A layer that was given a wider scheme."""

    layer: str
    scheme: str
    share: float
    """Of the multiplications."""

    def row(self) -> list[str]:
        return [self.layer, self.scheme, f"{self.share:.1%}"]


@dataclass(frozen=True)
class Point:
    """One choice of widths that was measured."""

    share: float
    figure: float


@dataclass(frozen=True)
class Findings:
    figure: float
    """The decibels, or the caller's metric."""
    goal: float
    plain: float
    """The figure with no method and nothing widened."""
    has_metric: bool
    decibels: float
    parts: Mapping[str, float]
    """The decibels of each output, and of each part of one that is joined."""
    samples: int
    held_out: int
    odd_samples: tuple[int, ...]
    """The calibration calls that have far larger values than the rest."""
    without_odd: float
    """The decibels of the rest."""
    has_choices: bool
    """Whether the model has a top-k, a threshold or the like, which was judged on its scores."""
    methods: tuple[Gain, ...]
    wide: tuple[Wide, ...]
    wide_share: float
    curve: tuple[Point, ...]
    verdict: str
    """What is at fault and what helps, if the goal was missed."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        kinds = {"methods": Gain, "wide": Wide, "curve": Point}
        rows = {key: tuple(kind(**row) for row in data[key]) for key, kind in kinds.items()}
        return cls(**{**data, **rows, "odd_samples": tuple(data["odd_samples"])})

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def shown(self, figure: float) -> str:
        return f"{figure:.4g}" if self.has_metric else f"{figure:.1f} dB"

    def summary(self) -> str:
        reached = f"{self.decibels:.1f} dB against float"
        if self.has_metric:
            reached = f"{self.shown(self.figure)} by the metric, and {reached},"
        share = f"{self.wide_share:.0%}" if self.wide_share >= 0.01 else "under 1%"
        widened = f", with {share} of the multiplications widened" if self.wide else ""
        return (
            f"{reached} on {_text.count(self.samples, 'sample')}{widened}. The goal was "
            f"{self.shown(self.goal)}, and plain rounding gave {self.shown(self.plain)}."
        )

    def lines(self) -> Iterator[str]:
        yield self.summary()
        if len(self.parts) > 1:
            worst = min(self.parts, key=self.parts.__getitem__)
            yield f"That is the worst of {len(self.parts)} parts: {worst}."
        if self.has_choices and not self.has_metric:
            yield "A choice, such as a top-k's, counts by its scores. It may turn where they tie."
        if self.methods:
            yield _text.table([METHOD_COLUMNS, *(each.row() for each in self.methods)])
        if self.wide:
            largest = sorted(self.wide, key=lambda each: -each.share)[:_LISTED]
            rows = (each.row() for each in self.wide if each in largest)
            yield _text.table([WIDE_COLUMNS, *rows])
        if self.wide[_LISTED:]:
            yield f"  and {len(self.wide) - _LISTED:,} more, with fewer multiplications"
        if self.verdict:
            yield self.verdict
