"""The engine cache. An entry's name is a hash of everything that went into the plan."""

import hashlib
import json
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from trtkit.errors import BadInput
from trtkit.paths import cache_folder
from trtkit.runtime import cache_files
from trtkit.runtime.plan import Plan
from trtkit.runtime.plan_metadata import Metadata, metadata_path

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
    recipe: Metadata, source: Path, build: Callable[[], tuple[bytes, Metadata]]
) -> Plan:
    """Return a cached plan, or build and store it. Other builders of the same plan wait.

    Args:
        recipe: What the plan depends on: a value for each key of `CHANGES`.
        source: The ONNX file, whose name helps to say why a build was needed.
        build: Returns the plan's bytes, and what to add to its metadata.

    Returns:
        The plan. Its `reason` says why it was built, or that it was not.
    """
    key = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:32]
    path = cache_folder("engines", f"{key}.plan")
    with _locked(path):
        if metadata_path(path).exists():  # written last, so it marks a finished entry
            plan = _load(path)
            if plan is not None:
                return plan
            why = "the cached plan was damaged"
        else:
            why = _what_changed(recipe, source.name)

        started = time.perf_counter()
        data, details = build()
        seconds = time.perf_counter() - started
        origin = {"source": source.name, "build_s": seconds, "created": time.time()}
        reason = f"built in {seconds:.1f} s because {why}"
        plan = Plan(data, metadata=recipe | origin | details, reason=reason)
        _store(plan, path)
        return plan


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # a read-only cache can still be read
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        yield


def _load(path: Path) -> Plan | None:
    """Return the cached plan, or None if it is damaged."""
    with suppress(OSError):
        os.utime(path)  # trimming deletes what was used longest ago
    try:
        plan = Plan.load(path)
    except BadInput:
        return None
    return replace(plan, cached=True, reason="taken from the cache")


def _store(plan: Plan, path: Path) -> None:
    try:
        metadata_path(path).unlink(missing_ok=True)  # it may be damaged
        plan.save(path)
        cache_files.trim(keep=path)
    except OSError as error:
        warnings.warn(f"The plan was built but could not be cached: {error}", stacklevel=4)


def _what_changed(recipe: Metadata, source: str) -> str:
    """Compare with the closest earlier build of the same model, or of a file of the same name."""
    differences = []
    for entry in cache_files.entries():
        is_same_model = entry.get("model_sha256") == recipe["model_sha256"]
        if is_same_model or entry.get("source") == source:
            differences.append(_changed_keys(entry, recipe))
    closest = min(differences, key=len, default=[])
    if not closest:
        return "it was not in the cache"
    return " and ".join(CHANGES[key] for key in closest)


def _changed_keys(entry: Metadata, recipe: Metadata) -> list[str]:
    keys = [key for key in CHANGES if entry.get(key) != recipe[key]]
    if "precision" in keys and "model_sha256" in keys:
        keys.remove("model_sha256")  # it follows from the other
    return keys
