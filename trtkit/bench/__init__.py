"""One model on every backend, and finding the nodes that a backend gets wrong."""
