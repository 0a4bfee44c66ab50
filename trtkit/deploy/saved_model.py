"""The `model` of a saved folder's run.py, and its check. Saved folders carry a copy."""

import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ..errors import BadInput, Unavailable, WrongAnswer
from ..measure.compare import compare_tensors
from ..measure.tensors import tensors_in
from ..runtime.input_spec import InputSpec, signature, validate_inputs
from .loaders import MAX_SHAPES, load_backend
from .manifest import EXAMPLES, MANIFEST, PROBES, Manifest, require_intact
from .tasks.factory import make_pipeline, read_tokenizer
from .tasks.pipeline import Item, Pipeline, Predictions
from .tasks.probes import Probes


class SavedModel:
    """A saved folder's model. Call it with tensors or NumPy arrays, by position or by name.

    Each new kind of input is validated once. Later calls go straight to the function for it.

    Args:
        folder: The saved folder.
        device: "cpu" runs the ONNX file of a folder that was saved for a GPU.

    Attributes:
        facts: The content of saved.json.
        inputs: Its list of inputs.

    Raises:
        Unavailable: If the folder cannot run on this machine.
        WrongAnswer: If its engine was built with no GPU, and is wrong on this one.
    """

    def __init__(self, folder: Path, device: str | None = None) -> None:
        self.folder = folder
        self.facts: Manifest = json.loads((folder / MANIFEST).read_bytes())
        if device == "cpu" and self.facts["run"]["device"] != "cpu":
            self.facts["run"] = _on_cpu(folder, self.facts["run"])
        self.inputs = self.facts["inputs"]
        self.how = self.facts["run"]
        if self.how["device"] == "cuda" and not torch.cuda.is_available():
            raise Unavailable(
                "This model was saved for an NVIDIA GPU, and PyTorch sees none. To try its ONNX "
                "file on the CPU, give --device cpu to verify, predict or serve."
            )

        self._specs = [InputSpec.from_json(spec) for spec in self.inputs]
        self._output_names = [spec["name"] for spec in self.facts["outputs"]]
        # Callers keep the positions of the folder's first save, whatever the model's own are.
        input_names = [spec.name for spec in self._specs]
        self._input_order = [input_names.index(name) for name in self.how["inputs"]]
        self._output_order = [self.how["outputs"].index(name) for name in self._output_names]

        self._backend = load_backend(folder, self.how)
        self._tokenizer = read_tokenizer(folder, self.facts)  # now, before another save replaces it
        self._specialized: dict[object, Callable[..., object]] = {}
        self._lock = threading.RLock()
        if self.how.get("check_on_load"):
            _check_answers(self)

    def __call__(self, /, *args: object, **kwargs: object) -> Tensor | Sequence[Tensor]:
        outputs = self._run(args, kwargs)
        if self.how["returns_list"]:
            return outputs
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def named(self, /, *args: object, **kwargs: object) -> dict[str, Tensor]:
        """Call the model, and return its outputs by name."""
        return dict(zip(self._output_names, self._run(args, kwargs), strict=True))

    def prepare(self, /, *args: object, **kwargs: object) -> None:
        """Do the slow first call at these inputs' shapes now."""
        tensors = self._validate(args, kwargs)
        with self._lock:
            if self._specialize(tensors):
                self._run([x.clone() for x in tensors], {})

    def predict(self, items: Iterable[Item]) -> Predictions:
        """Answer texts, pairs of texts or images, as the model's own library would.

        Args:
            items: Strings; (text, text_pair) tuples; or images, as paths, bytes or PIL images.

        Returns:
            From an embedding model, a float32 array with a row for each text. From a classifier
            or a reranker, a dict for each item, with `label` and `score`. Both are None for an
            image that cannot be read, and `error` says why.

        Raises:
            BadInput: If the folder has no task, or an item is not of its kind.
        """
        if self.pipeline is None:
            raise BadInput(f"{self.folder} has no task. It takes tensors: call the model itself.")
        return self.pipeline.predict(items)

    @cached_property
    def pipeline(self) -> Pipeline | None:
        """The steps from raw input to an answer, if the folder has a task."""
        return make_pipeline(self, self.facts, self._tokenizer)

    def _run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
        with self._lock:
            function = None if kwargs else self._specialized.get(signature(args))
            if function is None or not all(map(_is_contiguous, args)):
                tensors = self._validate(args, kwargs)
                # torch.compile takes too long to be started by a shape that nobody prepared.
                if not self.how["compiles"] or self._is_timed_shape(tensors):
                    self._specialize(tensors)
                function = self._specialized.get(signature(tensors), self._backend.run)
                args = tensors
            with torch.no_grad():
                outputs = tensors_in(function(*[args[place] for place in self._input_order]))
        return [outputs[place] for place in self._output_order]

    def _specialize(self, tensors: Sequence[Tensor]) -> bool:
        """Make the faster function for these shapes, if it is new and there is room for it."""
        key = signature(tensors)
        if key in self._specialized or len(self._specialized) >= MAX_SHAPES:
            return False
        ordered = [tensors[place] for place in self._input_order]
        with torch.inference_mode(False), torch.no_grad():
            self._specialized[key] = self._backend.specialize(*ordered)
        return True

    def _is_timed_shape(self, tensors: Sequence[Tensor]) -> bool:
        return [list(x.shape) for x in tensors] == [spec["shape"] for spec in self.inputs]

    def _validate(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
        """Return the inputs in order. An optional one that is left out is all zeros."""
        device = torch.device(self.how["device"])
        by_name = dict(kwargs)
        first = args[0] if args else kwargs.get(self._specs[0].name)
        for spec in self.inputs[len(args) :]:
            if spec.get("optional") and spec["name"] not in by_name:
                shape = getattr(first, "shape", ())
                by_name[spec["name"]] = torch.zeros(shape, dtype=torch.int64, device=device)
        return list(validate_inputs(self._specs, args, by_name, device))


def _is_contiguous(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_contiguous()


def _on_cpu(folder: Path, how: Manifest) -> Manifest:
    """Return the settings that run a GPU folder's ONNX file in ONNX Runtime on the CPU."""
    if not (folder / "model.onnx").exists():
        raise Unavailable(f"{folder} has no model.onnx, so it runs only on a GPU.")
    # The optimizer breaks some quantized graphs, and at its highest level some in FP16.
    is_quantized = how.get("precision") in ("int8", "fp8")
    level = how.get("level", "ORT_DISABLE_ALL" if is_quantized else "ORT_ENABLE_EXTENDED")
    return how | {
        "kind": "onnxruntime",
        "device": "cpu",
        "providers": {"CPUExecutionProvider": {}},
        "level": level,
        "cuda_graph": False,
        "check_on_load": False,
    }


def check(model: SavedModel) -> None:
    """Run every stored example, and a task's probes.

    Raises:
        BadInput: If a file of the folder is damaged.
        WrongAnswer: At the first output that has changed.
    """
    require_intact(model.folder, model.facts)
    for caveat in model.facts["caveats"]:
        print(caveat)
    print(_check_answers(model))


def _check_answers(model: SavedModel) -> str:
    """Run the examples and the probes, and say how they did."""
    first = torch.load(model.folder / EXAMPLES, weights_only=True)
    examples = [first, *first["others"]]
    for example in examples:
        outputs = model.named(*example["inputs"])
        for (name, output), expected in zip(outputs.items(), example["outputs"], strict=True):
            comparison = compare_tensors(output, expected, **model.facts["limits"])
            if not comparison:
                raise WrongAnswer(f"Output {name!r} has changed on {example['name']}: {comparison}")
    summary = f"The saved model gives the expected output on {len(examples)} examples."
    if model.pipeline is None:
        return summary
    probes = Probes.load(model.folder / PROBES)
    return f"{summary}\n{probes.describe(probes.check(model.pipeline))}"
