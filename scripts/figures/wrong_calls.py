"""How often the FP32 engine of probe_wrong_calls.py was wrong, with and without its workaround."""

import json

from figures.recordings import ROOT, Row
from trtkit.measure.tables import three_figures

PROBE = ROOT / "data/probe/wrong_calls.json"
EVENTS = "events between layers"
BLOCKING = "CUDA_LAUNCH_BLOCKING=1"


def wrong_calls() -> str:
    """The counts under each workaround and under all the other conditions, and the cost."""
    probe = json.loads(PROBE.read_bytes())
    rows = [row for row in probe["rows"] if "calls" in row.get("fp32", {})]
    with_events = [row for row in rows if row["condition"] == EVENTS]
    with_blocking = [row for row in rows if row["condition"] == BLOCKING]
    others = [row for row in rows if row["condition"] not in (EVENTS, BLOCKING)]
    other_conditions = {row["condition"] for row in others}
    quiet_ms = {row["condition"]: row["fp32"]["ms"] for row in rows if row["card"] == "quiet"}
    return (
        f"In FP32, the H100 got {_share(with_events, 'fp32')} wrong with events between layers, "
        f"{_share(with_blocking, 'fp32')} with `{BLOCKING}`, and {_share(others, 'fp32')} "
        f"under the other {len(other_conditions)} conditions, which include a CUDA graph, a fixed "
        f"batch and no auxiliary streams. A call takes {three_figures(quiet_ms[EVENTS])} ms with "
        f"the events, and {three_figures(quiet_ms['fresh runner'])} ms without. In FP16 it "
        f"got {_share(rows, 'fp16')} wrong."
    )


def _share(rows: list[Row], precision: str) -> str:
    wrong = sum(row[precision]["wrong"] for row in rows)
    calls = sum(row[precision]["calls"] for row in rows)
    return f"{wrong:,} of {calls:,} calls"


BLOCKS = [wrong_calls]
