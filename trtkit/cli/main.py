"""Reading the command line. PyTorch is imported only once a command needs it."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from importlib import import_module

from nbhelpers.cli import bench_flags, model_flags
from nbhelpers.cli.model_flags import path
from nbhelpers.errors import NbhelpersError

COMMANDS = {  # each one's module, and what it does
    "bench": ("cli.bench", "time a model on each back end, and check its answers"),
    "export": ("cli.convert", "write a model as ONNX, and check the file"),
    "build": ("cli.convert", "build a TensorRT plan; TensorRT-RTX needs no GPU for it"),
    "find-fault": ("cli.convert", "cut a model down to the nodes that TensorRT gets wrong"),
    "verify": ("shipping.verify", "check a saved folder on this machine"),
    "doctor": ("cli.doctor", "say what runs on this machine, and how to fix what does not"),
    "fetch": ("cli.workshop", "download the course's models, for use offline"),
    "init": ("cli.workshop", "copy the notebooks to a folder, keeping any that are there"),
    "cache": ("cli.upkeep", "list the cached engines"),
    "record": ("cli.upkeep", "run notebooks on a GPU; store their outputs and results"),
    "stale": ("cli.upkeep", "list notebooks whose code has changed since their recording"),
}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="nbhelpers", description="Tools of the TensorRT course.")
    commands, flag = top.add_subparsers(dest="command", required=True, metavar="COMMAND"), {}
    for name, (module, summary) in COMMANDS.items():
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(module=module, usage_error=sub.error)
        flag[name] = sub.add_argument
    bench_flags.add(commands.choices["bench"])
    for name in ("export", "build", "find-fault"):
        flag[name]("file", type=path, nargs="?", metavar="FILE.onnx", help="or give --model")
        flag[name]("--out", type=path, metavar="FILE", required=name == "export")
        model_flags.add(commands.choices[name])
    model_flags.add_accuracy(commands.choices["build"])
    flag["build"]("--save", type=path, metavar="DIR", help="write a folder with run.py")
    flag["find-fault"]("--rules", nargs="+", metavar="RULE", help="rewrite as a +tuned row did")
    for name in ("export", "build"):
        flag[name]("--no-check", action="store_true", help="write it even if it cannot be checked")
    for name in ("build", "find-fault"):
        flag[name]("--no-workarounds", action="store_true", help="leave known faults in")
    for name in ("bench", "export", "build", "find-fault"):
        model_flags.add_older_spellings(commands.choices[name])
    flag["verify"]("folder", type=path, metavar="DIR")
    flag["fetch"]("folder", type=path, nargs="?", default="models", help="default: models")
    flag["init"]("folder", type=path)
    flag["cache"]("--clear", action="store_true", help="delete them")
    flag["record"]("notebooks", type=path, nargs="+", metavar="NOTEBOOK")
    flag["stale"]("notebooks", type=path, nargs="*", metavar="NOTEBOOK", help="default: all")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 for success and 1 for a failure; a usage error exits with 2."""
    args = parser().parse_args(argv)
    args.command_line = shlex.join(["nbhelpers", *(sys.argv[1:] if argv is None else argv)])
    flags = bench_flags if args.command == "bench" else model_flags
    if "model" in args and (conflict := flags.conflict(args)):
        args.usage_error(conflict)
    try:
        module = import_module(f"nbhelpers.{args.module}")
        return int(getattr(module, args.command.replace("-", "_"))(args))
    except BrokenPipeError:  # nbhelpers bench --list-models | head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (NbhelpersError, OSError) as error:
        print(f"nbhelpers {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
