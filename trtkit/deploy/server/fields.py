"""Reading the fields of a JSON request. Saved folders carry a copy."""

import json
from collections.abc import Collection
from typing import TypeAlias

from .refusals import NOT_A_TEXT, Refused

Fields: TypeAlias = dict[str, object]
Text: TypeAlias = str | tuple[str, str]  # one text, or a pair


def read_fields(body: bytes) -> Fields:
    """Parse a body.

    Returns:
        Its fields. JSON that is not an object has none, so the route goes on to name its keys.

    Raises:
        Refused: With 400 if it is not JSON.
    """
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refused(400, f"The body is not JSON: {error}") from None
    return fields if isinstance(fields, dict) else {}


def has_keys(fields: Fields, required: Collection[str], optional: Collection[str] = ()) -> bool:
    """Say whether `fields` has every required key, and no others but optional ones."""
    return fields.keys() - optional == set(required)


def require_keys(fields: Fields, required: list[str], optional: list[str]) -> None:
    """Refuse a request that lacks a key, or has one that would be ignored.

    Raises:
        Refused: With 422, naming the keys that the route takes.
    """
    if not has_keys(fields, required, optional):
        raise Refused(422, f"Send a JSON object with the keys {required}, and any of {optional}.")


def wants_truncation(fields: Fields) -> bool:
    """Say whether the request has `"truncate": true`."""
    return fields.get("truncate") is True


def read_count(fields: Fields, key: str) -> int | None:
    """Return a field that is a positive integer, or None if it is left out or null.

    Raises:
        Refused: With 422 if it is anything else.
    """
    value = fields.get(key)
    if value is None:
        return None
    if type(value) is not int or value < 1:
        raise Refused(422, f"{key} must be a positive integer.", key)
    return value


def read_texts(fields: Fields, key: str, most: int) -> list[str]:
    """Return a field that is one text or a list of them, as a list.

    Raises:
        Refused: With 422 if it holds anything but 1 to `most` strings.
    """
    value = fields[key]
    items = value if isinstance(value, list) else [value]
    if not 1 <= len(items) <= most:
        raise Refused(422, f"Send 1 to {most} texts in {key!r}, not {len(items)}.", key)
    texts = [item for item in items if isinstance(item, str)]
    if len(texts) != len(items):
        raise Refused(422, NOT_A_TEXT, key)
    return texts


def read_texts_or_pairs(fields: Fields, most: int) -> list[Text]:
    """Return a request's "text", each with its "text_pair" if there is one.

    Raises:
        Refused: With 422 if either is not 1 to `most` strings, or their numbers differ.
    """
    texts = read_texts(fields, "text", most)
    if "text_pair" not in fields:
        return list(texts)
    seconds = read_texts(fields, "text_pair", most)
    if len(seconds) != len(texts):
        raise Refused(422, "Send as many texts in 'text_pair' as in 'text'.", "text_pair")
    return list(zip(texts, seconds, strict=True))
