"""A serialised engine, and the metadata that is saved beside it."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtkit.errors import BadInput
from trtkit.paths import StrPath, atomic_write, existing_file
from trtkit.runtime import libraries

SCHEMA = 1
REBUILD = "Rebuild it on this machine with build_engine(onnx_path).save(path)."


@dataclass(frozen=True, repr=False)
class Plan:
    """A plan's bytes and how they were made. `reason` says why it was built, or that it was not."""

    data: bytes
    metadata: dict[str, Any] = field(default_factory=dict)
    cached: bool = False
    reason: str = ""

    def save(self, path: StrPath) -> Path:
        """Write the bare plan, which TensorRT loads by itself, and its metadata as PATH.json."""
        path = Path(path).expanduser()
        require_own_metadata(path)
        contents = {"bytes": len(self.data), "sha256": hashlib.sha256(self.data).hexdigest()}
        text = json.dumps({**self.metadata, "schema": SCHEMA, **contents}, indent=1)
        atomic_write(path, self.data)
        atomic_write(metadata_path(path), text.encode())
        return path

    @classmethod
    def load(cls, path: StrPath) -> "Plan":
        """Read a plan, with or without metadata, and refuse one that is not whole."""
        path = existing_file(path, "plan")
        plan = cls(path.read_bytes(), read_metadata(path), reason=f"read from {path.name}")
        plan.check(str(path))
        return plan

    def check(self, name: str) -> None:
        """Raise an error that says what is wrong, where the bytes or metadata show it."""
        if problem := self._problem():
            raise BadInput(f"{name} {problem}. {REBUILD}")

    def _problem(self) -> str | None:
        data = self.data
        length, library = libraries.read_plan_header(data) or (None, None)
        length = length or self.metadata.get("bytes")
        library = library or self.metadata.get("tensorrt")
        if not data:
            return "is empty"
        if data[1:4] != b"trt":  # every edition starts with a letter and these three
            is_onnx = data[0] == 0x08
            return "is an ONNX model, not a plan" if is_onnx else "is not a TensorRT plan"
        if len(data) < (length or 64):
            return f"is truncated: it has {len(data):,} of {length or 'at least 64'} bytes"
        if library and library != libraries.edition():
            return f"was built by another version, {library}; this is {libraries.edition()}"
        if self.metadata.get("sha256") not in (None, hashlib.sha256(data).hexdigest()):
            return "is damaged, or was replaced: it does not match the .json file beside it"
        return None

    @property
    def precision(self) -> str | None:
        return self.metadata.get("precision")

    def __repr__(self) -> str:
        size = f"{len(self.data) / 1e6:.1f} MB"
        card = f" for {self.metadata['runs_on']}" if "runs_on" in self.metadata else ""
        return f"{self.precision or 'A'} plan of {size}{card}: {self.reason}"


def metadata_path(plan: Path) -> Path:
    return plan.with_name(plan.name + ".json")


def require_own_metadata(plan: Path) -> None:
    """Refuse to write a plan whose .json would replace a file that describes no plan."""
    path = metadata_path(plan)
    if not path.exists():
        return
    with suppress(BadInput):
        if {"bytes", "sha256"} <= read_metadata(plan).keys():
            return
    raise BadInput(
        f"{path} is not a plan's metadata, and saving {plan.name} would replace it. "
        "Move it away, or choose another name."
    )


def read_metadata(plan: Path) -> dict[str, Any]:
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
