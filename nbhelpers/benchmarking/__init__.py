"""One model on every back end: the function behind `nbhelpers bench`."""
