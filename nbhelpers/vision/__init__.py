"""Image preprocessing: classifiers with their transforms, ImageNet folders and MNIST."""

from nbhelpers import lazy

# The names are in __init__.pyi, which editors and type checkers read too.
__getattr__, __dir__, __all__ = lazy.attach_stub(__name__, __file__)
