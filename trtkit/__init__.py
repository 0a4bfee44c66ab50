"""A toolkit that takes a model to a checked, fast deployment. `nbhelpers` exports its names.

It never imports `nbhelpers` or Jupyter. Importing it loads neither PyTorch nor TensorRT.
"""
