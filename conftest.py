"""For tests and notebooks alike: their order, the marks, and the count of skipped cells."""

import os
import tempfile
from pathlib import Path

import pytest

from nbhelpers.lesson.gate import NEEDS, may_skip
from nbhelpers.runtimes.running.self_test import why_missing


def pytest_configure(config):
    if "NBHELPERS_SKIP_LOG" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["NBHELPERS_SKIP_LOG"] = str(Path(folder.name, "skipped"))


def pytest_collection_modifyitems(items):
    """Notebook 04 goes first, so that the speech tests find its fitted model in the cache."""
    items.sort(key=lambda item: item.path.name != "04_citrinet_asr.ipynb")


def pytest_runtest_setup(item):
    for need in NEEDS:
        if item.get_closest_marker(need) and (reason := why_missing(need)):
            (pytest.skip if may_skip(need) else pytest.fail)(f"needs {NEEDS[need]}: {reason}")


def pytest_terminal_summary(terminalreporter):
    log = Path(os.environ["NBHELPERS_SKIP_LOG"])
    skipped = log.read_text().split() if log.exists() else []
    terminalreporter.write_line(
        f"Notebook cells skipped: {skipped.count('gpu')} that need a GPU, "
        f"{skipped.count('builder')} that need TensorRT's builder"
    )
