"""From a command's flags to its model, and the files that those flags name."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from trtkit.cli import model_flags
from trtkit.cli.bench_flags import TOY_SETTINGS
from trtkit.errors import BadInput
from trtkit.export.onnx_file import OnnxFile
from trtkit.measure.metrics import Score
from trtkit.models.classifiers import IMAGENET_CLASSES
from trtkit.models.example_inputs import InputShape
from trtkit.models.imagenet import ImageNetFolder
from trtkit.models.kinds import kind_of
from trtkit.models.load import load_model
from trtkit.models.model import Model
from trtkit.models.toy import Toy


def model_from_flags(args: argparse.Namespace, *, device: str, task_shapes: bool) -> Model:
    """Load the model that the flags name, and print what it is.

    Args:
        args: The parsed flags.
        device: Where the model runs.
        task_shapes: Whether a task that is to be saved supplies the sizes that no flag states.

    Returns:
        The model and its inputs, at the first batch size.
    """
    name = model_flags.model_name(args) or _toy(args)
    labels = None
    if args.labels:
        from trtkit.models.tasks import read_labels

        labels = read_labels(args.labels)
    print(f"Loading {name.name if isinstance(name, Toy) else name}", flush=True)
    model = load_model(
        name,
        pretrained=not args.no_pretrained,
        weights=args.weights,
        num_classes=args.num_classes,
        labels=labels,
        image_size=args.image_size,
        input_shapes=[InputShape(sizes, dtype) for sizes, dtype in args.input_shape or ()],
        input_files=args.inputs or (),
        batch_sizes=model_flags.batch_sizes(args),
        batch_range=args.batch_range,
        ranges=dict(args.range or ()),
        reference=args.reference,
        keep_fp32=args.keep_fp32 or (),
        calibration_paths=args.calibrate or (),
        device=device,
        with_task=bool(args.save),
        task_shapes=task_shapes and bool(args.save),
    )
    print(f"Model: {model.description}", flush=True)
    if model.task and args.save:
        print(f"Task: {model.task.kind}", flush=True)
    return model


def score_from_flags(args: argparse.Namespace, model: Model) -> Score | None:
    """Return the accuracy on --images as a score, or None without that flag."""
    if not args.imagenet:
        return None
    assert model.transform, "--compute-accuracy is refused for a model with no known preprocessing"
    own_classes = args.num_classes not in (None, IMAGENET_CLASSES)
    images = ImageNetFolder(args.imagenet, model.transform, own_classes)
    if own_classes:
        print("Classes, numbered from 0:", ", ".join(images.classes))
    return images.score


def describe_inputs(model: Model) -> str:
    """Say which shapes each input takes."""
    return ", ".join(f"{spec.name} {spec.allowed}" for spec in model.inputs.specs)


def files_read(args: argparse.Namespace) -> list[Path]:
    """List the files that the flags name, and those that loading them reads."""
    files = [args.weights, args.labels, *(args.inputs or ()), *(args.calibrate or ())]
    for name in (model_flags.model_name(args), args.reference):
        if name:
            files += _files_of(name)
    return [file for file in files if file]


def require_not_read(output: Path, args: argparse.Namespace) -> None:
    """Refuse to write over a file that the command reads, under any of its names.

    Raises:
        BadInput: If `output` is such a file.
    """
    if not output.is_file():
        return
    if any(file.is_file() and file.samefile(output) for file in files_read(args)):
        raise BadInput(f"{output} is what this command reads. Write to another file.")


def _files_of(name: str | Path) -> Iterator[Path]:
    path = model_flags.path(name)
    yield path
    kind = "onnx" if isinstance(name, Path) else kind_of(name)
    if kind == "onnx":
        yield from OnnxFile(path).weight_files
    elif kind == "hugging_face":
        yield from (file for file in path.rglob("*") if file.is_file())
    elif kind == "factory":
        module_name = str(name).partition(":")[0]
        yield Path(module_name.replace(".", "/") + ".py")


def _toy(args: argparse.Namespace) -> Toy:
    settings = {key: getattr(args, key) for key in TOY_SETTINGS if getattr(args, key)}
    return Toy(attention=args.attention, settings=settings)
