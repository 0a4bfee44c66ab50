"""Setting up the trial that every variant of a model must pass."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from trtkit.error_hints import explain
from trtkit.errors import BadInput
from trtkit.export.calls import Inputs
from trtkit.export.dynamic_axes import multiples
from trtkit.measure.agreement import compare
from trtkit.measure.metrics import Score
from trtkit.measure.results import Results
from trtkit.measure.test_inputs import Call, copied
from trtkit.measure.trial import Trial
from trtkit.models.example_inputs import batch_size_of
from trtkit.models.model import Model
from trtkit.runtime.input_spec import validate_inputs


def make_trial(
    model: Model,
    results: Results,
    *,
    check_inputs: Sequence[Inputs] = (),
    score: Score | None = None,
    tolerance: float | None = None,
    mismatch: float = 0.0,
) -> Trial:
    """Run the reference on the example, on the further calls and across the ranges.

    The model learns two things from this: which of its axes take only multiples of some number,
    and the caveat about any sizes at which the reference itself fails.

    Args:
        model: The model and its inputs.
        results: Where the trial's rows go.
        check_inputs: More calls to check, besides the model's own further calls.
        score: As for `Trial`, like `tolerance` and `mismatch`.

    Returns:
        The trial.

    Raises:
        BadInput: If the model does not run on its inputs, or is random.
    """
    call = model.inputs_for("fp32").call
    batch = batch_size_of(call)
    try:
        reference = model.reference
        trial = Trial(
            results,
            reference.fn,
            *call,
            expected=reference.expected,
            score=score,
            tolerance=tolerance,
            mismatch=mismatch,
            model=model.name,
            batch=batch,
            params=reference.params,
            macs=None if reference.macs is None else reference.macs // batch,
        )
        trial.input_names = list(model.inputs.examples)
        trial.caveat = reference.caveat
        first_answer = trial.cases()[0].expected
    except Exception as error:  # the user's own code, which may raise anything
        shapes = {name: tuple(x.shape) for name, x in model.inputs.examples.items()}
        raise BadInput(f"The model does not run on inputs {shapes}. {explain(error)}") from error
    if reference.expected is None and not score:
        _refuse_if_random(trial, first_answer)
    for number, given in enumerate([*model.check_calls(), *check_inputs], 1):
        _add_given_call(trial, model, given, f"check input {number}")
    _add_range_calls(trial, model)
    return trial


@torch.no_grad()
def _refuse_if_random(trial: Trial, first_answer: object) -> None:
    assert trial.reference
    again = compare(trial.reference(*copied(trial.inputs)), first_answer, trial.tolerance)
    if not again and again.broken != "finite":
        raise BadInput(
            "The model is random: two calls on the same inputs differ, so no answer can be "
            "checked. Make its noise an input, set the noise's scale to 0, or judge by score=."
        )


def _add_given_call(trial: Trial, model: Model, given: Inputs, name: str) -> None:
    tensors = model.bind(given, name)
    specs = model.inputs_for("fp32").specs
    try:
        call = tuple(validate_inputs(specs, (), tensors, torch.device(model.device)))
    except BadInput as error:
        raise BadInput(f"{name} does not fit the inputs and `shapes`. {error}") from None
    try:
        trial.also(name, call)
    except Exception as error:  # the user's own code
        raise BadInput(f"The model does not run on {name}. {explain(error)}") from error


def _add_range_calls(trial: Trial, model: Model) -> None:
    steps = multiples(model.reference.fn, model.inputs_for("fp32"))
    model.inputs = replace(model.inputs, multiples=steps)
    inputs = model.inputs_for("fp32")
    if model.reference_device:  # inputs on a GPU are also tried with every axis at its maximum
        inputs = inputs.holding([x.to(model.reference_device) for x in inputs.call])
    calls = {
        name: tuple(x.to(model.device) for x in call) for name, call in inputs.across_the_range()
    }
    left_out = [name for name, call in calls.items() if not _try_to_add(trial, name, call)]
    if not left_out:
        return
    caveat = f"NOT at {', '.join(left_out)}, where the reference fails"
    trial.caveat += f"; {caveat}"
    model.caveats.append(f"The sizes that were tried: {', '.join(calls)}. Checked {caveat}.")


def _try_to_add(trial: Trial, name: str, call: Call) -> bool:
    """Add a call that was cut or repeated from real inputs, unless the reference refuses it."""
    try:
        trial.also(name, call)
    except Exception:  # the user's own code
        return False
    answer = trial.further[-1].expected
    with suppress(BadInput):  # an empty answer
        if compare(answer, answer):  # NaN is unlike itself
            return True
    trial.further.pop()
    return False
