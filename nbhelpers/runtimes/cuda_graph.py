"""Released notebooks import from this path."""

from nbhelpers.runtimes.running.cuda_graph import *  # noqa: F403
