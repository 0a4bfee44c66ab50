"""Files that are copied, as they are, to the top of a saved folder."""
