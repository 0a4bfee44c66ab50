"""For tests and notebooks alike: their order, the marks, and the count of skipped cells."""

import os
import tempfile
from pathlib import Path

import pytest

from nbhelpers.lesson.skip_cells import NEEDS, may_skip
from trtkit.runtime.capabilities import why_missing


def pytest_configure(config):
    if "NBHELPERS_SKIP_LOG" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["NBHELPERS_SKIP_LOG"] = str(Path(folder.name, "skipped"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Two workers each take half of the list. Start both on notebooks, so that they end together.

    Otherwise one gets them all, and is still in a long one when the other has nothing left to do.
    """
    if getattr(config, "workerinput", {}).get("workercount") == 2:
        notebooks = [item for item in items if item.path.suffix == ".ipynb"]
        tests = [item for item in items if item.path.suffix != ".ipynb"]
        even, odd = notebooks[::2], notebooks[1::2]
        middle = max(len(items) // 2 - len(even), 0)
        items[:] = [*even, *tests[:middle], *odd, *tests[middle:]]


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
