"""Helpers that keep the TensorRT notebooks short and their numbers true.

| For | Import from | For example |
|---|---|---|
| Benchmarking, and TensorRT itself | `nbhelpers` | `measure`, `compare`, `Trial`, `build_engine` |
| Preprocessing images | `nbhelpers.vision` | `load_classifier`, `ImageNetFolder`, `load_mnist` |
| Preprocessing and decoding speech | `nbhelpers.speech` | `read_manifest`, `transcribe` |
| Tables, plots and widgets | `nbhelpers.display` | `table`, `ladder`, `upload` |
| Running a lesson | `nbhelpers` | `setup` (in `lesson/`), `check` (in `exercises/`) |

`course/` has the commands that prepare and record the course. The machinery behind all of these is
the package `trtkit`. Names load on first use, so importing loads neither PyTorch nor TensorRT.
"""

from nbhelpers import lazy

# The names are in __init__.pyi, which editors and type checkers read too.
__getattr__, __dir__, __all__ = lazy.attach_stub(__name__, __file__)
