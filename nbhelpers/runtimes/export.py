"""Released notebooks import from this path."""

from nbhelpers.runtimes.exporting.export import *  # noqa: F403
