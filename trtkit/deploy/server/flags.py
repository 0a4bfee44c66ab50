"""The server's command-line flags. Saved folders carry a copy."""

import argparse
from pathlib import Path


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `nbhelpers serve` and a folder's `server.py` share.

    Args:
        parser: The parser of either command.
    """
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one (8000)")
    parser.add_argument(
        "--batches",
        type=int,
        nargs="+",
        default=(),
        metavar="N",
        help="let tensor requests share a call, padded to one of these batch sizes",
    )
    parser.add_argument(
        "--lengths",
        type=int,
        nargs="+",
        default=(),
        metavar="N",
        help="pad their tokens to one of these lengths, or to the greatest saved",
    )
    parser.add_argument(
        "--device",
        choices=["cpu"],
        help="run a TensorRT folder's ONNX file on the CPU, to test a client",
    )
    parser.add_argument(
        "--stop-with-parent", action="store_true", help="stop when standard input is closed"
    )


def folder_path(text: str) -> Path:
    """Turn an argument into a path, with `~` expanded."""
    return Path(text).expanduser()
