"""The .json file beside a plan. Listing the cache reads it, so this imports nothing heavy."""

import json
from pathlib import Path
from typing import Any

from trtkit.errors import BadInput

SCHEMA = 1

Metadata = dict[str, Any]


def metadata_path(plan: Path) -> Path:
    """Return where the metadata of the file `plan` is kept: its whole name, plus ".json"."""
    return plan.with_name(plan.name + ".json")


def read_metadata(plan: Path) -> Metadata:
    """Read a plan's metadata.

    Args:
        plan: The plan's own file.

    Returns:
        The metadata, which is empty if there is no such file.

    Raises:
        BadInput: The file is damaged, or has another schema.
    """
    path = metadata_path(plan)
    if not path.exists():
        return {}
    try:
        metadata = json.loads(path.read_bytes())
    except ValueError:
        metadata = None
    if not isinstance(metadata, dict) or metadata.get("schema") != SCHEMA:
        raise BadInput(
            f"{path} is damaged, or is from a newer nbhelpers. Upgrade, or move it away to load "
            "the plan unchecked."
        )
    return metadata
