"""`nbhelpers cache`."""

import argparse

from trtkit.paths import cache_entries, cache_folder
from trtkit.runtime import cache as engines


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
