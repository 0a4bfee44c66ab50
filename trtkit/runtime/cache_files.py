"""Listing and deleting the engine cache's files. It imports nothing heavy."""

import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trtkit.errors import BadInput
from trtkit.paths import HASH_PATTERN, cache_entries, cache_folder
from trtkit.runtime.plan_metadata import Metadata, metadata_path, read_metadata

MAX_GB = 10  # NBHELPERS_CACHE_GB sets another cap


def entries() -> list[Metadata]:
    """Return the metadata of every cached plan, newest first."""
    found = []
    for path in cache_entries("engines", ".plan"):
        with suppress(BadInput, OSError):
            found.append(read_metadata(path))
    finished = [metadata for metadata in found if metadata]
    return sorted(finished, key=lambda metadata: metadata.get("created", 0), reverse=True)


def clear() -> int:
    """Delete the cached kernels, and the plans that no process is working on.

    Files that the cache did not write are left alone.

    Returns:
        How many plans were deleted.
    """
    deleted = [_delete(path) for path in cache_entries("engines", ".plan")]
    half_written = list(cache_folder("engines").glob(f".{HASH_PATTERN}.partial"))
    for path in half_written + cache_entries("engines", ".kernels"):
        path.unlink(missing_ok=True)
    return sum(deleted)


def trim(keep: Path) -> None:
    """Delete the plans and kernels that were used longest ago, until the rest are under the cap.

    Args:
        keep: A plan that stays, however large it is.

    Raises:
        BadInput: NBHELPERS_CACHE_GB is not a number.
    """
    room = _cap_in_bytes()
    files = []
    for path in cache_entries("engines", ".plan") + cache_entries("engines", ".kernels"):
        with suppress(FileNotFoundError):  # another process may be trimming too
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0 and path != keep:
            _delete(path)


def _cap_in_bytes() -> float:
    try:
        return 1e9 * float(os.environ.get("NBHELPERS_CACHE_GB") or MAX_GB)
    except ValueError:
        raise BadInput("NBHELPERS_CACHE_GB must be a number of gigabytes.") from None


def _delete(path: Path) -> bool:
    """Delete an entry, unless another process is working on it. Say whether it was deleted."""
    try:
        with FileLock(path.with_suffix(".lock"), timeout=0):
            metadata_path(path).unlink(missing_ok=True)
            path.unlink(missing_ok=True)
    except Timeout:
        return False
    return True
