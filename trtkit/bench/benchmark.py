"""Which backend is fastest for this model on this machine, and is it still right?"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from trtkit import machine
from trtkit.bench import autotune
from trtkit.bench.contest import Contest
from trtkit.bench.saving import save_request, source_of
from trtkit.bench.trials import make_trial
from trtkit.bench.variant import Variant, baseline_of, variants_of
from trtkit.deploy.folder import require_replaceable, require_unread
from trtkit.deploy.save import save_fastest
from trtkit.errors import BadInput
from trtkit.export.calls import Inputs
from trtkit.export.inputs import Shapes
from trtkit.measure.memory import frozen_heap
from trtkit.measure.metrics import Score
from trtkit.measure.results import Results
from trtkit.measure.rows import passed
from trtkit.models.model import Model
from trtkit.models.onnx_model import Original
from trtkit.models.wrap import wrap_model
from trtkit.paths import StrPath
from trtkit.rewrites.rules import RULES
from trtkit.runtime import libraries


def benchmark(
    model: torch.nn.Module | torch.export.ExportedProgram | StrPath,
    inputs: Inputs,
    *,
    name: str | None = None,
    backends: Sequence[str] | None = None,
    precision: str | None = None,
    device: str | None = None,
    shapes: Shapes | None = None,
    repetitions: int | None = None,
    tolerance: float | None = None,
    score: Score | None = None,
    save: StrPath | None = None,
    results: Results | None = None,
    check_inputs: Sequence[Inputs] = (),
    mismatch: float = 0.0,
    seconds: float = 0.5,
    reference: Original | None = None,
    keep_fp32: Sequence[str] = (),
    search_seconds: float = autotune.SECONDS,
    exact: bool = True,
    rules: Sequence[str] | None = None,
    calibration: Sequence[Inputs] = (),
) -> Results:
    """Build, check and time a module or an ONNX file on each backend.

    The first row is the baseline: eager FP32, or ONNX Runtime for a file. A backend that fails
    becomes a row with the reason. Each is checked on `inputs`, on a second input, on `check_inputs`
    and across `shapes`.

    Args:
        model: A module, an exported program or an ONNX file. It is never changed.
        inputs: The call that is timed: a tensor, a tuple, or a dict of keyword arguments.
        name: What the rows call the model.
        backends: Each is `BACKEND[+tuned][:PRECISION]`. None is all that can run here.
        precision: The precision of each backend that states none.
        device: "cuda" or "cpu". The default is the GPU, if there is one.
        shapes: The (min, opt, max) shapes of the dynamic inputs, by name.
        repetitions: How many calls to time, in place of `seconds`.
        tolerance: The relative error allowed. By default the precision sets it.
        score: A `Metric`, or a function `score(fn, *inputs)` that returns metrics by name.
        save: A folder for the fastest of `backends`, as timed in its saved form.
        results: Where to add each row as it finishes.
        check_inputs: Further calls, each like `inputs`.
        mismatch: The share of integer outputs, such as labels, that may differ.
        seconds: How long to time each variant.
        reference: What an ONNX file must agree with: a module, or its outputs for `inputs`.
        keep_fp32: The nodes or operators of an ONNX file that stay in FP32.
        search_seconds: About how long each `+tuned` backend searches for rewrite rules.
        exact: False lets that search use the rules that approximate.
        rules: The rules for each `+tuned` backend to apply, with no search.
        calibration: Typical calls, for "int8" and "fp8". Those also need `score` or `tolerance`.

    Returns:
        The rows.

    Raises:
        BadInput: If an argument will not do, or the model does not run on its inputs.
        Unavailable: If `device` is "cuda" and there is no GPU.

    Example:
        ```python
        results = benchmark(model, x, backends=["torch.compile", "tensorrt+tuned"], save="winner")
        print(recommend(results))
        ```
    """
    wrapped = wrap_model(
        model,
        inputs,
        name=name,
        shapes=shapes,
        device=choose_device(device),
        reference=reference,
        keep_fp32=keep_fp32,
        calibration=calibration,
    )
    return benchmark_model(
        wrapped,
        backends=backends,
        precision=precision,
        repetitions=repetitions,
        tolerance=tolerance,
        score=score,
        save=save,
        results=results,
        check_inputs=check_inputs,
        mismatch=mismatch,
        seconds=seconds,
        search_seconds=search_seconds,
        exact=exact,
        rules=rules,
    )


def benchmark_model(
    model: Model,
    *,
    backends: Sequence[str] | None = None,
    precision: str | None = None,
    repetitions: int | None = None,
    tolerance: float | None = None,
    score: Score | None = None,
    save: StrPath | None = None,
    results: Results | None = None,
    check_inputs: Sequence[Inputs] = (),
    mismatch: float = 0.0,
    seconds: float = 0.5,
    search_seconds: float = autotune.SECONDS,
    exact: bool = True,
    rules: Sequence[str] | None = None,
    command: str | None = None,
) -> Results:
    """Do what `benchmark` does, for a model that already has its inputs.

    Args:
        model: What `load_model` or `wrap_model` returned. Its temporary files are deleted.
        command: The command line, for a saved folder's record. The rest are as for `benchmark`.

    Returns:
        The rows.

    Raises:
        BadInput: If an argument will not do, or the model does not run on its inputs.
    """
    if not (seconds > 0 and search_seconds >= 0 and (tolerance is None or tolerance >= 0)):
        raise BadInput("seconds must be positive, and search_seconds and tolerance at least 0.")
    if not isinstance(check_inputs, list | tuple):
        raise BadInput("check_inputs must be a list of calls, each like `inputs`.")
    if rules is not None and not set(rules) <= RULES.keys():
        raise BadInput(f"rules must be a list of any of {list(RULES)}, not {rules!r}.")
    folder = None if save is None else Path(save).expanduser()
    if folder:
        require_replaceable(folder)
        require_unread(folder, [model.file] if model.file else [])
    results = Results() if results is None else results
    results.require_live()

    asked = variants_of(model, backends, precision)
    variants = list(dict.fromkeys([baseline_of(model), *asked]))
    can_judge = score is not None or tolerance is not None
    for variant in variants:
        model.require_quantization_inputs(variant.precision, can_judge=can_judge)

    with closing(model), frozen_heap(), _cudnn_benchmarking():
        trial = make_trial(
            model,
            results,
            check_inputs=check_inputs,
            score=score,
            tolerance=tolerance,
            mismatch=mismatch,
        )
        contest = Contest(
            model=model,
            trial=trial,
            seconds=seconds,
            repetitions=repetitions,
            search_seconds=search_seconds,
            exact=exact,
            rules=rules,
        )
        contest.run(variants)
        if folder:
            wanted = asked if backends else variants
            _save_the_fastest(contest, wanted, folder, command)
    return results


def choose_device(device: str | None) -> str:
    """Check a device's name, or pick the default.

    Args:
        device: "cuda", "cpu", or None for the GPU if there is one.

    Returns:
        "cuda" or "cpu".

    Raises:
        BadInput: If it is neither.
        Unavailable: If it is "cuda" and there is no GPU.
    """
    device = device or ("cuda" if machine.gpu() else "cpu")
    if device not in ("cuda", "cpu"):
        raise BadInput(f"device must be 'cuda' or 'cpu', not {device!r}.")
    if device == "cuda":
        libraries.require_gpu("device='cuda'")
    return device


def _save_the_fastest(
    contest: Contest, wanted: Sequence[Variant], folder: Path, command: str | None
) -> None:
    """Save one of `wanted`. The baseline runs whether or not it was asked for."""
    if not any(passed(contest.candidates[variant].row) for variant in wanted):
        baseline = next(iter(contest.candidates.values())).row
        if passed(baseline):
            baseline["saved"] = False
            baseline["save_error"] = (
                f"No backend that was asked for passed, so {folder} was left as it was."
            )
        return
    candidates = [
        candidate if variant in wanted else replace(candidate, write=None)
        for variant, candidate in contest.candidates.items()
    ]
    source = source_of(contest.model, command)
    request = save_request(contest.model, contest.trial, folder, source)
    save_fastest(request, candidates, contest.trial.results)


@contextmanager
def _cudnn_benchmarking() -> Iterator[None]:
    """Let cuDNN time its kernels. `torch.backends.cudnn.flags` would also switch TF32 on."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
