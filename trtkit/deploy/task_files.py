"""Adding a task to a folder that is being saved, checked from raw input against its library."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from trtkit.deploy.contents import write_archive
from trtkit.deploy.manifest import PROBES, Manifest
from trtkit.deploy.tasks.factory import make_pipeline
from trtkit.deploy.tasks.pipeline import (
    EMBEDDING,
    IMAGE_CLASSIFICATION,
    Answer,
    Model,
    Pipeline,
)
from trtkit.deploy.tasks.probes import Probes
from trtkit.errors import WrongAnswer
from trtkit.models.task_probes import image_probes, text_probes
from trtkit.models.tasks import Task
from trtkit.progress import quietly

FP32_TOLERANCE = 1e-3  # for the same FP32 model on the same CPU, where only preprocessing differs


@dataclass
class TaskWriter:
    """Writes one model's task into staged folders. The library answers the probes only once."""

    task: Task
    _probes: dict[int | None, Probes] = field(default_factory=dict)  # by where texts are cut

    def fits(self, manifest: Manifest) -> bool:
        """Say whether the folder takes what the task's preprocessing gives."""
        inputs = {spec["name"]: spec for spec in manifest["inputs"]}
        if inputs.keys() != self.task.shapes.keys():
            return False
        if self.task.kind != IMAGE_CLASSIFICATION:
            return True
        ((name, (_, wanted, _)),) = self.task.shapes.items()
        sizes = zip(inputs[name]["min"][1:], wanted[1:], inputs[name]["max"][1:], strict=True)
        return all(low <= size <= high for low, size, high in sizes)

    def describe(self, manifest: Manifest) -> None:
        """Add the task to saved.json, once its preprocessing has given the library's answers.

        Raises:
            WrongAnswer: If it does not.
        """
        manifest["task"] = self._settings(manifest)
        for spec in manifest["inputs"][-1:]:
            if spec["name"] == "token_type_ids" and not manifest["task"]["needs_pairs"]:
                spec["optional"] = True
        length = manifest["task"].get("max_length")
        if length not in self._probes:
            self._probes[length] = self._check_preprocessing(manifest)
        outputs = self._probes[length].outputs
        manifest["task"]["width"] = outputs.shape[1]
        if self.task.kind == EMBEDDING:
            lengths = outputs.norm(dim=1)
            manifest["task"]["normalized"] = torch.allclose(lengths, torch.ones(()), atol=1e-3)

    def write_probes(
        self, folder: Path, manifest: Manifest, model: Model | None, tolerance: float, exact: bool
    ) -> str:
        """Run the probes through the finished model, and store them.

        Args:
            folder: The staged folder.
            manifest: Its saved.json.
            model: Its model, or None if that cannot run here.
            tolerance: The error that the model's precision is allowed.
            exact: False if a task metric has judged the model in place of its outputs. The probes
                then hold the model's own answers.

        Returns:
            How the check went, in words.

        Raises:
            WrongAnswer: If the model's answers are not the library's.
        """
        probes = replace(self._probes[manifest["task"].get("max_length")], tolerance=tolerance)
        outcome = f"The preprocessing gives the answers of {probes.reference}."
        if model is not None:
            pipeline = self._pipeline(model, manifest)
            if pipeline.batching.shapes:
                print(f"Preparing and checking {len(pipeline.batching.shapes)} shapes", flush=True)
            if not exact:
                own = pipeline.run(pipeline.preprocess(probes.items))[pipeline.output]
                probes.outputs = torch.from_numpy(own)
                probes.reference = "the model's own answers, as they were scored"
            outcome = probes.describe(probes.check(pipeline))
        write_archive(torch.save, vars(probes), folder / PROBES)
        return outcome

    def _settings(self, manifest: Manifest) -> Manifest:
        output = "sentence_embedding" if self.task.kind == EMBEDDING else "logits"
        names = [spec["name"] for spec in manifest["outputs"]]
        settings = {
            "kind": self.task.kind,
            "output": output,
            "model_output": output if output in names else names[0],
            "width": 0,
            "token_outputs": [],
            **self.task.settings,
        }
        if self.task.max_length:
            longest = manifest["inputs"][0]["max"][1]
            settings["max_length"] = min(self.task.max_length, longest)
            settings["truncates"] = self.task.max_length <= longest
            outputs = manifest["outputs"]
            settings["token_outputs"] = [y["name"] for y in outputs if len(y["shape"]) == 3]
        return settings

    def _check_preprocessing(self, manifest: Manifest) -> Probes:
        """Ask the library, and hold the pipeline around the library's own model to that."""
        print(f"Checking it from raw input against {self.task.reference_name}", flush=True)
        length = manifest["task"].get("max_length")
        if length:
            singles = not manifest["task"]["needs_pairs"]
            items = text_probes(length, singles=singles, pairs=self.task.kind != EMBEDDING)
        else:
            items = image_probes()
        with quietly():  # one at a time, so that the reference has no padding
            expected = [self.task.reference(item, length) for item in items.values()]
        outputs = torch.stack([output for output, _ in expected])
        probes = Probes(
            names=list(items),
            items=list(items.values()),
            outputs=outputs,
            reference=self.task.reference_name,
            tolerance=FP32_TOLERANCE,
        )

        in_fp32 = [
            spec | {"dtype": "float32"} if "float" in spec["dtype"] else spec
            for spec in manifest["inputs"]
        ]
        on_cpu = manifest | {"inputs": in_fp32, "run": {"device": "cpu"}}
        pipeline = self._pipeline(_LibraryModel(self.task, on_cpu), on_cpu)
        probes.check(pipeline)
        if self.task.kind != EMBEDDING:
            for answer, (_, wanted) in zip(
                pipeline.answers(outputs.numpy()), expected, strict=True
            ):
                if not _is_same(answer, wanted):
                    raise WrongAnswer(f"{probes.reference} answers {wanted}, and not {answer}.")
        return probes

    def _pipeline(self, model: Model, manifest: Manifest) -> Pipeline:
        tokenizer = self.task.tokenizer.read_text(encoding="utf-8") if self.task.tokenizer else ""
        pipeline = make_pipeline(model, manifest, tokenizer)
        assert pipeline is not None
        return pipeline


class _LibraryModel:
    """The library's FP32 model, called as a saved folder's is."""

    def __init__(self, task: Task, manifest: Manifest) -> None:
        self._module = task.module
        self._names = [spec["name"] for spec in manifest["inputs"]]
        self._settings = manifest["task"]

    @torch.no_grad()
    def named(self, /, *args: Tensor) -> dict[str, Tensor]:
        output = self._module(**dict(zip(self._names, args, strict=True)))
        if isinstance(output, Mapping):
            output = output[self._settings["output"]]
        return {self._settings["model_output"]: output}

    def prepare(self, /, *args: Tensor) -> None:
        self.named(*args)


def _is_same(answer: Answer, wanted: Answer | None) -> bool:
    if wanted is None or answer["score"] is None or wanted["score"] is None:
        return False
    is_close = math.isclose(answer["score"], wanted["score"], rel_tol=1e-4, abs_tol=1e-6)
    return is_close and answer["label"] == wanted["label"]
