"""A progress bar for a TensorRT build, which also lets Ctrl-C stop it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from trtkit.progress import progress
from trtkit.runtime import libraries

if TYPE_CHECKING:
    from tensorrt import IBuilderConfig


@contextmanager
def monitored(config: "IBuilderConfig", label: str) -> Iterator[None]:
    """Show the progress of the build that runs inside this block.

    Args:
        config: The build's settings, which get a progress monitor.
        label: The bar's text.

    Raises:
        KeyboardInterrupt: Ctrl-C was pressed, and the build has stopped.
    """
    trt = libraries.import_tensorrt()
    bar = progress(None, label, unit=" steps")

    class Monitor(trt.IProgressMonitor):  # type: ignore[name-defined]
        # Raised inside one of TensorRT's callbacks, KeyboardInterrupt would be lost.
        interrupted = False

        def interrupt(self) -> None:
            self.interrupted = True

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            pass

        def phase_finish(self, phase: str) -> None:
            pass

        def step_complete(self, phase: str, step: int) -> bool:
            try:
                bar.set_postfix_str(phase, refresh=False)
                bar.update()
            except KeyboardInterrupt:
                self.interrupt()
            return not self.interrupted  # False stops the build

    monitor = Monitor()
    config.progress_monitor = monitor
    with bar, _on_ctrl_c(monitor.interrupt):
        yield
    if monitor.interrupted:
        raise KeyboardInterrupt


@contextmanager
def _on_ctrl_c(handle: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    previous_handler = signal.signal(signal.SIGINT, lambda number, frame: handle())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
