"""`judge(actual, expected)`: the check that this folder's outputs are held to.

A server.py of your own can use it, to test that batching leaves its answers as they are.
"""

import runpy
from pathlib import Path

HERE = Path(__file__).resolve().parent
import_copy = runpy.run_path(str(HERE / "_trtkit" / "__init__.py"))["import_copy"]

judge = import_copy("measure.compare").compare_tensors
