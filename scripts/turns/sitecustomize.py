"""Loaded by every Python that side_by_side.py starts: makes timing wait for its turn."""

import os
import sys
import time
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any


def take_turns(timing: Any) -> None:
    """Have the module ask for the machine before it samples, and wait until the others stop."""
    from filelock import FileLock

    sample, turn = timing._sample, Path(os.environ["NBHELPERS_TURN_FILE"])

    def in_turn(*args: Any) -> None:
        with FileLock(f"{turn}.lock"):
            turn.write_text(str(os.getpid()))
            try:
                asked = time.monotonic()
                while turn.read_text() != f"{os.getpid()} go":
                    if time.monotonic() > asked + 60:
                        raise TimeoutError(f"side_by_side.py does not answer in {turn}.")
                    time.sleep(0.002)
                sample(*args)
            finally:
                turn.write_text("")

    timing._sample = in_turn


class Finder(PathFinder):
    """Patches the module once it is imported, so that other processes need not load PyTorch."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "trtkit.measure.timing":
            return None
        spec: Any = super().find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            take_turns(module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, Finder)
