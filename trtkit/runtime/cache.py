"""The engine cache. An entry's name is a hash of everything that went into the plan."""

import hashlib
import json
import os
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trtkit.errors import BadInput
from trtkit.paths import cache_entries, cache_folder
from trtkit.runtime.plan import Plan, metadata_path, read_metadata

MAX_GB = 10  # NBHELPERS_CACHE_GB sets another cap
# What a plan depends on, and how a change in it is reported.
CHANGES = {
    "tensorrt": "the TensorRT version changed",
    "gpu": "the GPU changed",
    "precision": "the precision changed",
    "model_sha256": "the weights or the graph changed",
    "shapes": "the shapes changed",
    "options": "the build options changed",
}


def get_or_build(
    recipe: dict[str, Any], source: Path, build: Callable[[], tuple[bytes, dict[str, Any]]]
) -> Plan:
    """Return the cached plan for `recipe`, or build and store it. Other builders of it wait."""
    key = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:32]
    path = cache_folder("engines", f"{key}.plan")
    with ExitStack() as stack:
        with suppress(OSError):  # a read-only cache can still be read
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if metadata_path(path).exists():  # written last, so it marks a finished entry
            with suppress(OSError):
                os.utime(path)  # it has been used
            with suppress(BadInput):
                return replace(Plan.load(path), cached=True, reason="taken from the cache")
            why = "the cached plan was damaged"
        else:
            why = _what_changed(recipe, source.name)

        started = time.perf_counter()
        data, facts = build()
        seconds = time.perf_counter() - started
        metadata = {**recipe, "source": source.name, "build_s": seconds, "created": time.time()}
        plan = Plan(data, metadata | facts, reason=f"built in {seconds:.1f} s because {why}")
        try:
            metadata_path(path).unlink(missing_ok=True)  # it may be damaged
            plan.save(path)
            _trim(path)
        except OSError as error:
            warnings.warn(f"The plan was built but could not be cached: {error}", stacklevel=3)
        return plan


def entries() -> list[dict[str, Any]]:
    """Return the metadata of every cached plan, newest first."""
    found = []
    for path in cache_entries("engines", ".plan"):
        with suppress(BadInput, OSError):
            if metadata := read_metadata(path):
                found.append(metadata)
    return sorted(found, key=lambda metadata: -metadata.get("created", 0))


def clear() -> int:
    """Delete the cached plans that no process is working on, and return how many."""
    folder = cache_folder("engines")
    removed = sum(map(_delete, cache_entries("engines", ".plan")))
    for leftover in (*folder.glob(".*.partial"), *cache_entries("engines", ".kernels")):
        leftover.unlink(missing_ok=True)
    return removed


def _trim(newest: Path) -> None:
    """Delete the plans and kernels that were used longest ago, until the rest are under the cap."""
    try:
        room = 1e9 * float(os.environ.get("NBHELPERS_CACHE_GB") or MAX_GB)
    except ValueError:
        raise BadInput("NBHELPERS_CACHE_GB must be a number of gigabytes.") from None
    found = []
    for path in (*cache_entries("engines", ".plan"), *cache_entries("engines", ".kernels")):
        with suppress(FileNotFoundError):  # another process may be trimming too
            found.append((path.stat().st_mtime, path.stat().st_size, path))
    for _, size, path in sorted(found, reverse=True):
        room -= size
        if room < 0 and path != newest:
            _delete(path)


def _delete(path: Path) -> bool:
    """Delete an entry, unless another process is working on it."""
    with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=0):
        metadata_path(path).unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        return True
    return False


def _what_changed(recipe: dict[str, Any], source: str) -> str:
    """Compare with the closest earlier build of the same model, or of a file of the same name."""
    changes = [
        [key for key in CHANGES if entry.get(key) != recipe[key]]
        for entry in entries()
        if entry.get("source") == source or entry.get("model_sha256") == recipe["model_sha256"]
    ]
    for keys in changes:
        if "precision" in keys and "model_sha256" in keys:
            keys.remove("model_sha256")  # it follows from the other
    closest = min(changes, key=len, default=None)
    return " and ".join(CHANGES[key] for key in closest) if closest else "it was not in the cache"
