"""Race both rivals' searches on DETR at 800x1056, with mAP on a COCO folder as the gate.

`nbhelpers bench` knows no metric for boxes, and closeness fails right engines: see notebook 10.

    python scripts/race_detr.py COCO/instances_val2017.json COCO/val2017 detr.json
"""

import argparse
import io
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision import ops, transforms

from nbhelpers import DETR, Metric, Results, benchmark, load_image, model_folder, passed, recommend

IMAGES = 50
RIVALS = ["tensorrt", "tensorrt+tuned", "torch.compile", "torch.compile+tuned"]
PREPARE = transforms.Compose(
    [
        transforms.Resize((800, 1056)),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def map_gate(truth: Any, images: dict[int, torch.Tensor]) -> Metric:
    def score(fn: Callable[..., Any], example: torch.Tensor) -> float:
        found = []
        for number, image in images.items():
            logits, boxes = (y[0].float().cpu() for y in fn(image.to(example))[:2])
            scores, labels = logits.softmax(-1)[:, :-1].max(-1)
            sides = torch.tensor([truth.imgs[number][side] for side in ("width", "height") * 2])
            boxes = ops.box_convert(boxes, "cxcywh", "xywh") * sides
            found.append(
                torch.column_stack([torch.full_like(scores, number), boxes, scores, labels])
            )
        with redirect_stdout(io.StringIO()):
            scorer = COCOeval(truth, truth.loadRes(torch.cat(found).numpy()), "bbox")
            scorer.params.imgIds = list(images)
            for step in (scorer.evaluate, scorer.accumulate, scorer.summarize):
                step()
        return 100 * float(scorer.stats[0])

    return Metric("map", score, limit=0.5)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("boxes", type=Path, help="COCO's JSON file of boxes")
    parser.add_argument("images", type=Path, help=f"their folder; the first {IMAGES} are scored")
    parser.add_argument("out", type=Path, help="the results file to write")
    args = parser.parse_args()
    truth, files = COCO(args.boxes), model_folder(DETR)
    images = {
        number: PREPARE(load_image(args.images / entry["file_name"]))[None]
        for number, entry in list(truth.imgs.items())[:IMAGES]
    }
    config = transformers.AutoConfig.from_pretrained(files, use_pretrained_backbone=False)
    model = transformers.DetrForObjectDetection.from_pretrained(files, config=config).eval()
    results = Results(notes={"source": f"{DETR}, scored on {len(images)} images"}, echo=True)
    first, gate = next(iter(images.values())), map_gate(truth, images)
    benchmark(model, first, name="DETR", backends=RIVALS, score=gate, results=results)
    results.save(args.out)
    print(recommend(results))
    return int(not all(map(passed, results.rows)))


if __name__ == "__main__":
    raise SystemExit(main())
