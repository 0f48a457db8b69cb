"""Writes the table of rules at the end of docs/legalization.md from the rules themselves."""

import inspect
from collections.abc import Iterator
from pathlib import Path

from etbackend.diagnostics.placements import short_name
from etbackend.rewrites import FAMILIES, forms, idioms, integer_idioms, integers
from etbackend.rewrites.rule import ANY, FLOATS, NUMBERS, Rule

PAGE = Path(__file__).resolve().parents[1] / "docs/legalization.md"
_START = "## The rules\n"
_DTYPES = {ANY: "any", FLOATS: "floats", NUMBERS: "floats, int32, int64"}


def page() -> str:
    """Return the page as it is down to the table, and the table as it should be."""
    prose = PAGE.read_text().partition(_START)[0]
    return prose + _START + "\n".join(_tables()) + "\n"


def _tables() -> Iterator[str]:
    yield "\n`python scripts/rules.py` writes these tables from the code."
    for module, rules in FAMILIES.items():
        yield f"\n### {module.__name__.rpartition('.')[2].capitalize()}\n"
        yield "| Operator | Becomes | Dtypes |\n| --- | --- | --- |"
        yield from (f"| {_operators(rule)} | {_result(rule)} | {_dtypes(rule)} |" for rule in rules)
    yield "\n### Several nodes at once\n"
    yield from (f"- {_result(idiom.rule)}" for idiom in (*idioms.RECOVERED, *idioms.ABSORBED))
    yield from (f"- In integers: {_result(idiom.rule)}" for idiom in integer_idioms.ALL)


def _operators(rule: Rule) -> str:
    if rule is forms.in_int32:
        return "Arithmetic, comparisons and movement on int64"
    if rule is integers.as_table:
        return "Any elementwise operator"
    names = [f"`{name}`" for name in sorted(set(map(short_name, rule.operators)))]
    return ", ".join(["Any elementwise operator"] * (rule in forms.FOR_ELEMENTWISE) + names)


def _result(rule: Rule) -> str:
    text = inspect.getdoc(rule.function) or ""
    return f"{text.rstrip('.')}. **Lossy,** as `{rule.name}`: {rule.limit}." if rule.limit else text


def _dtypes(rule: Rule) -> str:
    each = ", ".join(str(dtype).removeprefix("torch.") for dtype in rule.dtypes)
    return _DTYPES.get(tuple(rule.dtypes), each)


if __name__ == "__main__":
    PAGE.write_text(page())
