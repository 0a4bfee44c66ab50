"""Finding the scores that a trial's variants have to keep up."""

import copy
import warnings
from collections.abc import Callable

import torch

from trtkit.errors import brief
from trtkit.measure.checking import Check
from trtkit.measure.metrics import Metric, Score, Scores, run_score
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import Call, copied


def reference_scores(
    score: Score, reference: Callable[..., object] | None, check: Check, scores: Scores
) -> Scores:
    """Score the reference, unless the metric states its baseline.

    Args:
        score: The trial's metric.
        reference: The trial's reference, if it has one.
        check: The check of the first variant to be scored.
        scores: That variant's scores, in case it is the reference itself.

    Returns:
        The baseline. It is empty if there is no reference, or, with a warning, if scoring it fails.
    """
    if isinstance(score, Metric) and score.baseline is not None:
        return {score.name: score.baseline}
    if reference is None:
        return {}
    if reference is check.fn:
        return scores
    try:
        reference, inputs = _on_the_variants_gpu(reference, check)
        return run_score(score, reference, copied(inputs))
    except Exception as error:  # the user's score may suit only the variants
        warnings.warn(
            f"The reference could not be scored, so the first variant that agrees with it sets "
            f"the baseline. {brief(error)}",
            stacklevel=2,
        )
        return {}


def _on_the_variants_gpu(
    reference: Callable[..., object], check: Check
) -> tuple[Callable[..., object], Call]:
    """Move a copy of the reference, and its inputs: a whole data set would take long on a CPU."""
    inputs = check.first.inputs
    own_devices = [x.device for x in tensors_in(inputs)]
    devices = [x.device for x in tensors_in(check.inputs)]
    if not isinstance(reference, torch.nn.Module) or own_devices == devices:
        return reference, inputs
    device = devices[0]
    if device.type == "cpu":
        return reference, inputs
    moved = tuple(x.to(device) if torch.is_tensor(x) else x for x in inputs)
    return copy.deepcopy(reference).to(device), moved
