"""Write the figures of the README and the manual, and draw the chart of the model benchmarks.

    python scripts/update_figures.py

It replaces whatever stands between `<!-- figures: NAME -->` and `<!-- end -->` with the text of the
function NAME in scripts/figures/. A block that lacks a measurement is left empty; the script then
names what is missing, and fails.
"""

import re
from pathlib import Path

from figures import (
    chart,
    hardware,
    model_benchmarks,
    notebook_models,
    tasks,
    whole_jobs,
    wrong_calls,
)
from figures.recordings import ROOT, NotRecorded

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CHART = ROOT / "docs/model-benchmarks.png"
BLOCK = re.compile(r"^<!-- figures: (?P<name>\w+) -->\n.*?<!-- end -->", re.DOTALL | re.MULTILINE)
MODULES = (whole_jobs, tasks, model_benchmarks, notebook_models, hardware, wrong_calls)
BLOCKS = {write.__name__: write for module in MODULES for write in module.BLOCKS}


def with_figures(page: Path) -> tuple[str, list[str]]:
    """Return a page's text with every block written anew, and why any block is empty."""
    problems = []

    def fill(block: re.Match[str]) -> str:
        name = block["name"]
        content = ""
        if name not in BLOCKS:
            problems.append(f"{page.name}: scripts/figures/ has no block named {name}")
        else:
            try:
                content = f"\n{BLOCKS[name]()}\n\n"
            except NotRecorded as error:
                problems.append(f"{page.name}, block {name}: {error}")
        return f"<!-- figures: {name} -->\n{content}<!-- end -->"

    text = BLOCK.sub(fill, page.read_text(encoding="utf-8"))
    return text, problems


def main() -> None:
    every_problem = []
    for page in PAGES:
        text, problems = with_figures(page)
        if text != page.read_text(encoding="utf-8"):
            page.write_text(text, encoding="utf-8")
        every_problem += problems
    chart.save(CHART, model_benchmarks.unseen_benchmarks(), model_benchmarks.tuned_benchmarks())
    if every_problem:
        raise SystemExit("\n".join(every_problem))


if __name__ == "__main__":
    main()
