"""Where the shipped data and the caches live, and how files are read and written safely."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path

from trtkit.errors import BadInput

StrPath = str | os.PathLike[str]

PACKAGE = Path(__file__).resolve().parent
# A wheel carries data/ and notebooks/ inside the package; a checkout has them beside it.
_ROOT = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent
DATA = _ROOT / "data"
NOTEBOOKS = _ROOT / "notebooks"
DOCS = _ROOT / "docs"
HASH_PATTERN = "[0-9a-f]" * 32  # a glob for the names that the cache gives its files


def cache_folder(*parts: str) -> Path:
    """Return a path inside the cache, which NBHELPERS_CACHE moves.

    Args:
        *parts: The folders below the cache's own, and perhaps a file's name.

    Returns:
        The path, which may not exist yet.
    """
    root = os.environ.get("NBHELPERS_CACHE") or user_cache_path("nbhelpers")
    return Path(root).expanduser().joinpath(*parts)


def cache_entries(folder: str, suffix: str) -> list[Path]:
    """List the cache's own files of one kind. Their names are hashes, unlike a user's.

    Args:
        folder: A folder of the cache, such as "engines".
        suffix: How the names end, such as ".plan".

    Returns:
        The files, in no order.
    """
    return list(cache_folder(folder).glob(HASH_PATTERN + suffix))


def recording_to() -> str | None:
    """Return the file for a notebook's results while `nbhelpers record` runs it, or else None."""
    return os.environ.get("NBHELPERS_RECORD_TO") or None


def existing_file(path: StrPath, kind: str) -> Path:
    """Check that a file exists.

    Args:
        path: The user's path, which may start with "~".
        kind: What to call the file in an error, such as "plan".

    Returns:
        The expanded path.

    Raises:
        BadInput: It does not exist, or is a folder.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        problem = "is a folder, not a file" if path.is_dir() else "does not exist"
        raise BadInput(f"The {kind} {path} {problem}.")
    return path


def is_stream(path: StrPath) -> bool:
    """Say whether `path` is "-", a pipe or a device, which can be written only once."""
    path = Path(path).expanduser()
    if str(path) in ("-", "/dev/stdout", "/dev/stderr"):
        return True
    return path.exists() and not path.is_file() and not path.is_dir()


def atomic_write(path: StrPath, content: bytes) -> Path:
    """Write a file so that a reader finds the old content or all of the new, never a part.

    Args:
        path: Where to write. A link is followed, a file keeps its mode, and "-" is standard output.
        content: All that the file will hold.

    Returns:
        The expanded path.

    Raises:
        OSError: The write failed. The old file is as it was.
    """
    path = Path(path).expanduser()
    if is_stream(path):
        destination = os.dup(1) if str(path) == "-" else path
        with open(destination, "ab") as stream:
            stream.write(content)
        return path
    with atomic_file(path) as file:
        file.write(content)
    return path


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path`, in one step, if the block ends well."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
