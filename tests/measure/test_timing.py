import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nbhelpers import NbhelpersError, measure


@pytest.fixture
def no_warm_up():
    """Here the warm-up stays, unlike in conftest.py."""


@pytest.fixture
def taking(monkeypatch):
    """Make a callable whose calls move a pretend clock by the given seconds, the last for ever."""
    now = [0.0]
    clock = SimpleNamespace(perf_counter=lambda: now[0])
    monkeypatch.setattr("trtkit.measure.timing.time", clock)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)

    def make(*seconds):
        left = list(seconds)

        def call(*_):
            now[0] += left.pop(0) if left[1:] else left[0]

        return call

    return make


def test_a_slow_first_call_is_shown_apart(taking):
    timing = measure(taking(2.0, 0.004), torch.zeros(8, 3))
    assert timing.first_call_ms == pytest.approx(2000)
    assert timing.median_ms == pytest.approx(4)
    assert timing.mean_ms == pytest.approx(4)
    assert timing.p99_ms == pytest.approx(4)
    assert timing.per_second == pytest.approx(2000)


def test_slow_calls_during_the_warm_up_are_no_samples(taking):
    timing = measure(taking(2.0, 0.08, 0.08, 0.08, 0.004), repetitions=5)
    assert timing.samples_ms == pytest.approx([4] * 5)


def test_p99_is_withheld_from_50_samples(taking):
    timing = measure(taking(0.001), repetitions=50)
    assert len(timing.samples_ms) == 50
    assert timing.p99_ms is None
    assert "withheld" in repr(timing)


def test_the_budget_sets_the_number_of_samples(taking):
    assert len(measure(taking(0.125), seconds=2).samples_ms) == 17
    assert len(measure(taking(10.0), seconds=2).samples_ms) == 5


def test_scattered_samples_warn(taking):
    with pytest.warns(UserWarning, match="Noisy"):
        measure(taking(*[0.3, 0.1] * 20), repetitions=20)


@pytest.mark.parametrize(
    ("events_ms", "median_ms", "clock"), [(9.9, 9.9, "CUDA events"), (0.01, 10, "wall clock")]
)
def test_events_count_only_if_they_saw_the_work(taking, monkeypatch, events_ms, median_ms, clock):
    event = SimpleNamespace(record=lambda stream: None, elapsed_time=lambda end: events_ms)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    memory = ("memory_allocated", "max_memory_allocated", "reset_peak_memory_stats")
    for name in ("synchronize", "current_stream", *memory):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    timing = measure(taking(0.01), repetitions=5)
    assert timing.median_ms == pytest.approx(median_ms)
    assert timing.clock == clock


def test_autograd_is_off_and_the_output_is_kept():
    assert measure(torch.is_grad_enabled, repetitions=1).output is False


def test_side_by_side_stops_the_other_jobs_while_one_times(tmp_path):
    (tmp_path / "timer.py").write_text(
        "import pathlib, psutil, nbhelpers\n"
        "other = psutil.Process(int(pathlib.Path('pid').read_text()))\n"
        "print(other.status(), nbhelpers.measure(other.status, repetitions=2).output)\n"
        "pathlib.Path('done').touch()\n"
    )
    waiter = "echo $$ > pid; until [ -f done ]; do sleep 1; done"
    timer = f"{sys.executable} timer.py; touch done"
    script = Path(__file__).parents[2] / "scripts/side_by_side.py"
    subprocess.run([sys.executable, script, ".", waiter, timer], cwd=tmp_path, check=True)
    before, during = (tmp_path / "1.log").read_text().splitlines()[-1].split()
    assert before != "stopped"
    assert during == "stopped"


def test_bad_arguments_are_named():
    with pytest.raises(NbhelpersError, match="something to call"):
        measure(torch.zeros(1))
    with pytest.raises(NbhelpersError, match="repetitions"):
        measure(print, repetitions=0)


@pytest.mark.gpu
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_gpu_work_is_seen_on_any_stream(on_side_stream):
    """This compares two clocks on one piece of work; it asserts nothing about speed.

    Either clock may give the time: on a GPU that others use, the wait outlasts the events.
    """
    stream = torch.cuda.Stream() if on_side_stream else torch.cuda.current_stream()

    def work():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)

    timing = measure(work, repetitions=20)
    waited = []
    for _ in range(20):
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        waited.append(1000 * (time.perf_counter() - started))
    assert timing.median_ms == pytest.approx(np.median(waited), rel=0.1)
