"""saved.json, and the hashes that it holds. Saved folders carry a copy."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import BadInput

MANIFEST = "saved.json"
TOKENIZER = "tokenizer.json"
EXAMPLES = "example.pt"
PROBES = "probes.pt"
SCHEMA = 1

Manifest = dict[str, Any]  # saved.json, or a part of it


def read_manifest(folder: Path) -> Manifest:
    """Return saved.json, or an empty dict if the folder has none that can be read."""
    with suppress(OSError, ValueError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if isinstance(manifest, dict) and isinstance(manifest.get("files"), list):
            return manifest
    return {}


def checksum(path: Path) -> str:
    """Return the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(path: Path) -> str:
    """Return a hash of a text file that a change of its line endings leaves as it is."""
    return hashlib.sha256(b"\n".join(path.read_bytes().splitlines())).hexdigest()


def require_intact(folder: Path, manifest: Manifest) -> None:
    """Check that each of the model's files is the one that was saved.

    Raises:
        BadInput: If one is missing or differs.
    """
    for name, saved in manifest.get("checksums", {}).items():
        path = folder / name
        if not path.exists() or checksum(path) != saved:
            raise BadInput(f"{path} is damaged, or has changed since it was saved.")
