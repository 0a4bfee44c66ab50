"""Rewrite rules that match on a model's graph."""
