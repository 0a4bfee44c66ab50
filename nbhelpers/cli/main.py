"""Reading the command line. PyTorch is imported only once a command needs it."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from nbhelpers.cli import bench_flags
from nbhelpers.errors import NbhelpersError


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="nbhelpers", description="Tools of the TensorRT course.")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(module=module, usage_error=sub.error)
        return sub

    bench_flags.add(
        command("bench", "bench", "time a model on each back end, and check its answers")
    )
    command("doctor", "doctor", "say what runs on this machine, and how to fix what does not")
    fetch = command("fetch", "workshop", "download the course's models, for use offline")
    fetch.add_argument(
        "folder", type=Path, nargs="?", default=Path("models"), help="default: models"
    )
    init = command("init", "workshop", "copy the notebooks to a folder, keeping any that are there")
    init.add_argument("folder", type=Path)
    cache = command("cache", "upkeep", "list the cached engines")
    cache.add_argument("--clear", action="store_true", help="delete them")
    record = command("record", "upkeep", "run notebooks on a GPU; store their outputs and results")
    record.add_argument("notebooks", type=Path, nargs="+", metavar="NOTEBOOK")
    stale = command(
        "stale", "upkeep", "list notebooks whose code has changed since their recording"
    )
    stale.add_argument("notebooks", type=Path, nargs="*", metavar="NOTEBOOK", help="default: all")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 for success and 1 for a failure; a usage error exits with 2."""
    args = parser().parse_args(argv)
    if args.command == "bench" and (conflict := bench_flags.conflict(args)):
        args.usage_error(conflict)
    try:
        return int(getattr(import_module(f"nbhelpers.cli.{args.module}"), args.command)(args))
    except BrokenPipeError:  # nbhelpers bench --list-models | head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (NbhelpersError, OSError) as error:
        print(f"nbhelpers {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
