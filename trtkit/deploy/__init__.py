"""The saved folder: writing it, its run.py, and verifying it."""
