"""Telling `trtkit.deploy` what it needs to know about a model to save it."""

from pathlib import Path

from trtkit.deploy.contents import describe_source
from trtkit.deploy.manifest import Manifest
from trtkit.deploy.save import SaveRequest
from trtkit.measure.trial import Trial
from trtkit.models.example_inputs import batch_size_of
from trtkit.models.model import Model


def source_of(model: Model, command: str | None = None) -> Manifest:
    """Say where a model came from.

    Args:
        model: The model.
        command: The command line that loaded it, if one did.

    Returns:
        The `source` entry of saved.json.
    """
    source = describe_source(model.name, model.file, command)
    if model.description:
        source["description"] = model.description
    if model.tokenizer:
        source["tokenizer"] = str(model.tokenizer)
    return source


def save_request(model: Model, trial: Trial, folder: Path, source: Manifest) -> SaveRequest:
    """Gather what a save needs.

    Args:
        model: The model.
        trial: Its trial, whose cases become the folder's examples.
        folder: Where to save it.
        source: What `source_of` returned.

    Returns:
        The request, for `save_fastest` or `save_model`.
    """
    return SaveRequest(
        trial=trial,
        outputs=_distinct_names(model.reference.output_names),
        folder=folder,
        source=source,
        unchecked=model.unchecked,
        caveats=model.caveats,
        calibrated_on=sum(batch_size_of(call) for call in model.calibration_calls),
        task=model.task,
    )


def _distinct_names(names: list[str]) -> list[str]:
    """Number the outputs that have no name, and those that repeat one."""
    if names == [""]:
        return ["output"]
    filled = [name or f"output_{place}" for place, name in enumerate(names)]
    return [
        f"{name}_{place}" if name in filled[:place] else name for place, name in enumerate(filled)
    ]
