"""Prepares the package's docstrings for the reference. Griffe reads them from the source."""

import re

import griffe

EXAMPLE = re.compile(r"^Example:\n(?P<body>(?:(?: {4}.*)?(?:\n|\Z))+)", re.MULTILINE)
SHOWN_SPECIAL_METHODS = ("__init__", "__call__")


class Docstrings(griffe.Extension):
    """Makes code of examples, and leaves out the members that nobody documented."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Make Python code of the indented lines that follow "Example:"."""
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(_fenced, obj.docstring.value)

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        """Leave out fields and methods such as `__repr__`, unless they have a docstring."""
        for name, member in list(cls.members.items()):
            if member.is_alias or member.docstring:
                continue
            is_minor_method = member.is_special and name not in SHOWN_SPECIAL_METHODS
            if is_minor_method or member.is_attribute:
                cls.del_member(name)


def _fenced(example: re.Match[str]) -> str:
    body = example["body"].strip("\n")
    if "```" not in body:
        body = f"    ```python\n{body}\n    ```"
    return f"Example:\n{body}\n\n"
