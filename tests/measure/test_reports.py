"""A report keeps users' text as text, and its numbers as the table shows them."""

import pytest

from nbhelpers import Results
from trtkit.measure.reports import report

NAME = "<b>|$x$ *a* snake_case"


@pytest.fixture
def results():
    results = Results(model=NAME)
    row = {"label": f"{NAME}\n# heading", "backend": "eager", "precision": "fp32", "batch": 1}
    results.add(row | {"median_ms": 1.5, "error": 2e-3})
    return results


def test_markdown_escapes_the_title_the_cells_and_the_notes(results, tmp_path):
    report(results, tmp_path / "r.md", notes=[NAME])
    text = (tmp_path / "r.md").read_text()
    assert text.count(r"\<b\>\|\$x\$ \*a\* snake_case") == 3
    assert r"snake_case \# heading" in text


def test_html_escapes_the_title_the_cells_and_the_notes(results, tmp_path):
    report(results, tmp_path / "r.html", notes=[NAME])
    text = (tmp_path / "r.html").read_text()
    assert text.count("&lt;b&gt;") == 3
    assert "<b>" not in text


def test_markdown_keeps_the_digits_of_each_number(results, tmp_path):
    report(results, tmp_path / "r.md")
    cells = [cell.strip() for cell in (tmp_path / "r.md").read_text().split("|")]
    assert "1.50" in cells
    assert "2.0e-03" in cells


def test_a_report_of_no_rows_is_written(results, tmp_path):
    report(results, tmp_path / "r.md", batch=99)
    assert "Not checked" in (tmp_path / "r.md").read_text()
