"""Each exercise's cases, its answer, and the usual mistakes with what to say about them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from statistics import mean, median
from typing import Any

import torch


@dataclass(frozen=True)
class Exercise:
    cases: list[tuple[Any, ...]]
    solution: Callable[..., Any]
    mistakes: dict[str, Callable[..., Any]]
    run: Callable[..., Any] = operator.call  # gives what `fn` makes of a case, in plain values


class PretendGpu:
    """A queue of work and a clock, in milliseconds. It lets a laptop practise timing a GPU."""

    def __init__(self, work_ms: float) -> None:
        self._work, self._now, self._busy_until, self._cold = work_ms, 0.0, 0.0, True

    def launch(self) -> None:
        self._now += 0.01
        self._busy_until = max(self._now, self._busy_until) + self._work + 500 * self._cold
        self._cold = False

    def synchronize(self) -> None:
        self._now = max(self._now, self._busy_until)

    def clock(self) -> float:
        return self._now


def _timed(before: str, during: str) -> Callable[[PretendGpu], float]:
    def timer(gpu: PretendGpu) -> float:
        for step in before.split():
            getattr(gpu, step)()
        started = gpu.clock()
        for step in during.split():
            getattr(gpu, step)()
        return gpu.clock() - started

    return timer


def _values(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _speech(x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    return x * (torch.arange(x.shape[-1]) < lengths[:, None, None])


def _quantize(x: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
    return (x / (peak / 127)).round() * (peak / 127)


def _best(rows: list[dict[str, Any]], key: str = "top1", sign: int = 1) -> Any:
    return max(rows, key=lambda row: sign * row[key])["label"] if rows else None


def _fold(weight: torch.Tensor, gamma: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    return weight * (gamma / divisor)[:, None, None, None]


_ROWS = [
    {"label": "small", "median_ms": 1.0, "top1": 70.0, "status": "ok"},
    {"label": "medium", "median_ms": 2.0, "top1": 78.0, "status": "ok"},
    {"label": "broken", "median_ms": 2.5, "top1": 79.0, "status": "wrong"},
    {"label": "large", "median_ms": 6.0, "top1": 82.0, "status": "ok"},
]
_WAIT = "launch synchronize"

EXERCISES = {
    "time_one_call": Exercise(
        [(PretendGpu(5.0),), (PretendGpu(40.0),)],
        _timed(_WAIT, _WAIT),
        {
            "You timed the launch. Wait for the work before you read the clock.": _timed(
                "", "launch"
            ),
            "You timed the first call. Warm up first.": _timed("", _WAIT),
            "The warm-up was still running when your clock started.": _timed("launch", _WAIT),
        },
    ),
    "images_per_second": Exercise(
        [([4.0, 4.1, 3.9, 4.0, 60.0], 128), ([0.5, 0.4, 0.6, 9.0, 0.5], 1)],
        lambda samples, batch: 1000 * batch / median(samples),
        {
            "One slow call dragged your mean. Use the median.": lambda s, b: 1000 * b / mean(s),
            "That is calls a second; a call holds a batch.": lambda s, b: 1000 / median(s),
            "The samples are in milliseconds.": lambda s, b: b / median(s),
        },
    ),
    "same_top1": Exercise(
        [(_values(8, 5), _values(8, 5) + 2 * _values(8, 5).flip(0)), (_values(3, 4),) * 2],
        lambda a, b: float((a.argmax(1) == b.argmax(1)).float().mean()),
        {
            "That is a count; divide by the images.": lambda a, b: int(
                (a.argmax(1) == b.argmax(1)).sum()
            ),
            "Take the argmax over classes, axis 1.": lambda a, b: float(
                (a.argmax(0) == b.argmax(0)).float().mean()
            ),
        },
    ),
    "batch_range": Exercise(
        [([8, 1, 8, 32, 8, 4],), ([16, 2, 2, 64, 2],)],
        lambda seen: (min(seen), max(seen, key=seen.count), max(seen)),
        {
            "Kernels are chosen for opt: make it the commonest size.": lambda s: (
                min(s),
                max(s),
                max(s),
            ),
            "The mean may never occur: make opt the commonest size.": lambda s: (
                min(s),
                int(mean(s)),
                max(s),
            ),
        },
    ),
    "dense_constants": Exercise(
        [(_values(3, 5), _values(3)), (_values(4, 4), _values(4))],
        lambda weight, bias: (weight.T, bias[None]),
        {
            "A reshape keeps the old order: transpose.": lambda w, b: (
                w.reshape(w.T.shape),
                b[None],
            ),
            "TensorRT adds tensors of equal rank: the bias needs an axis.": lambda w, b: (w.T, b),
            "PyTorch stores (outputs, inputs): transpose.": lambda w, b: (w, b[None]),
        },
    ),
    "dense_inputs": Exercise(
        [(28,), (32,), (30,), (33,), (35,), (64,)],
        lambda side: 50 * (((side - 4) // 2 - 4) // 2) ** 2,
        {
            "An unpadded 5x5 convolution takes 4 off each side's length.": lambda s: (
                50 * (s // 4) ** 2
            ),
            "That is one channel; there are 50.": lambda s: (((s - 4) // 2 - 4) // 2) ** 2,
        },
    ),
    "image_shapes": Exercise(
        [(8, 160, 224, 320), (32, 128, 256, 512)],
        lambda b, low, usual, high: {
            "x": [(1, 3, low, low), (b, 3, usual, usual), (b, 3, high, high)]
        },
        {
            "The batch must be able to fall to 1.": lambda b, *sides: {
                "x": [(b, 3, s, s) for s in sides]
            },
        },
    ),
    "flatten_any_batch": Exercise(
        [(_values(2, 4, 3, 3),), (_values(5, 2, 2, 2),)],
        lambda x: x.flatten(1),
        {
            "That merges the images: keep axis 0.": lambda x: x.flatten(),
            "That fixes the batch at 1: keep axis 0.": lambda x: x.reshape(1, -1),
        },
    ),
    "ctc_collapse": Exercise(
        [([1, 1, 0, 1, 2, 2, 0], 0), ([9, 3, 3, 9, 9, 3, 0], 9)],
        lambda tokens, blank: [token for token, _ in groupby(tokens) if token != blank],
        {
            "Merge before dropping blanks: a blank keeps doubled letters apart.": (
                lambda tokens, blank: [t for t, _ in groupby(t for t in tokens if t != blank)]
            ),
            "Repeats must be merged too.": lambda tokens, blank: [t for t in tokens if t != blank],
        },
    ),
    "masked_mean": Exercise(
        [(_values(2, 3, 6), torch.tensor([6, 2])), (_values(3, 2, 5), torch.tensor([1, 5, 3]))],
        lambda x, lengths: _speech(x, lengths).sum(-1) / lengths[:, None],
        {
            "The padding is in your mean.": lambda x, n: x.mean(-1),
            "Divide by each clip's own length.": lambda x, n: _speech(x, n).mean(-1),
            "The padding is not zero: mask it first.": lambda x, n: x.sum(-1) / n[:, None],
        },
    ),
    "conv_macs": Exercise(
        [(64, 128, 3, 1, 56), (128, 128, 3, 128, 28)],
        lambda before, after, k, groups, side: before // groups * after * k * k * side * side,
        {
            "An output sees only its own group's channels.": lambda b, a, k, g, s: (
                b * a * (k * s) ** 2
            ),
            "Those are FLOPs: a MAC counts once.": lambda b, a, k, g, s: (
                2 * b // g * a * (k * s) ** 2
            ),
            "Those are weights: each is used at every position.": lambda b, a, k, g, s: (
                b // g * a * k * k
            ),
        },
    ),
    "best_within": Exercise(
        [(_ROWS, 3.0), (_ROWS, 10.0), (_ROWS, 0.5)],
        lambda rows, ms: _best([r for r in rows if r["median_ms"] <= ms and r["status"] == "ok"]),
        {
            "You chose a row that failed its check.": lambda rows, ms: _best(
                [r for r in rows if r["median_ms"] <= ms]
            ),
            "That is the fastest; spend the budget on accuracy.": (
                lambda rows, ms: _best([r for r in rows if r["median_ms"] <= ms], "median_ms", -1)
            ),
        },
    ),
    "safe_rms": Exercise(
        [((300 + _values(2, 8)).half(),), (_values(3, 4).half(),)],
        lambda x: x.float().square().mean(-1).sqrt().half(),
        {
            "The square overflowed: cast before it.": lambda x: x.square().mean(-1).sqrt(),
            "Right values; now cast back to FP16.": lambda x: x.float().square().mean(-1).sqrt(),
        },
    ),
    "fake_quantize": Exercise(
        [(_values(3, 6) * torch.tensor([[0.01], [1.0], [30.0]]),), (_values(2, 9),)],
        lambda w: _quantize(w, w.abs().amax(1, keepdim=True)),
        {
            "One scale for all wipes out the small rows.": lambda w: _quantize(w, w.abs().max()),
            "The largest value may be negative: use abs.": lambda w: _quantize(w, w.amax(1, True)),
        },
    ),
    "floor_ms": Exercise(
        [(8e11, 3e8, 800e12, 3e12), (2e9, 6e9, 800e12, 3e12), (8e11, 3e9, 800e12, 3e12)],
        lambda flops, size, rate, bandwidth: 1000 * max(flops / rate, size / bandwidth),
        {
            "Arithmetic and copying overlap: take the larger.": lambda f, s, r, b: (
                1000 * (f / r + s / b)
            ),
            "A layer must also move its bytes.": lambda f, s, r, b: 1000 * f / r,
            "That is in seconds.": lambda f, s, r, b: max(f / r, s / b),
        },
    ),
    "fold_batch_norm": Exercise(
        [
            (_values(4, 4, 1, 1), _values(4), _values(4).abs() + 2),
            (_values(2, 3, 3, 3), _values(2), torch.ones(2)),
        ],
        lambda weight, gamma, variance: _fold(weight, gamma, (variance + 1e-5).sqrt()),
        {"Divide by the standard deviation, not the variance.": _fold},
    ),
    "pad_to_bucket": Exercise(
        [(20, [32, 64, 128]), (64, [128, 32, 64]), (70, [32, 64, 128]), (200, [32, 64, 128])],
        lambda length, buckets: min((b for b in buckets if b >= length), default=None),
        {
            "The nearest bucket may be too short.": lambda n, bs: min(bs, key=lambda b: abs(b - n)),
            "A text that fits nowhere would be cut in silence: return None.": (
                lambda n, bs: min((b for b in bs if b >= n), default=max(bs))
            ),
        },
    ),
    "calls_to_pay_back": Exercise(
        [(30.0, 5.0, 1.0), (120.0, 2.5, 2.0)],
        lambda build_s, before, after: 1000 * build_s / (before - after),
        {
            "The build is in seconds and the calls in milliseconds.": lambda s, b, a: s / (b - a),
            "A call saves only the difference.": lambda s, b, a: 1000 * s / b,
        },
    ),
    "in_flight": Exercise(
        [(2000.0, 8.0), (50.0, 120.0)],
        lambda per_second, latency_ms: per_second * latency_ms / 1000,
        {"The latency is in milliseconds.": operator.mul},
    ),
    "padding_share": Exercise(
        [([10, 20, 40], 4, 64), ([32], 1, 32), ([5, 7], 8, 32)],
        lambda lengths, rows, width: 1 - sum(lengths) / (rows * width),
        {
            "The empty rows are padding too.": lambda n, rows, width: 1 - mean(n) / width,
            "That is the share of real tokens.": lambda n, rows, width: sum(n) / (rows * width),
        },
    ),
    "files_per_second": Exercise(
        [(4.0, 8, 5.0, 128), (2.0, 32, 40.0, 32)],
        lambda decode, threads, engine, batch: 1000 / max(decode / threads, engine / batch),
        {
            "The stages overlap, so only the slower one counts.": lambda d, t, e, b: (
                1000 / (d / t + e / b)
            ),
            "That is the engine alone.": lambda d, t, e, b: 1000 * b / e,
        },
    ),
    "not_exactly_once": Exercise(
        [(["a", "b", "c"], ["c", "a", "a"]), (["b", "a"], ["a", "b"]), (["a", "b"], ["b", "b"])],
        lambda files, scored: [file for file in files if scored.count(file) != 1],
        {"A file that was scored twice counts too.": lambda fs, s: [f for f in fs if f not in s]},
    ),
}
