"""One model on every back end, and finding the nodes that a back end gets wrong."""
