"""Saving a variant of a model in a folder that needs none of this package."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from trtkit.deploy import contents
from trtkit.deploy.folder import (
    EDITABLE,
    KERNELS,
    SERVER,
    files_in,
    fingerprints_in,
    has_own_server,
    replace_with,
)
from trtkit.deploy.manifest import (
    MANIFEST,
    TOKENIZER,
    Manifest,
    checksum,
    fingerprint,
    read_manifest,
)
from trtkit.deploy.staging import Candidate, SaveRequest, Staged
from trtkit.error_hints import explain
from trtkit.measure.memory import release_unused
from trtkit.measure.reports import report
from trtkit.measure.results import Results
from trtkit.measure.rows import Row, passed
from trtkit.measure.tensors import EIGHT_BITS

__all__ = ["Candidate", "SaveRequest", "save_fastest", "save_model"]

SAMPLES_IN_A_LIMIT = 10  # changed answers go both ways, so a few say little


def save_fastest(request: SaveRequest, candidates: list[Candidate], results: Results) -> None:
    """Save the candidate that is fastest in its saved form.

    Nothing is raised for a candidate that cannot be saved: its row gets a `save_error`.

    Args:
        request: What is being saved, and where.
        candidates: Every variant that was tried, the reference first.
        results: The rows for the folder's report.
    """
    rows = [candidate.row for candidate in candidates]
    with tempfile.TemporaryDirectory() as scratch:
        best = _fastest_as_saved(request, candidates, Path(scratch))
        if best is None:
            return
        reason = _reason_to_leave(request.folder, best.row, rows)
        if reason:
            best.row["save_error"] = reason
            return
        for row in rows:
            row["saved"] = row is best.row
        try:
            _finish(best, results)
        except Exception as error:  # a full disk, or a file put there in the meantime
            best.row["saved"] = False
            best.row["save_error"] = explain(error)


def save_model(request: SaveRequest, candidate: Candidate, answer: list[Tensor] | None) -> None:
    """Save one variant with no timing. It may be unable to run on this machine.

    Args:
        request: What is being saved, and where.
        candidate: The variant.
        answer: What its graph gave for the timed input, or None if it has not run.

    Raises:
        BadInput: If saving would destroy some of the user's work.
        WrongAnswer: If the folder's answers from raw input are not its library's.
    """
    with tempfile.TemporaryDirectory() as scratch:
        staged = Staged(request, candidate, Path(scratch, "staged"))
        staged.store_examples(answer)
        _finish(staged, Results([candidate.row]))


def _fastest_as_saved(
    request: SaveRequest, candidates: list[Candidate], scratch: Path
) -> Staged | None:
    """Time saved forms, the fastest row first, until no row left could beat the best."""
    right = [candidate for candidate in candidates if passed(candidate.row) and candidate.write]
    right.sort(key=lambda candidate: candidate.row["median_ms"])
    best = None
    for number, candidate in enumerate(right):
        row = candidate.row
        if best and best.row["saved_ms"] <= row["median_ms"]:
            break
        try:
            staged = Staged(request, candidate, scratch / str(number))
            staged.check_and_time()
        except Exception as error:  # it still has its row, and the next best is tried
            row["save_error"] = explain(error)
            continue
        if row["device"] == "cuda":
            release_unused()
        if best is None or row["saved_ms"] < best.row["saved_ms"]:
            best = staged
    return best


def _reason_to_leave(folder: Path, winner: Row, rows: list[Row]) -> str | None:
    """Never trade an earlier save for a worse one, when what was wanted has just failed."""
    earlier = read_manifest(folder).get("row", {}).get("label")
    broken = [row["label"] for row in rows if not passed(row) or "save_error" in row]
    only_the_reference_is_left = winner is rows[0] and len(broken) == len(rows) - 1
    if earlier and broken and (earlier in broken or only_the_reference_is_left):
        return f"{broken[0]} failed, so the earlier save in {folder} was left as it was."
    return None


def _finish(staged: Staged, results: Results) -> None:
    """Complete a staged folder, and put it in place."""
    folder = staged.request.folder
    manifest = staged.manifest
    earlier = read_manifest(folder)

    for bytecode in list(staged.path.rglob("__pycache__")):
        shutil.rmtree(bytecode)
    contents.keep_users_tokenizer(staged.path, folder, earlier)
    if has_own_server(folder):
        (staged.path / SERVER).unlink()
    manifest["versions"] = contents.write_requirements(manifest, staged.path, folder, earlier)
    _add_caveats(staged)
    _write_report(staged, results)
    manifest["gpu"] = results.machine.get("gpu")
    manifest["row"] = staged.row
    _add_hashes(manifest, staged.path)
    (staged.path / MANIFEST).write_text(json.dumps(manifest, indent=1))

    _back_up_unhashed_files(folder, staged.path, earlier)
    replace_with(folder, staged.path)
    if staged.task_check:
        print(staged.task_check, flush=True)


def _add_caveats(staged: Staged) -> None:
    request = staged.request
    row = staged.row
    unchecked = request.unchecked or (row["checked"] if row.get("unchecked") else "")
    multiples = [
        f"Input {spec['name']!r} fails at any sizes but multiples of {spec['multiple_of']}."
        for spec in staged.manifest["inputs"]
        if max(spec["multiple_of"], default=1) > 1
    ]
    caveats = [*request.caveats, *staged.caveats, unchecked, *multiples]
    caveats += _quantization_caveats(request, row)
    staged.manifest["caveats"] = [text for text in caveats if text]
    staged.manifest["unchecked"] = bool(unchecked)


def _quantization_caveats(request: SaveRequest, row: Row) -> Iterator[str]:
    if row["precision"] not in EIGHT_BITS or not request.calibrated_on:
        return
    yield f"Calibrated to {row['precision']} on the peaks of {request.calibrated_on} samples."
    judge = row.get("gate", f"a stated tolerance of {request.trial.tolerance}")
    count = row.get("images", 0 if "gate" in row else row["batch"])
    yield f"It was judged by {judge}, on {count or 'an unstated number of'} samples."
    if "gate" in row and count and count * row["limit"] / 100 < SAMPLES_IN_A_LIMIT:
        yield f"WARNING: that limit is under {SAMPLES_IN_A_LIMIT} samples, so luck may decide."


def _write_report(staged: Staged, results: Results) -> None:
    row = staged.row
    how = staged.manifest["run"]
    notes = [f"Saved: {row['label']}. To check it on this machine: python run.py"]
    notes += staged.manifest["caveats"]
    if staged.task_check:
        notes.append(staged.task_check)
    notes.append(contents.source_in_words(staged.request.source))
    if "rebuild" in how:
        tolerance = staged.manifest["limits"]["tolerance"]
        if tolerance is not None:
            how["rebuild"] += f" --tolerance {tolerance}"
        notes.append(f"For another GPU or TensorRT, run there, in this folder: {how['rebuild']}")
    report(results, staged.path / "report.md", notes, model=row["model"], batch=row["batch"])


def _add_hashes(manifest: Manifest, path: Path) -> None:
    """List the files. Text that a user may edit gets a fingerprint, and the rest a checksum."""
    manifest["files"] = sorted(files_in(path) - {MANIFEST})
    manifest["fingerprints"] = {}
    manifest["checksums"] = {}
    for name in manifest["files"]:
        if name.endswith(".py") or name in (*EDITABLE, TOKENIZER):
            manifest["fingerprints"][name] = fingerprint(path / name)
        elif name != "requirements.txt" and not KERNELS.fullmatch(name):
            manifest["checksums"][name] = checksum(path / name)


def _back_up_unhashed_files(folder: Path, staging: Path, earlier: Manifest) -> None:
    """Keep a copy of each file of an earlier release whose edits could not be noticed."""
    hashed = {*fingerprints_in(earlier), *earlier.get("checksums", ())}
    for name in {*EDITABLE, "model.onnx", "model.pt2"} - hashed:
        if name in earlier.get("files", ()) and (folder / name).exists():
            shutil.copy2(folder / name, staging / f"{name}.old")
