"""The layers that the rewrite rules insert."""
