"""Programs that load a stored plan import from this path."""

from nbhelpers.runtimes.building.plan import *  # noqa: F403
