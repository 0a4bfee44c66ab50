"""When the run-time workarounds are chosen. test_workarounds.py shows their effect on a GPU."""

from types import ModuleType

import pytest
import torch

from trtkit.runtime.known_bugs import kernels_may_overlap

RTX = ModuleType("tensorrt_rtx")
STANDARD = ModuleType("tensorrt")


@pytest.mark.parametrize(
    ("trt", "precision", "compute_capability", "expected"),
    [
        (RTX, "fp32", (9, 0), True),
        (RTX, None, (9, 0), True),  # bare bytes, or a file with no .json
        (RTX, None, (12, 0), True),
        (RTX, "fp16", (9, 0), False),
        (RTX, None, (8, 9), False),
        (STANDARD, None, (9, 0), False),
    ],
)
def test_kernels_are_kept_in_order_unless_known_to_be_safe(
    monkeypatch, trt, precision, compute_capability, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: compute_capability)
    assert kernels_may_overlap(trt, precision) is expected


def test_the_switch_turns_it_off(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setenv("NBHELPERS_WORKAROUNDS", "0")
    assert not kernels_may_overlap(RTX, "fp32")
