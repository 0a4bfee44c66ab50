"""Prepares the package's docstrings for the reference. Griffe reads them from the source."""

import re
import textwrap
from typing import Any

import griffe

EXAMPLE = re.compile(r"^Example:\n((?:(?: {4}.*)?(?:\n|\Z))+)", re.MULTILINE)


def fenced(example: re.Match[str]) -> str:
    return f"\nExample:\n\n```python\n{textwrap.dedent(example[1]).strip()}\n```\n\n"


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Make Python code of the indented lines that follow "Example:"."""
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(fenced, obj.docstring.value)

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        """Leave out a class's fields that have no docstring: its signature shows them."""
        if attr.parent and attr.parent.is_class and not attr.docstring:
            attr.public = False
