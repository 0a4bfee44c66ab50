"""Load the saved model: `from run import model`. To check it on its examples: `python run.py`.

If saved.json has a task, `model.predict(texts_or_images)` gives the answers.

Call `model` with tensors or NumPy arrays, by position or by name; saved.json lists them.
`model.named(...)` returns the outputs in a dict. The first call at each shape is slow, so call
`model.prepare(...)` at start-up with every shape that you will serve.
"""

import runpy
from pathlib import Path

HERE = Path(__file__).resolve().parent
import_copy = runpy.run_path(str(HERE / "_trtkit" / "__init__.py"))["import_copy"]
saved_model = import_copy("deploy.saved_model")

model = saved_model.SavedModel(HERE)
check = saved_model.check

if __name__ == "__main__":
    check(model)
