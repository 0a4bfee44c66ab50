"""Released notebooks import from this path."""

from nbhelpers.runtimes.running.ort_runner import *  # noqa: F403
