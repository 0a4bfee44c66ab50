"""Take a model from its name to `predict` and `serve`, and set each against its own library.

    python scripts/benchmark_tasks.py intfloat/e5-small-v2 --out data/tasks/e5-small-v2.json
    python scripts/benchmark_tasks.py resnet50 --images PHOTOS --out data/tasks/resnet50.json

With a GPU it builds an FP16 TensorRT folder, and without one it exports an ONNX Runtime folder.
Flags that it does not know, such as --weights, go to that command.
"""

import argparse
import csv
import json
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import torch
from task_rivals import Rival, library_rival, make_items

from nbhelpers import compare, measure
from trtkit import machine
from trtkit.deploy.manifest import read_manifest
from trtkit.deploy.tasks.pipeline import EMBEDDING, IMAGE_CLASSIFICATION, RERANKING

NBHELPERS = [sys.executable, "-m", "nbhelpers"]
CHECKED = 256  # items that are held to the library in FP32
SERVED = 16  # items that are sent to the server


def timed_command(*words: object) -> float:
    """Run an nbhelpers command, and return its seconds."""
    started = time.perf_counter()
    subprocess.run([*NBHELPERS, *map(str, words)], check=True)
    return time.perf_counter() - started


def as_numbers(predictions: Any) -> np.ndarray:
    """Return vectors as they are, and a classifier's answers as their scores."""
    if isinstance(predictions, np.ndarray):
        return predictions
    return np.array([float(answer["score"]) for answer in predictions], np.float32)


def error_of(predictions: Any, expected: np.ndarray) -> float:
    """Return the worst item's relative error, which must be within FP16's limit."""
    numbers = as_numbers(predictions)[: len(expected)]
    return compare(numbers, expected[: len(numbers)], tolerance=0.03).require().error


def predict_by_command(folder: Path, kind: str, items: Sequence[Any]) -> tuple[Any, float]:
    """Return what `nbhelpers predict` writes for the items, and its seconds."""
    inputs = items
    if kind != IMAGE_CLASSIFICATION:
        inputs = [folder.with_name("texts.jsonl")]
        sides = [[item] if isinstance(item, str) else item for item in items]
        records = [dict(zip(("text", "text_pair"), side, strict=False)) for side in sides]
        inputs[0].write_text("".join(json.dumps(record) + "\n" for record in records))
    out = folder.with_name("out.npy" if kind == EMBEDDING else "out.csv")
    seconds = timed_command("predict", folder, *inputs, "--out", out)
    if kind == EMBEDDING:
        return np.load(out), seconds
    with out.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file)), seconds


@contextmanager
def serving(folder: Path) -> Iterator[Callable[[str, bytes, str], Any]]:
    """Start `nbhelpers serve`, and yield a function that posts to it."""
    command = [*NBHELPERS, "serve", str(folder), "--port", "0", "--stop-with-parent"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout
        url = server.stdout.readline().decode().split()[-1]

        def post(route: str, body: bytes, content_type: str) -> Any:
            request = Request(url + route, body, {"Content-Type": content_type})
            return json.load(build_opener(ProxyHandler({})).open(request, timeout=600))

        yield post


def ask_server(post: Callable[[str, bytes, str], Any], kind: str, item: Any) -> Any:
    """Return one item's vector or score, through its task's own route."""
    if kind == IMAGE_CLASSIFICATION:
        return post("/predict", item.read_bytes(), "image/jpeg")["score"][0]

    def post_json(route: str, **fields: object) -> Any:
        return post(route, json.dumps(fields | {"truncate": True}).encode(), "application/json")

    if kind == EMBEDDING:
        return post_json("/v1/embeddings", model="any", input=item)["data"][0]["embedding"]
    if kind == RERANKING:
        reply = post_json("/rerank", query=item[0], documents=[item[1]])
        return reply["results"][0]["relevance_score"]
    return post_json("/predict", text=item)["score"][0]


def compare_speed(model: Any, rival: Rival, items: Sequence[Any]) -> dict[str, float]:
    """Time `model.predict`, and the library at each of its batch sizes. Check both."""
    expected = rival.reference(items[:CHECKED])
    ours = measure(lambda: model.predict(items), repetitions=3, batch=len(items))
    theirs = {}
    for size in rival.batch_sizes:
        timing = measure(lambda size=size: rival.run(items, size), repetitions=1, batch=len(items))
        error_of(timing.output, expected)
        theirs[size] = timing.per_second
    best = max(theirs, key=theirs.__getitem__)
    return {
        "items": len(items),
        "per_second": ours.per_second,
        "error": error_of(ours.output, expected),
        "library_per_second": theirs[best],
        "library_batch": best,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--images", type=Path, help="a folder of JPEG files, for an image model")
    parser.add_argument("--count", type=int, default=8192, help="items in a timed job (8192)")
    parser.add_argument("--weights", type=Path, help="a checkpoint of a timm model")
    parser.add_argument("--out", type=Path, required=True)
    args, further = parser.parse_known_args()
    if args.weights:
        further += ["--weights", args.weights]

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "saved")
        command = ["build", "--precision", "fp16"] if torch.cuda.is_available() else ["export"]
        save_s = timed_command(*command, "--model", args.model, *further, "--save", folder)
        kind = read_manifest(folder)["task"]["kind"]
        rival = library_rival(kind, args.model, args.weights)
        jobs = make_items(kind, args.count, args.images)
        items = next(iter(jobs.values()))[:CHECKED]
        expected = rival.reference(items)

        written, predict_s = predict_by_command(folder, kind, items)
        started = time.perf_counter()
        with serving(folder) as post:
            serve_s = time.perf_counter() - started
            served = np.array([ask_server(post, kind, item) for item in items[:SERVED]], np.float32)
        record = {
            "model": args.model,
            "task": kind,
            "library": rival.name,
            "machine": machine.describe(),
            "seconds": {"save": save_s, "predict": predict_s, "server start": serve_s},
            "errors": {"predict": error_of(written, expected), "serve": error_of(served, expected)},
        }
        print(json.dumps(record), flush=True)
        model = runpy.run_path(str(folder / "run.py"))["model"]
        record["jobs"] = {name: compare_speed(model, rival, job) for name, job in jobs.items()}

    print(json.dumps(record["jobs"]))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
