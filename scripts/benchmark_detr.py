"""DETR at 800x1056 for record_benchmark.py, with the mAP that checks it.

`nbhelpers bench` knows no metric for boxes, and closeness fails right engines: see notebook 10.
"""

import io
import math
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision import ops, transforms

from nbhelpers import DETR, Metric, load_image, model_folder
from trtkit.runtime.cuda_graph import Run

NUM_IMAGES = 50
PREPROCESS = transforms.Compose(
    [
        transforms.Resize((800, 1056)),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def stated_size(truth: COCO, image_id: int, path: Path) -> tuple[int, int]:
    """Return the size that an image's boxes are measured in. Its file may have been resized."""
    width, height = load_image(path).size
    stated_width = truth.imgs[image_id].get("width") or width
    stated_height = truth.imgs[image_id].get("height") or height
    if not math.isclose(stated_width / stated_height, width / height, rel_tol=0.02):
        raise SystemExit(
            f"{path} is {width}x{height} upright, "
            f"but its boxes are for {stated_width}x{stated_height}."
        )
    return stated_width, stated_height


def detect(fn: Run, image: torch.Tensor, image_id: int, size: tuple[int, int]) -> torch.Tensor:
    """Return one image's detections as COCO's rows: id, x, y, width, height, score and class."""
    outputs = fn(image)
    logits = outputs[0][0].float().cpu()  # [queries, classes + 1]; the last is "no object"
    boxes = outputs[1][0].float().cpu()  # [queries, 4], as fractions of the image
    scores, labels = logits.softmax(-1)[:, :-1].max(-1)
    width, height = size
    boxes = ops.box_convert(boxes, "cxcywh", "xywh") * torch.tensor([width, height, width, height])
    return torch.column_stack([torch.full_like(scores, image_id), boxes, scores, labels])


def map_metric(truth: COCO, paths: dict[int, Path]) -> Metric:
    """Score a model on these images. Each is read when it is needed, to spare the memory."""
    sizes = {image_id: stated_size(truth, image_id, path) for image_id, path in paths.items()}

    def score(fn: Run, example: torch.Tensor) -> float:
        detections = []
        for image_id, path in paths.items():
            image = PREPROCESS(load_image(path))[None].to(example)
            detections.append(detect(fn, image, image_id, sizes[image_id]))
        with redirect_stdout(io.StringIO()):
            scorer = COCOeval(truth, truth.loadRes(torch.cat(detections).numpy()), "bbox")
            scorer.params.imgIds = list(paths)
            scorer.evaluate()
            scorer.accumulate()
            scorer.summarize()
        return 100 * float(scorer.stats[0])

    return Metric("map", score, limit=0.5)


def load(boxes: Path, images: Path) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...], Metric]:
    """Load DETR, and the first images of a data set in COCO's format.

    Args:
        boxes: COCO's JSON file of annotations.
        images: The folder of their images.

    Returns:
        The model, its example inputs, and its mAP on those images.
    """
    truth = COCO(boxes)
    entries = list(truth.imgs.values())[:NUM_IMAGES]
    paths = {entry["id"]: images / entry["file_name"].replace("\\", "/") for entry in entries}
    metric = map_metric(truth, paths)

    folder = model_folder(DETR)
    config = transformers.AutoConfig.from_pretrained(folder, use_pretrained_backbone=False)
    model = transformers.DetrForObjectDetection.from_pretrained(folder, config=config)
    example = PREPROCESS(load_image(paths[entries[0]["id"]]))[None]
    return model, (example,), metric
