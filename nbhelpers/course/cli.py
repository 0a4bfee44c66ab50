"""The `nbhelpers` command: the toolkit's subcommands, and the course's own."""

import argparse
from collections.abc import Sequence

from trtkit.cli import main as toolkit
from trtkit.cli.main import add_command
from trtkit.cli.model_flags import path
from trtkit.paths import NOTEBOOKS


def parser() -> argparse.ArgumentParser:
    """Return the parser of the whole command."""
    top, commands = toolkit.make_parser()

    summary = "say what runs on this machine, and how to fix what does not"
    add_command(commands, "doctor", "nbhelpers.course.doctor:doctor", summary)

    summary = "download the course's models, for use offline"
    command = add_command(commands, "fetch", "nbhelpers.course.workshop:fetch", summary)
    command.add_argument("folder", type=path, nargs="?", default="models", help="default: models")

    summary = "copy the notebooks to a folder, keeping any that are there"
    command = add_command(commands, "init", "nbhelpers.course.workshop:init", summary)
    command.add_argument("folder", type=path)

    summary = "run notebooks on a GPU; store their outputs and results"
    command = add_command(commands, "record", "nbhelpers.course.cli:record", summary)
    command.add_argument("notebooks", type=path, nargs="+", metavar="NOTEBOOK")

    summary = "list notebooks whose code has changed since their recording"
    command = add_command(commands, "stale", "nbhelpers.course.cli:stale", summary)
    command.add_argument("notebooks", type=path, nargs="*", metavar="NOTEBOOK", help="default: all")
    return top


def record(args: argparse.Namespace) -> int:
    """Run `nbhelpers record`."""
    from nbhelpers.course import recording
    from nbhelpers.course.notebook_file import results_path

    for notebook in args.notebooks:
        recording.record(notebook)
        print(f"Recorded {notebook} and {results_path(notebook).name}")
    return 0


def stale(args: argparse.Namespace) -> int:
    """Run `nbhelpers stale`."""
    from nbhelpers.course.staleness import why_stale

    notebooks = args.notebooks or sorted(NOTEBOOKS.glob("[0-9]*.ipynb"))
    reasons = {notebook.name: why_stale(notebook) for notebook in notebooks}
    lines = [f"{name}: {reason}" for name, reason in reasons.items() if reason]
    print("\n".join(lines) or "No recording is stale.")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 for success and 1 for a failure; a usage error exits with 2."""
    return toolkit.run(parser(), argv)
