"""Opening a saved folder of any release, to run its model. Saved folders carry a copy."""

import io
import json
import runpy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import BadInput, Unavailable, brief
from . import saved_model
from .manifest import EXAMPLES, MANIFEST, SCHEMA, Manifest, require_intact
from .tasks.factory import make_pipeline, read_tokenizer
from .tasks.pipeline import Pipeline

Example = dict[str, Any]  # its "inputs" and "outputs", and in later releases its "name"


@dataclass
class OpenFolder:
    """A saved folder, ready to run.

    Attributes:
        model: The `model` of its run.py.
        manifest: Its saved.json, with "inputs", "outputs", "run" and "limits" in every release.
        examples: The stored calls, the timed one first.
        pipeline: The steps from raw input to an answer, if it has a task.
        notice: A line that the user must see, or "".
    """

    model: Any
    manifest: Manifest
    examples: list[Example]
    pipeline: Pipeline | None
    notice: str
    own_check: Callable[[Any], None] | None

    def check(self) -> None:
        """Run the folder's own check, which raises an error if an answer has changed."""
        if self.own_check:
            with redirect_stdout(io.StringIO()):
                self.own_check(self.model)


def open_folder(folder: Path, device: str | None = None) -> OpenFolder:
    """Load a saved folder through its own run.py, which its owner may have edited.

    Args:
        folder: The saved folder.
        device: "cpu" runs the ONNX file of a folder that was saved for a GPU, without its run.py.

    Returns:
        The model, with what describes it.

    Raises:
        BadInput: If a file is missing or damaged, or run.py fails.
        Unavailable: If the folder has nothing that runs on `device`.
    """
    with _explained(f"{MANIFEST} cannot be read"):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        is_first_format = "inputs" not in manifest
        saved_for = manifest["row" if is_first_format else "run"]["device"]
    if manifest.get("schema") != SCHEMA:
        raise BadInput(f"{folder} was saved by a newer nbhelpers. Upgrade it.")
    with _explained(f"{EXAMPLES} cannot be read"):
        first = torch.load(folder / EXAMPLES, map_location="cpu", weights_only=True)
    require_intact(folder, manifest)
    if is_first_format:
        manifest |= _describe_first_format(first, manifest)

    if device in (None, saved_for):
        # In the first format, run.py's check runs only under the name __main__.
        run_name = "__main__" if is_first_format else None
        with _explained("run.py fails"), redirect_stdout(io.StringIO()):
            script = runpy.run_path(str(folder / "run.py"), run_name=run_name)
            model = script["model"]
        own_check = script.get("check")
        notice = ""
    elif device == "cpu" and not is_first_format:
        with _explained("model.onnx does not run on the CPU"):
            model = saved_model.SavedModel(folder, device)
        manifest["run"] = model.how
        own_check = saved_model.check
        notice = "Running model.onnx in ONNX Runtime on the CPU. The GPU engine is NOT being run."
    else:
        raise Unavailable(f"{folder} runs only on {saved_for}. Save it again to run on {device}.")

    with _explained("Its task cannot be loaded"):
        pipeline = make_pipeline(model, manifest, read_tokenizer(folder, manifest))
    examples = [first, *first.get("others", ())]
    return OpenFolder(model, manifest, examples, pipeline, notice, own_check)


def _describe_first_format(example: Example, manifest: Manifest) -> Manifest:
    """Describe a folder whose saved.json lists no inputs. It takes its example's shapes."""
    inputs = [
        {
            "name": f"input_{number}",
            "dtype": str(x.dtype).removeprefix("torch."),
            "min": list(x.shape),
            "max": list(x.shape),
        }
        for number, x in enumerate(example["inputs"])
    ]
    return {
        "inputs": inputs,
        "outputs": [{"name": f"output_{number}"} for number in range(len(example["outputs"]))],
        "run": manifest["row"],
        "limits": {"tolerance": manifest["row"].get("tolerance")},
    }


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has its own errors, and run.py is the user's to edit
        raise BadInput(f"{problem}: {brief(error, 600)}") from error
