"""The exercises, and the checker that explains a wrong answer."""
