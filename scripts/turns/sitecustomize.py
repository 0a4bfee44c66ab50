"""Loaded by every Python that side_by_side.py starts: makes timing wait for its turn."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

TIMING_MODULE = "trtkit.measure.timing"
SAMPLER = "_sample"  # the function there that makes all the timed calls
ANSWER_SECONDS = 60


@contextmanager
def our_turn() -> Iterator[None]:
    """Ask side_by_side.py for the machine, and wait until it has suspended the other jobs."""
    from filelock import FileLock

    turn = Path(os.environ["NBHELPERS_TURN_FILE"])
    with FileLock(f"{turn}.lock"):
        turn.write_text(str(os.getpid()))
        try:
            deadline = time.monotonic() + ANSWER_SECONDS
            while turn.read_text() != f"{os.getpid()} go":
                if time.monotonic() > deadline:
                    raise TimeoutError(f"side_by_side.py does not answer in {turn}.")
                time.sleep(0.002)
            yield
        finally:
            turn.write_text("")


def take_turns(timing: ModuleType) -> None:
    """Make the timing module's sampler run only in our turn."""
    sample = getattr(timing, SAMPLER)

    def sample_in_turn(*args: object, **kwargs: object) -> object:
        with our_turn():
            return sample(*args, **kwargs)

    setattr(timing, SAMPLER, sample_in_turn)


class Finder(PathFinder):
    """Patches the module once it is imported, so that other processes need not load PyTorch."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != TIMING_MODULE:
            return None
        spec = super().find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            take_turns(module)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, Finder)
