"""`nbhelpers predict`."""

import argparse
import time

from trtkit.cli.model_flags import path


def add_flags(command: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    command.add_argument("folder", type=path, metavar="DIR", help="a saved folder with a task")
    command.add_argument(
        "inputs",
        type=path,
        nargs="+",
        metavar="INPUT",
        help="a .txt, .csv or .jsonl file of texts; or images, and folders of them",
    )
    command.add_argument(
        "--out",
        type=path,
        required=True,
        metavar="FILE",
        help=".npy for vectors; .csv or .jsonl for labels",
    )
    command.add_argument("--device", choices=["cpu"], help="run a GPU folder's ONNX file instead")


def predict(args: argparse.Namespace) -> int:
    """Run the command. It fails if no input at all could be read."""
    from trtkit.deploy.predict import predict_files

    started = time.perf_counter()
    summary = predict_files(args.folder, args.inputs, args.out, args.device)
    print(f"Wrote {summary.rows:,} rows to {args.out}, in {time.perf_counter() - started:.1f} s.")
    if summary.truncated:
        print(f"Truncated to {summary.max_length} tokens: {summary.truncated:,} of the texts.")
    if summary.errors:
        print(f"Unreadable: {summary.errors:,} of the images. Their rows have an error.")
    return 1 if summary.errors == summary.rows else 0
