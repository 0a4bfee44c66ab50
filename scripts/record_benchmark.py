"""Benchmark TensorRT against torch.compile on one model, and replace its file in data/recorded.

    python scripts/record_benchmark.py resnet34
    python scripts/record_benchmark.py detr --coco COCO/instances_val2017.json COCO/val2017

Then run update_figures.py. To rehearse without a GPU, change the backend and write elsewhere:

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
    """Parse and check the command line. `out` defaults to the model's recorded file."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--coco", nargs=2, type=Path, metavar=("BOXES", "IMAGES"), help="for detr")
    parser.add_argument("--out", type=Path, help="write here, and leave the recorded file alone")
    parser.add_argument("--backend", action="append", help="time this one instead; needs --out")
    parser.add_argument("--batch-size", type=int, help="instead of the recorded one; needs --out")
    args = parser.parse_args(argv)

    problem = find_problem(args)
    if problem:
        parser.error(problem)
    if args.out is None:
        folder = UNSEEN_FOLDER if args.name in UNSEEN else TUNED_FOLDER
        args.out = folder / f"{args.name}.json"
    if args.out.is_dir() or not args.out.parent.is_dir():
        parser.error(f"{args.out} must name a file in a folder that exists")
    return args


def find_problem(args: argparse.Namespace) -> str | None:
    """Say why these arguments cannot be run here, if they cannot."""
    has_batch_size = args.batch_size is not None
    is_detr = args.name == "detr"
    if (args.backend or has_batch_size) and not args.out:
        return "with --backend or --batch-size it is another benchmark, so give --out"
    if has_batch_size and (args.batch_size < 1 or is_detr):
        return "--batch-size must be 1 or more, and detr takes none"
    if is_detr != bool(args.coco):
        return "detr is checked by its mAP, so it needs --coco; no other model takes that"
    if not args.backend and not machine.gpu():
        return "the benchmark needs a GPU. To rehearse, give --backend onnxruntime and --out"
    if MODELS[args.name].family == DIFFUSION and not find_spec("diffusers"):
        return f"{args.name} needs diffusers: .venv/bin/uv pip install diffusers"
    return None


def run_benchmark(args: argparse.Namespace) -> Results:
    """Load the model, and time it on each backend."""
    entry = MODELS[args.name]
    torch.manual_seed(0)
    if entry.load:
        model, inputs = entry.load(args.batch_size or entry.batch)
        metric = None
    else:
        import benchmark_detr  # Transformers takes seconds to import

        model, inputs, metric = benchmark_detr.load(*args.coco)
    default_backends = SEARCHED if entry.search_seconds else PLAIN
    return benchmark(
        model.eval(),
        inputs,
        name=args.name,
        backends=args.backend or default_backends,
        score=metric,
        search_seconds=entry.search_seconds,
        exact=False,  # every recorded search could use the approximate rules too
        results=Results(notes={"source": f"{entry.title}, {entry.inputs}"}, echo=True),
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if a row failed its check. That row is saved with the others."""
    args = arguments(argv)
    try:
        results = run_benchmark(args)
    except (NbhelpersError, OSError) as error:
        raise SystemExit(f"{args.name}: {error}") from error
    results.save(args.out)
    print(recommend(results))
    print(f"Wrote {args.out}")
    return 0 if all(passed(row) for row in results.rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
