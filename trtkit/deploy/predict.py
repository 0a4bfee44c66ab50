"""Answering files of texts, or folders of images, with a saved folder."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path
from typing import IO

from trtkit.deploy.manifest import MANIFEST, PROBES, Manifest, read_manifest
from trtkit.deploy.opening import open_folder
from trtkit.deploy.predict_inputs import list_images, read_texts
from trtkit.deploy.predict_outputs import (
    CsvWriter,
    JsonLinesWriter,
    NpyWriter,
    Writer,
    all_or_nothing,
)
from trtkit.deploy.tasks.pipeline import EMBEDDING, IMAGE_CLASSIFICATION, Item, Pipeline
from trtkit.deploy.tasks.probes import Probes
from trtkit.errors import BadInput
from trtkit.progress import progress


@dataclass
class Summary:
    """How many inputs were answered, how many of those were truncated, and how many had errors."""

    rows: int = 0
    truncated: int = 0
    errors: int = 0
    max_length: int | None = None


def predict_files(
    folder: Path, inputs: list[Path], out: Path, device: str | None = None
) -> Summary:
    """Write a row to `out` for each text or image, in order. Memory does not grow with the input.

    Args:
        folder: A saved folder that has a task.
        inputs: Files of texts, or images and folders of them.
        out: A .npy file for vectors, or a .csv or .jsonl file for labels.
        device: "cpu" runs the ONNX file of a folder that was saved for a GPU.

    Returns:
        The counts.

    Raises:
        BadInput: If the folder has no task, or a file cannot be used. `out` is then untouched.
        WrongAnswer: If the model gives NaN or infinity.
    """
    task = _task_of(folder)
    _require_usable_output(out, task, inputs)
    items: Iterable[Item]
    if task["kind"] == IMAGE_CLASSIFICATION:
        items = list_images(inputs)
        total = len(items)
    else:
        total = sum(1 for _ in read_texts(inputs))  # so a bad row is found before any work
        items = read_texts(inputs)
    if not total:
        raise BadInput(f"There are no texts in {', '.join(map(str, inputs))}.")

    print(f"Loading {folder}", flush=True)
    opened = open_folder(folder, device)
    assert opened.pipeline is not None
    for line in (*opened.manifest["caveats"], opened.notice):
        if line:
            print(line)
    print("Checking it on its probes", flush=True)
    Probes.load(folder / PROBES).check(opened.pipeline)

    print(f"Running {total:,} inputs", flush=True)
    with all_or_nothing(out) as file:
        return _run(opened.pipeline, items, total, _writer(file, out, task))


def _run(pipeline: Pipeline, items: Iterable[Item], total: int, writer: Writer) -> Summary:
    # The pipeline reads ahead of the writer. It is given a list whole, to decode it in processes.
    ahead, behind = (items, iter(items)) if isinstance(items, list) else tee(items)
    summary = Summary(max_length=pipeline.max_length)
    with progress(None, "Predicting", total=total) as bar:
        for chunk in pipeline.stream(ahead):
            count = len(chunk.predictions)
            writer.write(list(islice(behind, count)), chunk.predictions)
            summary.rows += count
            summary.truncated += chunk.truncated
            if pipeline.kind == IMAGE_CLASSIFICATION:
                summary.errors += sum("error" in answer for answer in chunk.predictions)
            bar.update(count)
    return summary


def _task_of(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    if not manifest:
        raise BadInput(f"{folder} is not a saved folder: it has no {MANIFEST} that can be read.")
    if "task" not in manifest:
        raise BadInput(
            f"{folder} has no task, so it takes only tensors. An embedding model, a reranker or a "
            "classifier gets one when it is saved by name, with --model and --save."
        )
    return manifest["task"]


def _require_usable_output(out: Path, task: Manifest, inputs: list[Path]) -> None:
    suffixes = [".npy"] if task["kind"] == EMBEDDING else [".csv", ".jsonl"]
    if out.is_dir() or out.suffix.lower() not in suffixes:
        raise BadInput(f"For {task['kind']}, --out must be a {' or '.join(suffixes)} file.")
    if out.exists() and any(path.exists() and path.samefile(out) for path in inputs):
        raise BadInput(f"{out} is what this command reads. Write to another file.")


def _writer(file: IO[bytes], out: Path, task: Manifest) -> Writer:
    if task["kind"] == EMBEDDING:
        return NpyWriter(file, task["width"])
    return CsvWriter(file) if out.suffix.lower() == ".csv" else JsonLinesWriter(file)
