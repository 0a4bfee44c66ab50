import io
import warnings

import ipywidgets
import pytest

from nbhelpers import Results
from nbhelpers.display.plots import ladder, scatter, sweep
from nbhelpers.display.widgets import _fill
from nbhelpers.lesson.start import Lesson
from trtkit.measure.reports import report
from trtkit.measure.tables import caveat, table

HOSTILE = r"<b>$\nope$</b>"


@pytest.fixture
def results():
    machine = {"gpu": "H100", "compute_capability": "9.0", "versions": {"tensorrt-rtx": "1.4"}}
    made = Results(machine=machine, model=HOSTILE)
    for label, ms, fields in [
        ("base", 8.0, {}),
        (HOSTILE, 2.0, {}),
        ("broken", 0.1, {"status": "wrong", "reason": "NaN"}),
        ("copying", 4.0, {"scope": "with host copies"}),
    ]:
        row = {"label": label, "backend": "eager", "precision": "fp32", "scope": "on device"}
        made.add(row | {"batch": 1, "median_ms": ms, "per_second": 1000 / ms} | fields)
    return made


def test_ratios_stay_within_a_scope_and_skip_wrong_rows(results):
    assert list(table(results).frame["speed-up"]) == ["1.00x", "4.00x", "", "1.00x"]
    assert list(table(results, baseline=HOSTILE).frame["speed-up"]) == ["0.25x", "1.00x", "", ""]
    assert list(table(results).frame["median ms"]) == ["8.00", "2.00", "", "4.00"]
    assert "WRONG: NaN" in repr(table(results))


def test_recorded_rows_are_marked_at_the_top_and_in_one_line(results):
    assert "RECORDED" not in repr(table(results))
    results.recorded = True
    assert repr(table(results)).startswith("RECORDED on H100")
    page = table(results)._repr_html_()
    assert page.index("RECORDED on H100") < page.index("<table")
    assert ladder(results).get_supxlabel() == f"RECORDED on H100, {results.date}; tensorrt-rtx 1.4."


def test_the_hopper_caveat_is_said_once_in_a_notebook_and_in_a_report(results, tmp_path):
    lesson = Lesson(False, False, "quick", results, tmp_path)
    shown = f"{lesson!r} {table(results)!r} {ladder(results).get_supxlabel()}"
    report(results, tmp_path / "report.md")
    for text in (shown, (tmp_path / "report.md").read_text()):
        assert text.count("not in NVIDIA's support matrix") == 1
    assert "Hopper (the H100's design)" in caveat(results)
    results.machine["compute_capability"] = "8.9"
    assert caveat(results) == ""


def test_a_number_is_not_broken_across_lines(results):
    results.rows[0]["error"] = 7.6e-4
    assert '<td style="white-space: nowrap">7.6e-04</td>' in table(results)._repr_html_()


def test_names_stay_text_in_html(results):
    page = table(results, baseline=HOSTILE)._repr_html_()
    assert "<b>" not in page
    assert "&lt;b&gt;" in page


@pytest.mark.parametrize("draw", [ladder, sweep, lambda r: scatter(r, "median_ms", "per_second")])
def test_names_stay_text_in_plots_and_empty_results_draw(results, draw):
    figure = draw(results)
    figure.savefig(io.BytesIO())  # read as mathematics, the name would raise here
    assert any(
        HOSTILE in text.get_text() for text in figure.findobj(lambda a: hasattr(a, "get_text"))
    )
    assert "Nothing has been recorded" in draw(Results(recorded=True)).get_supxlabel()


def test_a_widget_shows_each_warning_once_under_the_files_own_name(tmp_path):
    def answer(path):
        for _ in range(2):
            warnings.warn(f"{path} may be cut short.", stacklevel=1)
        return "the words"

    output = ipywidgets.HTML()
    _fill(output, answer, tmp_path / "<b>.wav", "<b>.wav")
    assert "the words" in output.value
    assert output.value.count(">&lt;b&gt;.wav may be cut short.<") == 1


def test_a_long_cell_is_shown_whole(results):
    results.rows[0]["ran"] = "long " * 40 + "end"
    assert results.rows[0]["ran"] in table(results)._repr_html_()
