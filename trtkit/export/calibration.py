"""What both quantizers ask of their calibration data and of their result."""

from collections.abc import Mapping, Sequence

import torch

from trtkit.errors import BadInput, BuildFailed

MAX_LISTED = 8  # layers named for each reason
NamedCall = Mapping[str, torch.Tensor]


def refuse_nan(calls: Sequence[NamedCall]) -> None:
    """Raise BadInput if an input holds NaN. Infinity may be a mask, which reaches no scale."""
    for number, call in enumerate(calls, start=1):
        for name, x in call.items():
            if x.isnan().any():
                raise BadInput(
                    f"Input {name!r} of calibration batch {number} holds NaN, from which no scale "
                    "can be found. Remove or repair those samples."
                )


def infinite_input(calls: Sequence[NamedCall]) -> str:
    """Name an input that holds infinity, as the likely cause of a failure; or return ""."""
    for number, call in enumerate(calls, start=1):
        for name, x in call.items():
            if x.is_floating_point() and x.isinf().any():
                return (
                    f"Input {name!r} of calibration batch {number} holds infinity, from which no "
                    "scale can be found. Clamp it, unless it is a mask. "
                )
    return ""


def require_as_finite(answers: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    """Raise BuildFailed if a quantized model gives NaN or infinity, and the original does not."""
    for position, (answer, original) in enumerate(zip(answers, expected, strict=True)):
        has_new_nan = answer.isnan().any() and not original.isnan().any()
        has_new_infinity = answer.isinf().any() and not original.isinf().any()
        if has_new_nan or has_new_infinity:
            raise BuildFailed(
                f"Once quantized, output {position} is NaN or infinite on the first calibration "
                "batch. Name the layers before a division or a logarithm in leave_out."
            )


def not_quantized(layers: Mapping[str, Sequence[str]]) -> str:
    """List layers under the reason why each stays in floating point; or return "" for none."""
    sentences = []
    for reason, names in layers.items():
        listed = ", ".join(names[:MAX_LISTED])
        if len(names) > MAX_LISTED:
            listed += f" and {len(names) - MAX_LISTED} more"
        if listed:
            sentences.append(f"Not quantized, because {reason}: {listed}.")
    return " ".join(sentences)
