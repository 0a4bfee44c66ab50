"""`nbhelpers cache`. It only lists and deletes files, so it imports nothing heavy."""

import argparse

from trtkit.paths import cache_entries, cache_folder
from trtkit.runtime import cache_files


def cache(args: argparse.Namespace) -> int:
    """Run the command.

    Args:
        args: The parsed flags.

    Returns:
        The exit status.
    """
    if args.clear:
        _clear()
    else:
        _list()
    return 0


def _clear() -> None:
    plans = cache_files.clear()
    decisions = cache_entries("tuning", ".json")
    for decision in decisions:
        decision.unlink(missing_ok=True)
    print(f"Deleted {plans} plans and {len(decisions)} search decisions from {cache_folder()}")


def _list() -> None:
    entries = cache_files.entries()
    for entry in entries:
        print(
            f"{entry['source']}: {entry['precision']}, {entry['bytes'] / 1e6:.1f} MB, "
            f"{entry['tensorrt']}, GPU {entry['gpu']}, shapes {entry['shapes']}"
        )
    print(f"{len(entries)} plans in {cache_folder('engines')}")
