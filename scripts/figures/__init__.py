"""The text of each block of figures in the README and the manual. update_figures.py writes it."""
