"""The fields of a row that say what was checked, and how close it came."""

import math
from collections.abc import Sequence

import torch

from trtkit.measure.agreement import compare
from trtkit.measure.cases import UNLIKE
from trtkit.measure.checking import Check
from trtkit.measure.compare import DEFAULT_TOLERANCE
from trtkit.measure.rows import Row
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import Call, Case, separate_inputs


def evidence(check: Check, cases: Sequence[Case], caveat: str, has_reference: bool) -> Row:
    """Describe a finished check.

    Args:
        check: The check of one variant.
        cases: The calls that it was checked on.
        caveat: Text to follow the list of what was checked.
        has_reference: Whether a reference gave the cases' answers.

    Returns:
        Part of a row.
    """
    worst, case = check.worst
    error = _finite_or_none(worst.error)
    checked = _what_was_checked(check, cases, caveat)
    unchecked = has_reference and _reference_ignores_its_input(check, cases)
    if unchecked:
        checked = "UNCHECKED: the reference ignores its input, so agreeing proves nothing"
        if worst:
            error = None
    return {
        "error": error,
        "tolerance": _finite_or_none(worst.tolerance),
        "broken": worst.broken,
        "checks": len(check.findings),
        "checked": checked,
        "unchecked": unchecked,
        "worst": f"{case.name} {worst.where}".strip(),
        "worst_call": case.name,
        "excused": check.excused,
    }


def _what_was_checked(check: Check, cases: Sequence[Case], caveat: str) -> str:
    text = ", ".join(check.names) + caveat
    mattered: list[str] = []
    for case in cases:
        if case.effect > DEFAULT_TOLERANCE:
            mattered += case.varied
    values, _ = separate_inputs(check.first.inputs)
    if mattered and len(values) > 1:
        text += f"; seen to matter: {', '.join(mattered)}"
    if all(finding.comparison.tiny for finding in check.findings):
        text += "; an output's reference is so near 0 that agreeing proves little"
    return text


def _reference_ignores_its_input(check: Check, cases: Sequence[Case]) -> bool:
    first = check.first
    if not tensors_in(first.inputs):
        return False
    limit = min(check.findings[0].comparison.tolerance, UNLIKE)
    if any(case.effect > limit for case in cases):
        return False
    # A call that the user gave has no measured effect, but may show one.
    given = [case for case in cases if case is not first and not case.varied]
    alike = [case for case in given if _shapes(case.inputs) == _shapes(first.inputs)]
    return all(compare(case.expected, first.expected, limit) for case in alike)


def _shapes(inputs: Call) -> list[torch.Size]:
    return [x.shape for x in tensors_in(inputs)]


def _finite_or_none(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None
