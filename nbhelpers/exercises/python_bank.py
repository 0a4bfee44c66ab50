"""The exercises of notebooks 00 to 13 that need no TensorRT."""

from itertools import groupby
from statistics import mean, median, mode
from typing import Any

import torch

from nbhelpers.exercises.bank import RIGHT, Answer, Answers, NotYet, exercise, random_tensor


class PretendGpu:
    """A queue of work and a clock, in milliseconds. It lets a laptop practise timing a GPU."""

    LAUNCH_MS = 0.005
    START_MS = 500.0  # what the first launch costs besides

    def __init__(self, work_ms: float) -> None:
        self._work = work_ms
        self._now = 0.0
        self._busy_until = 0.0
        self._start = self.START_MS

    def launch(self) -> None:
        self._now += self.LAUNCH_MS
        self._busy_until = max(self._now, self._busy_until) + self._start + self._work
        self._start = 0.0

    def synchronize(self) -> None:
        self._now = max(self._now, self._busy_until)

    def clock(self) -> float:
        return self._now

    def __repr__(self) -> str:
        return f"a GPU that takes {self._work:g} ms a call"


@exercise((PretendGpu(5.0),), (PretendGpu(40.0),))
def time_one_call(gpu: PretendGpu) -> Answers:
    yield RIGHT, gpu._work
    yield "You timed the launch. Wait for the work before you read the clock.", gpu.LAUNCH_MS
    yield "You timed the first call. Warm up first.", gpu.START_MS + gpu._work
    yield "The warm-up was still running when your clock started.", gpu.START_MS + 2 * gpu._work


@exercise(([4.1, 4.0, 60.0, 4.0, 3.9], 128), ([0.49, 9.0, 0.4, 0.5, 0.61], 1))
def images_per_second(samples_ms: list[float], batch: int) -> Answers:
    yield RIGHT, 1000 * batch / median(samples_ms)
    yield "One slow call dragged your mean. Use the median.", 1000 * batch / mean(samples_ms)
    yield "That is calls a second; a call holds a batch.", 1000 / median(samples_ms)
    yield "The samples are in milliseconds.", batch / median(samples_ms)


@exercise(
    (random_tensor(8, 5), random_tensor(8, 5) + random_tensor(8, 5, seed=1)),
    (random_tensor(7, 3), random_tensor(7, 3, seed=1)),
)
def same_top1(scores: torch.Tensor, reference: torch.Tensor) -> Answers:
    same = (scores.argmax(1) == reference.argmax(1)).float()
    down_columns = (scores.argmax(0) == reference.argmax(0)).float()
    yield RIGHT, same.mean().item()
    yield "That is a count; divide by the images.", same.sum().item()
    yield "That is a percentage; return a fraction.", 100 * same.mean().item()
    yield "Take the argmax over classes, axis 1.", down_columns.mean().item()


@exercise(([4, 8, 1, 8, 32, 8, 2, 3, 5],), ([16, 64, 2, 2, 24, 2, 32],))
def batch_range(seen: list[int]) -> Answers:
    low = min(seen)
    high = max(seen)
    yield RIGHT, (low, mode(seen), high)
    yield "Kernels are chosen for opt: make it the commonest size.", (low, high, high)
    yield "The mean may never occur: make opt the commonest size.", (low, int(mean(seen)), high)
    yield "The median may be rare: make opt the commonest size.", (low, median(seen), high)


def _require_contiguous(answer: Answer, *case: object) -> object:
    made = answer(*case)
    arrays = made if isinstance(made, list | tuple) else []
    for array in arrays:
        if hasattr(array, "shape") and not torch.as_tensor(array).is_contiguous():
            raise NotYet("TensorRT reads memory in order, so each constant must be contiguous.")
    return made


@exercise(
    (random_tensor(3, 5), random_tensor(3)),
    (random_tensor(4, 4), random_tensor(4)),
    run=_require_contiguous,
)
def dense_constants(weight: torch.Tensor, bias: torch.Tensor) -> Answers:
    yield RIGHT, (weight.T, bias[None])
    yield "A reshape keeps the order: transpose.", (weight.reshape(weight.T.shape), bias[None])
    yield "TensorRT adds tensors of equal rank: the bias needs an axis.", (weight.T, bias)
    yield "PyTorch stores (outputs, inputs): transpose.", (weight, bias[None])


@exercise((28,), (32,), (30,), (33,), (35,), (64,))
def dense_inputs(side: int) -> Answers:
    last_side = ((side - 4) // 2 - 4) // 2
    yield RIGHT, 50 * last_side**2
    yield "An unpadded 5x5 convolution takes 4 off each side's length.", 50 * (side // 4) ** 2
    yield "That is one channel; there are 50.", last_side**2


@exercise((8, 160, 224, 320), (32, 128, 256, 512))
def image_shapes(batch: int, low: int, usual: int, high: int) -> Answers:
    larger = [(batch, 3, usual, usual), (batch, 3, high, high)]
    yield RIGHT, {"x": [(1, 3, low, low), *larger]}
    yield "The batch must be able to fall to 1.", {"x": [(batch, 3, low, low), *larger]}


@exercise(*[(random_tensor(batch, batch + 2, 3, 3),) for batch in (2, 5, 1)], exports=True)
def flatten_any_batch(x: torch.Tensor) -> Answers:
    yield RIGHT, x.flatten(1)
    yield "That merges the images: keep axis 0.", x.flatten()
    yield "That fixes the batch at 1: keep axis 0.", x.reshape(1, -1)


@exercise(([1, 1, 0, 1, 2, 2, 0], 0), ([9, 3, 3, 9, 9, 3, 0], 9), ([5, 4, 4, 4, 5], 0))
def ctc_collapse(tokens: list[int], blank: int) -> Answers:
    no_blanks = [token for token in tokens if token != blank]
    merged_last = [token for token, _ in groupby(no_blanks)]
    yield RIGHT, [token for token, _ in groupby(tokens) if token != blank]
    yield "Merge before dropping blanks: a blank keeps doubled letters apart.", merged_last
    yield "Repeats must be merged too.", no_blanks


@exercise(
    (random_tensor(2, 3, 6), torch.tensor([6, 2])),
    (random_tensor(3, 2, 5), torch.tensor([1, 5, 3])),
    exports=True,
)
def masked_mean(x: torch.Tensor, lengths: torch.Tensor) -> Answers:
    masked = x * (torch.arange(x.shape[-1]) < lengths[:, None, None])
    yield RIGHT, masked.sum(-1) / lengths[:, None]
    yield "The padding is in your mean.", x.mean(-1)
    yield "Divide by each clip's own length.", masked.mean(-1)
    yield "The padding is not zero: mask it first.", x.sum(-1) / lengths[:, None]


@exercise((64, 128, 3, 1, 56), (128, 128, 3, 128, 28), (32, 48, 5, 4, 7))
def conv_macs(before: int, after: int, kernel: int, groups: int, side: int) -> Answers:
    weights = before // groups * after * kernel**2
    yield RIGHT, weights * side**2
    yield "An output sees only its own group's channels.", groups * weights * side**2
    yield "Those are FLOPs: a MAC counts once.", 2 * weights * side**2
    yield "Those are weights: each is used at every position.", weights


Row = dict[str, Any]  # a row of results, with a metric of its own
_ROWS = [
    {"label": "medium", "median_ms": 2.0, "top1": 78.0, "status": "ok"},
    {"label": "large", "median_ms": 6.0, "top1": 82.0, "status": "ok"},
    {"label": "small", "median_ms": 1.0, "top1": 70.0, "status": "ok"},
    {"label": "broken", "median_ms": 2.5, "top1": 79.0, "status": "wrong"},
    {"label": "old", "median_ms": 2.8, "top1": 72.0, "status": "ok"},
]


@exercise((_ROWS, 3.0), (_ROWS, 10.0), (_ROWS, 0.5))
def best_within(rows: list[Row], budget_ms: float) -> Answers:
    def best(candidates: list[Row]) -> str | None:
        return max(candidates, key=lambda row: row["top1"])["label"] if candidates else None

    in_time = [row for row in rows if row["median_ms"] <= budget_ms]
    yield RIGHT, best([row for row in in_time if row["status"] == "ok"])
    yield "You chose a row that failed its check.", best(in_time)
    yield "That is the fastest; spend the budget on accuracy.", "small" if in_time else None


@exercise(
    ((300 + random_tensor(2, 8)).half(),),
    (random_tensor(2, 3, 4).half(),),
    (300 * torch.eye(4).half(),),  # a square overflows, and the mean of the squares does not
)
def safe_rms(x: torch.Tensor) -> Answers:
    mean_square = x.float().square().mean(-1)
    in_fp32 = mean_square.sqrt()
    fix = "Cast up before you square, and cast back only after the root."
    yield RIGHT, in_fp32.half()
    yield f"The squares overflowed FP16. {fix}", x.square().mean(-1).sqrt()
    yield "You cast back too early: only the root fits in FP16.", mean_square.half().sqrt()
    yield "Right values; now cast back to FP16.", in_fp32


@exercise((random_tensor(3, 6) * torch.tensor([[0.1], [1.0], [30.0]]),), (random_tensor(4, 9),))
def fake_quantize(weight: torch.Tensor) -> Answers:
    def rounded(peak: torch.Tensor) -> torch.Tensor:
        return (weight / (peak / 127)).round() * (peak / 127)

    yield RIGHT, rounded(weight.abs().amax(1, keepdim=True))
    yield "One scale for all wipes out the small rows.", rounded(weight.abs().max())
    yield "The largest value may be negative: use abs.", rounded(weight.amax(1, keepdim=True))


@exercise((8e11, 3e8, 800e12, 3e12), (2e9, 6e9, 800e12, 3e12), (8e11, 3e9, 400e12, 2e12))
def floor_ms(flops: float, size: float, rate: float, bandwidth: float) -> Answers:
    arithmetic_ms = 1000 * flops / rate
    memory_ms = 1000 * size / bandwidth
    yield RIGHT, max(arithmetic_ms, memory_ms)
    yield "Arithmetic and copying overlap: take the larger.", arithmetic_ms + memory_ms
    yield "A layer must also move its bytes.", arithmetic_ms
    yield "That is in seconds.", max(arithmetic_ms, memory_ms) / 1000


@exercise(
    (random_tensor(4, 4, 1, 1), random_tensor(4), random_tensor(4, seed=1).abs() + 2),
    (random_tensor(2, 3, 3, 3), random_tensor(2), torch.tensor([1e-5, 0.5])),
)
def fold_batch_norm(weight: torch.Tensor, gamma: torch.Tensor, variance: torch.Tensor) -> Answers:
    def fold(divisor: torch.Tensor) -> torch.Tensor:
        return weight * (gamma / divisor)[:, None, None, None]

    yield RIGHT, fold((variance + 1e-5).sqrt())
    yield "Divide by the standard deviation, not the variance.", fold(variance + 1e-5)
    yield "A variance may be tiny: add 1e-5 before the root.", fold(variance.sqrt())


@exercise((20, [64, 32, 128]), (64, [128, 32, 64]), (70, [32, 64, 128]), (200, [32, 64, 128]))
def pad_to_bucket(length: int, buckets: list[int]) -> Answers:
    fitting = [size for size in buckets if size >= length]
    yield RIGHT, min(fitting, default=None)
    yield "The nearest may be too short.", min(buckets, key=lambda size: abs(size - length))
    yield "If no bucket holds it, return None.", min(fitting, default=max(buckets))


@exercise((30.0, 5.0, 1.0), (120.0, 2.5, 2.0))
def calls_to_pay_back(build_s: float, before_ms: float, after_ms: float) -> Answers:
    yield RIGHT, 1000 * build_s / (before_ms - after_ms)
    yield "The build is in seconds, a call in milliseconds.", build_s / (before_ms - after_ms)
    yield "A call saves only the difference.", 1000 * build_s / before_ms


@exercise((2000.0, 8.0), (50.0, 120.0))
def in_flight(per_second: float, latency_ms: float) -> Answers:
    yield RIGHT, per_second * latency_ms / 1000
    yield "The latency is in milliseconds.", per_second * latency_ms


@exercise(([10, 20, 40], 4, 64), ([32], 1, 32), ([5, 7], 8, 32))
def padding_share(lengths: list[int], rows: int, width: int) -> Answers:
    yield RIGHT, 1 - sum(lengths) / (rows * width)
    yield "The empty rows are padding too.", 1 - mean(lengths) / width
    yield "That is the share of real tokens.", sum(lengths) / (rows * width)


@exercise((4.0, 8, 5.0, 128), (2.0, 32, 40.0, 16))
def files_per_second(decode_ms: float, threads: int, engine_ms: float, batch: int) -> Answers:
    decoding = decode_ms / threads
    inference = engine_ms / batch
    yield RIGHT, 1000 / max(decoding, inference)
    yield "The stages overlap, so only the slower one counts.", 1000 / (decoding + inference)
    yield "That is the engine alone.", 1000 / inference


@exercise((["c", "b", "a"], ["b", "a", "a"]), (["b", "a"], ["a", "b"]), (["a", "b"], ["a", "a"]))
def not_exactly_once(files: list[str], scored: list[str]) -> Answers:
    yield RIGHT, [file for file in files if scored.count(file) != 1]
    yield "A file scored twice counts too.", [file for file in files if file not in scored]


@exercise((30, 9, 3, 64, 256), (32, 32, 4, 128, 8192))
def cache_bytes(blocks: int, heads: int, group: int, head_size: int, slots: int) -> Answers:
    right = blocks * 2 * (heads // group) * slots * head_size * 2
    yield RIGHT, right
    yield "That is half. A slot holds a key and a value, and a number takes two bytes.", right // 2
    yield "Heads that share their keys and values store them only once.", right * group


@exercise((torch.tensor([0, 2, 5]), 6, 3), (torch.tensor([4]), 8, 2), exports=True)
def visible_slots(positions: torch.Tensor, slots: int, window: int) -> Answers:
    age = positions[:, None] - torch.arange(slots)
    yield RIGHT, (age >= 0) & (age < window)
    yield "Off by one: the window includes the token itself.", (age >= 0) & (age <= window)
    yield "Off by one: a token sees its own slot.", (age > 0) & (age <= window)
    yield "A token must not see the slots after it.", age < window
