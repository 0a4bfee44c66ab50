"""Notebook set-up, the cell gate, exercises and recording."""
