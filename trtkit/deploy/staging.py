"""A variant of a model, written to a scratch folder and tried there before it is saved."""

import json
import runpy
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from trtkit.deploy import contents
from trtkit.deploy.manifest import EXAMPLES, MANIFEST, SCHEMA, TOKENIZER, Manifest, read_manifest
from trtkit.deploy.saved_model import SavedModel
from trtkit.deploy.standalone import copy_code
from trtkit.deploy.task_files import TaskWriter
from trtkit.errors import BadInput, WrongAnswer
from trtkit.export.inputs import ModelInputs
from trtkit.export.onnx_file import OnnxFile, input_spec
from trtkit.measure.compare import limit_for
from trtkit.measure.rows import Row, passed
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import copied, like
from trtkit.measure.trial import Trial
from trtkit.models.tasks import Task
from trtkit.progress import quietly

TIMING_SECONDS = 0.3
ROUNDS_AS = {"fp32": torch.float32, "bf16": torch.bfloat16}  # any other precision, as FP16
LARGEST_TOLERANCE = 1e30  # JSON has no infinity
NO_TASK = "This folder takes tensors only, since its inputs do not fit the model's preprocessing."


@dataclass
class Candidate:
    """A variant of a model that can be saved.

    Attributes:
        row: How it did.
        write: Stores it in a folder, and returns how run.py is to load it. None means: never save.
        inputs: Its timed inputs, with their ranges.
        tolerance: The error that it is allowed, if not its precision's own.
    """

    row: Row
    write: Callable[[Path], Manifest] | None
    inputs: ModelInputs
    tolerance: float | None


@dataclass
class SaveRequest:
    """What is to be saved, whichever variant is chosen.

    Attributes:
        trial: The model's test inputs, with the reference's outputs.
        outputs: The names of what the model returns.
        folder: Where to save it.
        source: Where the model came from.
        unchecked: Why its answers prove nothing, if they do not.
        caveats: What whoever checks the folder must be told.
        calibrated_on: The number of samples that a quantized variant has seen.
        task: What the model does from raw input.
    """

    trial: Trial
    outputs: list[str]
    folder: Path
    source: Manifest
    unchecked: str
    caveats: list[str]
    calibrated_on: int
    task: Task | None = None
    task_writer: TaskWriter | None = field(init=False)

    def __post_init__(self) -> None:
        self.task_writer = TaskWriter(self.task) if self.task else None


class Staged:
    """A candidate in the new folder `path`, with as much of saved.json as run.py needs.

    Attributes:
        manifest: That saved.json.
        caveats: What only this candidate's folder must say.
        task_check: How the check from raw input went, in words.
    """

    def __init__(self, request: SaveRequest, candidate: Candidate, path: Path) -> None:
        assert candidate.write
        self.request = request
        self.candidate = candidate
        self.row = candidate.row
        self.path = path
        self.caveats: list[str] = []
        self.task_check = ""

        path.mkdir()
        how = candidate.write(path)
        self.manifest = self._describe(how)
        contents.keep_calling_convention(self.manifest, read_manifest(request.folder))
        if request.task_writer and request.task_writer.fits(self.manifest):
            request.task_writer.describe(self.manifest)
        elif request.task_writer:
            self.caveats.append(NO_TASK)
        if self.tokenizer:
            shutil.copyfile(self.tokenizer, path / TOKENIZER)
        copy_code(path)
        (path / MANIFEST).write_text(json.dumps(self.manifest))

    @property
    def tokenizer(self) -> Path | None:
        """The model's own tokenizer.json, if it has one."""
        stated = self.request.source.get("tokenizer")
        if stated:
            return Path(stated)
        return self.request.task.tokenizer if self.request.task else None

    def check_and_time(self) -> None:
        """Load the folder as a user would, check it, time it, and store its examples.

        Raises:
            WrongAnswer: If its answers are not the reference's.
        """
        inputs = self.candidate.inputs.call
        with quietly():
            loaded = runpy.run_path(str(self.path / "run.py"))["model"]
            model = self._in_the_models_own_order(loaded)
            saved = self.request.trial.row(
                self.row["label"],
                model,
                *inputs,
                seconds=TIMING_SECONDS,
                tolerance=self.candidate.tolerance,
            )
            if not passed(saved):
                raise WrongAnswer(f"Its saved form is wrong. {saved['reason']}")
            answer = tensors_in(model(*copied(inputs)))
        for described, place in zip(self.manifest["outputs"], self._order("outputs"), strict=True):
            described |= _describe_tensor(described["name"], answer[place])
        self._write_examples(saved["excused"], answer)
        if "task" in self.manifest:
            self._write_probes(loaded, saved["excused"])
        self.row["saved_ms"] = saved["median_ms"]

    def store_examples(self, answer: list[Tensor] | None) -> None:
        """Store the examples of a candidate that is not timed, and check its task.

        Args:
            answer: What its graph gave for the timed input, or None if it has not run.
        """
        excused = self.row.get("excused", [])
        self._write_examples(excused, answer)
        if "task" in self.manifest:
            device = None if torch.cuda.is_available() else "cpu"
            self._write_probes(None if answer is None else SavedModel(self.path, device), excused)

    def _describe(self, how: Manifest) -> Manifest:
        candidate = self.candidate
        how |= {
            "device": self.row["device"],
            "cuda_graph": self.row["cuda_graph"],
            "compiles": how["kind"] == "torch_compile",
            "inputs": list(candidate.inputs.examples),
            "outputs": list(self.request.outputs),
        }
        inputs = []
        for spec, x in zip(candidate.inputs.specs, candidate.inputs.call, strict=True):
            ranges = {"min": spec.low, "max": spec.high, "multiple_of": spec.multiple_of}
            inputs.append(_describe_tensor(spec.name, x) | ranges | {"axes": [""] * x.ndim})
        expected = tensors_in(self.request.trial.cases()[0].expected)
        outputs = [
            _describe_tensor(name, y) for name, y in zip(how["outputs"], expected, strict=True)
        ]
        if (self.path / "model.onnx").exists():
            _add_what_the_file_states(OnnxFile(self.path / "model.onnx"), inputs, outputs)
        return {
            "schema": SCHEMA,
            "source": self.request.source,
            "inputs": inputs,
            "outputs": outputs,
            "run": how,
            "expected_outputs": "the reference's",
        }

    def _order(self, side: str) -> list[int]:
        """Return the place among the model's own of each of the folder's "inputs" or "outputs"."""
        return [self.manifest["run"][side].index(spec["name"]) for spec in self.manifest[side]]

    def _in_the_models_own_order(self, loaded: Callable[..., object]) -> Callable[..., object]:
        input_order = self._order("inputs")
        output_order = self._order("outputs")
        places = [output_order.index(place) for place in range(len(output_order))]

        def model(*given: Tensor) -> Tensor | tuple[Tensor, ...]:
            outputs = tensors_in(loaded(*[given[place] for place in input_order]))
            return outputs[0] if len(places) == 1 else tuple(outputs[place] for place in places)

        return model

    def _write_examples(self, excused: list[str], answer: list[Tensor] | None) -> None:
        """Store each case with the reference's outputs, but for those that a check `excused`.

        They passed by a metric, or differ only where they are padded. Of them only the timed one
        is kept, with the variant's own `answer`.
        """
        timed, *others = self.request.trial.cases()
        if timed.name in excused:
            timed = replace(timed, expected=answer)
            self.manifest["expected_outputs"] = "its own, as scored"
        others = [case for case in others if case.name not in excused]
        if "task" in self.manifest:  # the probes try its large shapes, and take no room
            others = [case for case in others if case.inputs[0].numel() <= timed.inputs[0].numel()]

        examples = []
        for case in (timed, *others):
            inputs = like(case.inputs, self.candidate.inputs.call)
            outputs = tensors_in(case.expected)
            example = {
                "name": case.name,
                "inputs": [inputs[place] for place in self._order("inputs")],
                "outputs": [outputs[place].cpu() for place in self._order("outputs")],
            }
            examples.append(example)
        content = examples[0] | {"others": examples[1:]}
        contents.write_archive(torch.save, content, self.path / EXAMPLES)
        tolerance = self.candidate.tolerance and min(self.candidate.tolerance, LARGEST_TOLERANCE)
        self.manifest["limits"] = {"tolerance": tolerance, "mismatch": self.request.trial.mismatch}

    def _write_probes(self, model: SavedModel | None, excused: list[str]) -> None:
        assert self.request.task_writer
        precision = ROUNDS_AS.get(str(self.row["precision"]), torch.float16)
        self.task_check = self.request.task_writer.write_probes(
            self.path,
            self.manifest | {"run": model.how} if model else self.manifest,
            model,
            tolerance=self.manifest["limits"]["tolerance"] or limit_for(precision),
            exact=not ("gate" in self.row and excused),
        )


def _add_what_the_file_states(
    file: OnnxFile, inputs: list[Manifest], outputs: list[Manifest]
) -> None:
    """Add the names of the inputs' axes, and the outputs' types."""
    axes = {spec.name: spec.axes for spec in file.specs}
    for described in inputs:
        described["axes"] = axes.get(described["name"]) or described["axes"]
    for described, value in zip(outputs, file.model.graph.output, strict=True):
        with suppress(BadInput):  # a file need not state its outputs' types
            described["dtype"] = str(input_spec(value).dtype).removeprefix("torch.")


def _describe_tensor(name: str, x: Tensor) -> Manifest:
    return {"name": name, "dtype": str(x.dtype).removeprefix("torch."), "shape": list(x.shape)}
