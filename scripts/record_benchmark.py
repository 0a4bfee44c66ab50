"""Repeat a recorded race of TensorRT against torch.compile, and replace its file in data/recorded.

    python scripts/record_benchmark.py resnet34
    python scripts/record_benchmark.py detr --coco COCO/instances_val2017.json COCO/val2017

Then run update_figures.py. To rehearse without a GPU, change the race and write it elsewhere:

    python scripts/record_benchmark.py minilm --backend onnxruntime --batch-size 2 --out minilm.json
"""

import argparse
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from benchmark_models import DIFFUSION, MODELS, UNSEEN
from report_benchmarks import TUNED_FOLDER, UNSEEN_FOLDER

from nbhelpers import NbhelpersError, Results, benchmark, passed, recommend
from trtkit import machine

PLAIN = ["tensorrt", "torch.compile"]
SEARCHED = ["tensorrt", "tensorrt+tuned", "torch.compile", "torch.compile+tuned"]


def arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--coco", nargs=2, type=Path, metavar=("BOXES", "IMAGES"), help="for detr")
    parser.add_argument("--out", type=Path, help="write here, and leave the recorded race alone")
    parser.add_argument("--backend", action="append", help="race this one instead; needs --out")
    parser.add_argument("--batch-size", type=int, help="instead of the race's own; needs --out")
    args = parser.parse_args(argv)
    if (args.backend or args.batch_size is not None) and not args.out:
        parser.error("with --backend or --batch-size it is another race, so give --out")
    if args.batch_size is not None and (args.batch_size < 1 or args.name == "detr"):
        parser.error("--batch-size must be 1 or more, and detr takes none")
    if (args.name == "detr") != bool(args.coco):
        parser.error("detr is judged by its mAP, so it needs --coco; no other race takes that")
    if not (args.backend or machine.gpu()):
        parser.error("a race needs a GPU. To rehearse, give --backend onnxruntime and --out")
    if MODELS[args.name].family == DIFFUSION and not find_spec("diffusers"):
        parser.error(f"{args.name} needs diffusers: .venv/bin/uv pip install diffusers")
    folder = UNSEEN_FOLDER if args.name in UNSEEN else TUNED_FOLDER
    args.out = args.out or folder / f"{args.name}.json"
    if args.out.is_dir() or not args.out.parent.is_dir():
        parser.error(f"{args.out} must name a file in a folder that exists")
    return args


def race(args: argparse.Namespace) -> Results:
    entry, metric = MODELS[args.name], None
    torch.manual_seed(0)
    if entry.load:
        model, inputs = entry.load(args.batch_size or entry.batch)
    else:
        import benchmark_detr  # Transformers takes seconds to import

        model, inputs, metric = benchmark_detr.load(*args.coco)
    return benchmark(
        model.eval(),
        inputs,
        name=args.name,
        backends=args.backend or (SEARCHED if entry.search_seconds else PLAIN),
        score=metric,
        search_seconds=entry.search_seconds,
        results=Results(notes={"source": f"{entry.title}, {entry.inputs}"}, echo=True),
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if a row failed its check. That row is saved with the others."""
    args = arguments(argv)
    try:
        results = race(args)
    except (NbhelpersError, OSError) as error:
        raise SystemExit(f"{args.name}: {error}") from error
    results.save(args.out)
    print(recommend(results), f"Wrote {args.out}", sep="\n")
    return int(not all(map(passed, results.rows)))


if __name__ == "__main__":
    raise SystemExit(main())
