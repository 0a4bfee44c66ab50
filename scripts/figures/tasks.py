"""The tasks, from the files that benchmark_tasks.py writes."""

import json
from typing import Any

from figures.markdown import table
from figures.recordings import ROOT, NotRecorded
from trtkit.measure.tables import three_figures

FOLDER = ROOT / "data/tasks"

Record = dict[str, Any]


def records() -> list[Record]:
    """Read every model's file, in order of task and model.

    Raises:
        NotRecorded: If one was measured with no GPU, and so without TensorRT.
    """
    found = []
    for path in FOLDER.glob("*.json"):
        record = json.loads(path.read_bytes())
        if not record["machine"]["gpu"]:
            raise NotRecorded(f"{path} was not measured on a GPU")
        found.append(record)
    return sorted(found, key=lambda record: (record["task"], record["model"]))


def tasks() -> str:
    """Each model's speed against its library, then its errors and the time of each step."""
    found = records()
    if not found:
        raise NotRecorded(f"{FOLDER} has no file from benchmark_tasks.py")
    return f"{_speeds(found)}\n\n{_errors_and_steps(found)}"


def _speeds(found: list[Record]) -> str:
    lines = [
        [
            record["model"],
            f"{job['items']:,} {name}",
            f"`{record['library']}`, batch {job['library_batch']:,}",
            three_figures(job["library_per_second"]),
            three_figures(job["per_second"]),
            f"**{job['per_second'] / job['library_per_second']:.1f}x**",
        ]
        for record in found
        for name, job in record["jobs"].items()
    ]
    headings = ["Model", "Job", "Library", "Its items/s", "`model.predict`, items/s", "Ratio"]
    return table(headings, lines)


def _errors_and_steps(found: list[Record]) -> str:
    steps = {"save": "`build --save`, s", "predict": "`predict`, s", "server start": "`serve`, s"}
    lines = []
    for record in found:
        errors = [*record["errors"].values(), *(job["error"] for job in record["jobs"].values())]
        seconds = [three_figures(record["seconds"][step]) for step in steps]
        lines.append([record["model"], f"{max(errors):.1e}", *seconds])
    return table(["Model", "Largest error", *steps.values()], lines)


BLOCKS = [tasks]
