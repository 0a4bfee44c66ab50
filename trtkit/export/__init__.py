"""From a PyTorch module to a checked graph, and from one precision to another."""
