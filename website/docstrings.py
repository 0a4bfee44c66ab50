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

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        """Leave out fields and methods such as `__repr__`, unless they have a docstring."""
        for name, member in list(cls.members.items()):
            minor = member.is_special and name not in ("__init__", "__call__")
            if not member.is_alias and not member.docstring and (minor or member.is_attribute):
                cls.del_member(name)
