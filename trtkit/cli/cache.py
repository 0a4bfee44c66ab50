"""`nbhelpers cache`, `record` and `stale`."""

import argparse

from nbhelpers.lesson import recording
from nbhelpers.paths import NOTEBOOKS, cache_entries, cache_folder
from nbhelpers.runtimes.building import cache as engines


def cache(args: argparse.Namespace) -> int:
    if args.clear:
        plans, decisions = engines.clear(), cache_entries("tuning", ".json")
        for decision in decisions:
            decision.unlink(missing_ok=True)
        print(f"Deleted {plans} plans and {len(decisions)} search decisions from {cache_folder()}")
        return 0
    entries = engines.entries()
    for entry in entries:
        line = "{source}: {precision}, {megabytes:.1f} MB, {tensorrt}, GPU {gpu}, shapes {shapes}"
        print(line.format(**entry, megabytes=entry["bytes"] / 1e6))
    print(f"{len(entries)} plans in {cache_folder('engines')}")
    return 0


def record(args: argparse.Namespace) -> int:
    for notebook in args.notebooks:
        recording.record(notebook)
        print(f"Recorded {notebook} and {recording.results_path(notebook).name}")
    return 0


def stale(args: argparse.Namespace) -> int:
    notebooks = args.notebooks or sorted(NOTEBOOKS.glob("[0-9]*.ipynb"))
    found = [f"{path.name}: {why}" for path in notebooks if (why := recording.why_stale(path))]
    print(*found or ["No recording is stale."], sep="\n")
    return 0
