"""Released notebooks import from this path."""

from nbhelpers.runtimes.exporting.quantize import *  # noqa: F403
