"""Reading the command line. PyTorch is imported only once a command needs it."""

from __future__ import annotations

import argparse
import gc
import os
import pkgutil
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from trtkit.cli import bench_flags, model_flags, predict, serve
from trtkit.cli.model_flags import path
from trtkit.errors import NbhelpersError

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
ALLOCATIONS_PER_COLLECTION = 50_000  # Python's own default is 700


def add_command(
    commands: Commands, name: str, handler: str, summary: str
) -> argparse.ArgumentParser:
    """Add a subcommand.

    Args:
        commands: Where to add it.
        name: What the user types.
        handler: "module:function", imported only when the command runs. The function takes the
            parsed arguments and returns the exit status.
        summary: One line for `--help`.

    Returns:
        The subcommand's parser, for its flags.
    """
    command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    command.set_defaults(handler=handler, usage_error=command.error)
    return command


def make_parser() -> tuple[argparse.ArgumentParser, Commands]:
    """Make the parser.

    Returns:
        A parser with the toolkit's commands, and the place to add more.
    """
    top = argparse.ArgumentParser(prog="nbhelpers", description="Tools of the TensorRT course.")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_bench(commands)
    _add_export(commands)
    _add_build(commands)
    _add_find_fault(commands)
    _add_verify(commands)
    _add_predict(commands)
    _add_serve(commands)
    _add_cache(commands)
    return top, commands


def _add_bench(commands: Commands) -> None:
    summary = "time a model on each backend, and check its answers"
    command = add_command(commands, "bench", "trtkit.cli.bench:bench", summary)
    bench_flags.add(command)


def _add_model(command: argparse.ArgumentParser) -> None:
    model_flags.add(command)
    command.add_argument("file", type=path, nargs="?", metavar="FILE.onnx", help="or give --model")


def _add_export(commands: Commands) -> None:
    summary = "write a model as ONNX, and check the file"
    command = add_command(commands, "export", "trtkit.cli.export:export", summary)
    _add_model(command)
    flag = command.add_argument
    flag("--out", type=path, metavar="FILE")
    flag("--save", type=path, metavar="DIR", help="write a folder that runs it on a CPU")
    flag("--no-check", action="store_true", help="write it even if it cannot be checked")


def _add_build(commands: Commands) -> None:
    summary = "build a TensorRT plan; TensorRT-RTX needs no GPU for it"
    command = add_command(commands, "build", "trtkit.cli.build:build", summary)
    _add_model(command)
    model_flags.add_accuracy(command)
    flag = command.add_argument
    flag("--out", type=path, metavar="FILE")
    flag("--save", type=path, metavar="DIR", help="write a folder with run.py")
    flag("--no-check", action="store_true", help="write it even if it cannot be checked")
    flag("--no-workarounds", action="store_true", help="leave known faults in")


def _add_find_fault(commands: Commands) -> None:
    summary = "cut a model down to the nodes that TensorRT gets wrong"
    command = add_command(commands, "find-fault", "trtkit.cli.find_fault:find_fault", summary)
    _add_model(command)
    flag = command.add_argument
    flag("--out", type=path, metavar="FILE", default="fault.onnx")
    flag("--rules", nargs="+", metavar="RULE", help="rewrite as a +tuned row did")
    flag("--no-workarounds", action="store_true", help="leave known faults in")


def _add_verify(commands: Commands) -> None:
    summary = "check a saved folder on this machine"
    command = add_command(commands, "verify", "trtkit.cli.verify:verify", summary)
    command.add_argument("folder", type=path, metavar="DIR")
    command.add_argument(
        "--device", choices=("cpu",), help="run a TensorRT folder's ONNX file on the CPU"
    )


def _add_predict(commands: Commands) -> None:
    summary = "run a saved folder on texts or images"
    predict.add_flags(add_command(commands, "predict", "trtkit.cli.predict:predict", summary))


def _add_serve(commands: Commands) -> None:
    summary = "serve a saved folder over HTTP"
    serve.add_flags(add_command(commands, "serve", "trtkit.cli.serve:serve", summary))


def _add_cache(commands: Commands) -> None:
    command = add_command(commands, "cache", "trtkit.cli.cache:cache", "list the cached engines")
    command.add_argument("--clear", action="store_true", help="delete them")


def run(parser: argparse.ArgumentParser, argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or else in `sys.argv`.

    Args:
        parser: What `make_parser` returned, perhaps with more commands.
        argv: The words after the program's name.

    Returns:
        0 for success and 1 for a failure. A usage error exits with 2.
    """
    words = sys.argv[1:] if argv is None else argv
    args = parser.parse_args(words)
    args.command_line = shlex.join(["nbhelpers", *words])
    if "model" in args:
        flags = bench_flags if args.command == "bench" else model_flags
        for conflict in flags.conflicts(args):
            args.usage_error(conflict)
    try:
        with _fewer_collections():
            return int(pkgutil.resolve_name(args.handler)(args))
    except BrokenPipeError:  # nbhelpers bench --list-models | head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (NbhelpersError, OSError) as error:
        print(f"nbhelpers {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Collect garbage less often: importing and tracing make millions of long-lived objects."""
    before = gc.get_threshold()
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*before)
