"""Where the shipped data and the caches live, and how files are read and written safely."""

import os
import shutil
import uuid
from pathlib import Path

from platformdirs import user_cache_path

from trtkit.errors import BadInput

StrPath = str | os.PathLike[str]

PACKAGE = Path(__file__).resolve().parent
# A wheel carries data/ and notebooks/ inside the package; a checkout has them beside it.
_ROOT = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent
DATA = _ROOT / "data"
NOTEBOOKS = _ROOT / "notebooks"
DOCS = _ROOT / "docs"


def cache_folder(*parts: str) -> Path:
    """Return a folder inside the cache, which NBHELPERS_CACHE moves. It may not exist yet."""
    root = os.environ.get("NBHELPERS_CACHE") or user_cache_path("nbhelpers")
    return Path(root).expanduser().joinpath(*parts)


def cache_entries(folder: str, suffix: str) -> list[Path]:
    """List the cache's own files of one kind. Their names are hashes, unlike a user's."""
    return list(cache_folder(folder).glob("[0-9a-f]" * 32 + suffix))


def recording_to() -> str | None:
    """Return the file for a notebook's results while `nbhelpers record` runs it, or else None."""
    return os.environ.get("NBHELPERS_RECORD_TO") or None


def existing_file(path: StrPath, kind: str) -> Path:
    """Return `path`, or raise an error that says which kind of file was expected there."""
    path = Path(path).expanduser()
    if not path.is_file():
        problem = "is a folder, not a file" if path.is_dir() else "does not exist"
        raise BadInput(f"The {kind} {path} {problem}.")
    return path


def is_stream(path: StrPath) -> bool:
    """Say whether `path` is "-", a pipe or a device, which can be written only once."""
    path = Path(path).expanduser()
    special = path.exists() and not (path.is_file() or path.is_dir())
    return str(path) in ("-", "/dev/stdout", "/dev/stderr") or special


def atomic_write(path: StrPath, content: bytes) -> Path:
    """Write a file so that a reader finds the old content or all of the new, never a part.

    A link is followed, a file keeps its mode, and "-" is standard output.
    """
    path = Path(path).expanduser()
    if is_stream(path):
        with open(os.dup(1) if str(path) == "-" else path, "ab") as stream:
            stream.write(content)
        return path
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return path
