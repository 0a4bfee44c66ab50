"""Released notebooks import from this path."""

from nbhelpers.runtimes.running.layers import *  # noqa: F403
