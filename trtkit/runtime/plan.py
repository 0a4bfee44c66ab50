"""A serialized engine, which TensorRT calls a plan."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trtkit.errors import BadInput
from trtkit.paths import StrPath, atomic_write, existing_file
from trtkit.runtime import libraries
from trtkit.runtime.plan_metadata import SCHEMA, Metadata, metadata_path, read_metadata

REBUILD = "Rebuild it on this machine with build_engine(onnx_path).save(path)."
MIN_BYTES = 64  # no whole plan is shorter
ONNX_FIRST_BYTE = 0x08  # the protobuf tag of ir_version


@dataclass(frozen=True, repr=False)
class Plan:
    """A plan's bytes, and how they were made.

    Attributes:
        data: The bytes, which TensorRT loads by itself.
        metadata: The library, GPU, precision, shapes and options that it was built with.
        cached: Whether it was taken from the cache.
        reason: Why it was built, or where it came from.

    Example:
        build_engine("model.onnx").save("model.plan")
        runner = TrtRunner(Plan.load("model.plan"))
    """

    data: bytes
    metadata: Metadata = field(default_factory=dict)
    cached: bool = False
    reason: str = ""

    @property
    def precision(self) -> str | None:
        """Such as "fp16"; None for a plan with no metadata."""
        return self.metadata.get("precision")

    def save(self, path: StrPath) -> Path:
        """Write the bare plan, and its metadata as PATH.json.

        Args:
            path: The file to write.

        Returns:
            That path.

        Raises:
            BadInput: PATH.json exists, and is not a plan's metadata.
        """
        path = Path(path).expanduser()
        require_own_metadata(path)
        contents = {"schema": SCHEMA, "bytes": len(self.data), "sha256": self._sha256()}
        text = json.dumps(self.metadata | contents, indent=1)
        atomic_write(path, self.data)
        atomic_write(metadata_path(path), text.encode())
        return path

    @classmethod
    def load(cls, path: StrPath) -> "Plan":
        """Read a plan, with its metadata if it has any.

        Args:
            path: The plan's file.

        Returns:
            The plan.

        Raises:
            BadInput: The file is missing, is not a whole plan, or is for another TensorRT.
        """
        path = existing_file(path, "plan")
        plan = cls(path.read_bytes(), read_metadata(path), reason=f"read from {path.name}")
        plan.check(str(path))
        return plan

    def check(self, name: str) -> None:
        """Refuse a plan whose bytes or metadata show that it cannot be loaded.

        Args:
            name: What to call the plan in the error.

        Raises:
            BadInput: Says what is wrong.
        """
        problem = self._problem()
        if problem:
            raise BadInput(f"{name} {problem}. {REBUILD}")

    def _problem(self) -> str | None:
        data = self.data
        if not data:
            return "is empty"
        if data[1:4] != b"trt":  # every edition starts with a letter and these three
            is_onnx = data[0] == ONNX_FIRST_BYTE
            return "is an ONNX model, not a plan" if is_onnx else "is not a TensorRT plan"

        length, library = _read_rtx_header(data)
        length = length or self.metadata.get("bytes")
        library = library or self.metadata.get("tensorrt")
        if len(data) < (length or MIN_BYTES):
            expected = length or f"at least {MIN_BYTES}"
            return f"is truncated: it has {len(data):,} of {expected} bytes"
        if library and library != libraries.edition():
            return f"was built by another version, {library}; this is {libraries.edition()}"
        stored_hash = self.metadata.get("sha256")
        if stored_hash is not None and stored_hash != self._sha256():
            return "is damaged, or was replaced: it does not match the .json file beside it"
        return None

    def _sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def __repr__(self) -> str:
        size = f"{len(self.data) / 1e6:.1f} MB"
        target = f" for {self.metadata['runs_on']}" if "runs_on" in self.metadata else ""
        return f"{self.precision or 'A'} plan of {size}{target}: {self.reason}"


def require_own_metadata(plan: Path) -> None:
    """Refuse to write a plan whose .json would replace a file that describes no plan.

    Args:
        plan: Where the plan is to be written.

    Raises:
        BadInput: Such a file is in the way.
    """
    path = metadata_path(plan)
    if not path.exists():
        return
    with suppress(BadInput):
        metadata = read_metadata(plan)
        if "bytes" in metadata and "sha256" in metadata:
            return
    raise BadInput(
        f"{path} is not a plan's metadata, and saving {plan.name} would replace it. "
        "Move it away, or choose another name."
    )


def _read_rtx_header(data: bytes) -> tuple[int | None, str | None]:
    """Return the length and the library that a TensorRT-RTX plan states. Others state neither."""
    has_known_header = len(data) >= 28 and data[:4] == b"vtrt" and data[8:12] == b"\x02\0\0\0"
    if not has_known_header:
        return None, None
    length = int.from_bytes(data[16:24], "little")
    version = ".".join(str(number) for number in data[24:28])
    return length, f"TensorRT-RTX {version}"
