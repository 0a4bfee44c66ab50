"""DETR at 800x1056 for record_benchmark.py, with the mAP that judges it.

`nbhelpers bench` knows no metric for boxes, and closeness fails right engines: see notebook 10.

    python scripts/benchmark_detr.py COCO/instances_val2017.json COCO/val2017 detr.json
"""

import argparse
import io
import math
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision import ops, transforms

from nbhelpers import DETR, Metric, load_image, model_folder

IMAGES = 50
PREPARE = transforms.Compose(
    [
        transforms.Resize((800, 1056)),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def stated_size(entry: dict[str, Any], path: Path) -> tuple[int, int]:
    """Return the size that an image's boxes are measured in. Its file may have been resized."""
    width, height = load_image(path).size
    stated = entry.get("width") or width, entry.get("height") or height
    if not math.isclose(stated[0] / stated[1], width / height, rel_tol=0.02):
        raise SystemExit(f"{path} is {width, height} upright, but its boxes are for {stated}.")
    return stated


def map_metric(truth: Any, paths: dict[int, Path]) -> Metric:
    """Score a model on these images. Each is read when it is needed, to spare the memory."""
    sizes = {number: stated_size(truth.imgs[number], path) for number, path in paths.items()}

    def score(fn: Callable[..., Any], example: torch.Tensor) -> float:
        found = []
        for number, path in paths.items():
            image = PREPARE(load_image(path))[None]
            logits, boxes = (y[0].float().cpu() for y in fn(image.to(example))[:2])
            scores, labels = logits.softmax(-1)[:, :-1].max(-1)
            boxes = ops.box_convert(boxes, "cxcywh", "xywh") * torch.tensor(sizes[number] * 2)
            found.append(
                torch.column_stack([torch.full_like(scores, number), boxes, scores, labels])
            )
        with redirect_stdout(io.StringIO()):
            scorer = COCOeval(truth, truth.loadRes(torch.cat(found).numpy()), "bbox")
            scorer.params.imgIds = list(paths)
            for step in (scorer.evaluate, scorer.accumulate, scorer.summarize):
                step()
        return 100 * float(scorer.stats[0])

    return Metric("map", score, limit=0.5)


def load(boxes: Path, images: Path) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...], Metric]:
    """Return DETR, its input, and its mAP on the first images of a set in COCO's format."""
    truth, files = COCO(boxes), model_folder(DETR)
    entries = list(truth.imgs.values())[:IMAGES]
    paths = {entry["id"]: images / entry["file_name"].replace("\\", "/") for entry in entries}
    metric = map_metric(truth, paths)
    config = transformers.AutoConfig.from_pretrained(files, use_pretrained_backbone=False)
    model = transformers.DetrForObjectDetection.from_pretrained(files, config=config)
    return model, (PREPARE(load_image(paths[entries[0]["id"]]))[None],), metric


def main() -> int:
    import race  # which imports this module

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("boxes", help="COCO's JSON file of boxes")
    parser.add_argument("images", help=f"their folder; the first {IMAGES} are scored")
    parser.add_argument("out", help="the results file to write")
    args = parser.parse_args()
    return race.main(["detr", "--coco", args.boxes, args.images, "--out", args.out])


if __name__ == "__main__":
    raise SystemExit(main())
