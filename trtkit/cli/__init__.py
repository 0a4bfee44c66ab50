"""The `nbhelpers` command."""
