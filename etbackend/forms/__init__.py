"""Forms: the other ways in which a chip holds a value. docs/architecture.md has the recipe."""

from etbackend.backend.base import Backend
from etbackend.forms.form import Form
from etbackend.forms.integers import IntegerForm
from etbackend.forms.layout import Layout

FORMS: list[type[Form]] = [Layout, IntegerForm]
"""Those that a backend can ask for, from the nearest to an operator to the outermost."""


def forms_of(backend: Backend | None) -> tuple[Form, ...]:
    return tuple(filter(None, (form.of(backend) for form in FORMS))) if backend else ()
