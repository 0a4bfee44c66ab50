"""Count the wrong calls of ResNet-50 engines at batch 1, under conditions that tell causes apart.

    python scripts/probe_wrong_calls.py wrong-calls.json

Each condition has a process and an empty kernel cache of its own. They all start together, and then
take turns: first on a quiet GPU, then beside a process that keeps it busy. Run nothing else
meanwhile. All of them together need about 50 GB of GPU memory, so on a smaller GPU give `--only`.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import torch

import nbhelpers
from nbhelpers import TrtRunner, compare, import_tensorrt
from nbhelpers.vision import load_classifier
from trtkit import machine
from trtkit.errors import brief
from trtkit.measure.tensors import DTYPES
from trtkit.runtime import libraries
from trtkit.runtime.kernel_cache import runtime_config
from trtkit.runtime.trt_log import last_errors

Run = Callable[[torch.Tensor], torch.Tensor]
Counts = dict[str, Any]  # what `count` returns, or {"error": ...}

PRECISIONS = ("fp16", "fp32")
# Seconds of calls in each round. The FP32 bug spoils most calls, and the FP16 one very few.
SECONDS = {"quiet": {"fp16": 1.6, "fp32": 0.3}, "busy": {"fp16": 0.7, "fp32": 0.2}}
REPLY_SECONDS = 15


def runner(plan: bytes, x: torch.Tensor, **options: bool) -> TrtRunner:
    """Make a runner that does not keep kernels in order, since that would hide the bug."""
    unprotected = TrtRunner(plan, **options)
    unprotected.serialize_kernels = False
    return unprotected


def after_batch_128(plan: bytes, x: torch.Tensor) -> Run:
    run = runner(plan, x)
    run(x)
    run(x.repeat(128, 1, 1, 1))
    return run


def with_kept_kernels(plan: bytes, x: torch.Tensor) -> Run:
    runner(plan, x)(x)
    return runner(plan, x)


def as_batch_2(plan: bytes, x: torch.Tensor) -> Run:
    run = runner(plan, x)
    return lambda x: run(x.repeat(2, 1, 1, 1))[:1]


def with_detailed_nvtx(plan: bytes, x: torch.Tensor) -> Run:
    context = runner(plan, x).context(x)
    context.trt.nvtx_verbosity = import_tensorrt().ProfilingVerbosity.DETAILED
    return context


def with_events_between_layers(plan: bytes, x: torch.Tensor) -> Run:
    """This is the workaround that `TrtRunner` uses: a CUDA event after each layer."""
    protected = TrtRunner(plan)
    protected.serialize_kernels = True
    return protected.context(x)


class BareContext:
    """Uses none of the runner's code: fixed buffers, and an idle GPU before and after each call."""

    def __init__(self, plan: bytes, x: torch.Tensor, own_graph: bool = False) -> None:
        trt = import_tensorrt()
        self.runtime = trt.Runtime(nbhelpers.logger())
        self.engine = self.runtime.deserialize_cuda_engine(plan)
        if libraries.is_rtx():
            self.config, self.kernels = runtime_config(trt, self.engine, specialize=True)
            if own_graph:
                self.config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            self.context = self.engine.create_execution_context(self.config)
        elif own_graph:
            raise RuntimeError("Only TensorRT-RTX captures graphs of its own.")
        else:
            self.context = self.engine.create_execution_context()

        self.stream = torch.cuda.Stream()
        self.source = x.clone()
        self.target = x.new_empty(1, 1000)
        self.context.set_input_shape("x", tuple(x.shape))
        self.context.set_tensor_address(self.engine.get_tensor_name(0), self.source.data_ptr())
        self.context.set_tensor_address(self.engine.get_tensor_name(1), self.target.data_ptr())

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        self.source.copy_(x)
        torch.cuda.synchronize()
        if not self.context.execute_async_v3(self.stream.cuda_stream):
            raise RuntimeError(last_errors())
        torch.cuda.synchronize()
        return self.target.clone()


@dataclass(frozen=True)
class Condition:
    """One way to build and run the engine.

    Attributes:
        start: Takes the plan and an example, and returns the function to call.
        batches: The (min, opt, max) batch sizes to build for.
        settings: Attributes to set on the builder's config.
        any_gpu: Whether to build for every RTX GPU, and not for this one alone.
        blocking: Whether to set CUDA_LAUNCH_BLOCKING=1.
    """

    start: Callable[[bytes, torch.Tensor], Run] = runner
    batches: tuple[int, int, int] = (1, 128, 128)
    settings: dict[str, int] = field(default_factory=dict)
    any_gpu: bool = False
    blocking: bool = False


in_graph = partial(runner, cuda_graph=True)
CONDITIONS = {
    "fresh runner": Condition(),
    "after batch 128": Condition(after_batch_128),
    "kept kernels": Condition(with_kept_kernels),
    "CUDA_LAUNCH_BLOCKING=1": Condition(blocking=True),
    "CUDA graph": Condition(in_graph),
    "specialize=False": Condition(partial(runner, specialize=False)),
    "bare context": Condition(BareContext),
    "fixed batch": Condition(batches=(1, 1, 1)),
    "fixed batch, CUDA graph": Condition(in_graph, batches=(1, 1, 1)),
    "detailed NVTX": Condition(with_detailed_nvtx),
    "events between layers": Condition(with_events_between_layers),
    "as batch 2": Condition(as_batch_2),
    "TensorRT's own graph": Condition(partial(BareContext, own_graph=True)),
    "no auxiliary streams": Condition(settings={"max_aux_streams": 0}),
    "plan for any card": Condition(any_gpu=True),
}


def export(folder: Path) -> None:
    """Write notebook 03's two ONNX files, and two photographs with FP32's scores for them."""
    resnet = load_classifier("resnet50.a1_in1k")
    images = resnet.photo_batch(2)
    torch.save((images, resnet.model(images)), folder / "images.pt")
    shapes = {"x": [(n, 3, 224, 224) for n in (1, 128, 128)]}
    for precision in PRECISIONS:
        model = nbhelpers.cast(resnet.model, DTYPES[precision])
        x = images.to(DTYPES[precision])
        nbhelpers.export_onnx(model, x, folder / f"{precision}.onnx", shapes, check=False)


def build(path: Path, condition: Condition) -> bytes:
    """Build a plan with TensorRT's own calls, so with no cache and no workaround."""
    trt = import_tensorrt()
    builder, network = nbhelpers.new_network()
    parser = trt.OnnxParser(network, nbhelpers.logger())
    if not parser.parse_from_file(str(path)):
        raise RuntimeError(last_errors())

    profile = builder.create_optimization_profile()
    low, best, high = [(n, 3, 224, 224) for n in condition.batches]
    profile.set_shape("x", low, best, high)
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    for name, value in condition.settings.items():
        setattr(config, name, value)
    if not condition.any_gpu:
        libraries.target_this_gpu(config)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError(last_errors())
    return bytes(plan)


def count(run: Run, images: torch.Tensor, expected: torch.Tensor, seconds: float) -> Counts:
    """Call on each image in turn, so that a value left by the last call is a wrong one."""
    outputs: list[torch.Tensor] = []
    times = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(outputs) < len(images):
        image = images[len(outputs) % len(images)][None]
        started = time.perf_counter()
        outputs.append(run(image).cpu())
        times.append(time.perf_counter() - started)

    wrong = 0
    unusual = 0
    worst = 0.0
    for place, right in enumerate(expected):
        rows = torch.cat(outputs[place :: len(images)]).nan_to_num(nan=6e4)
        distinct, repeats = rows.float().unique(dim=0, return_counts=True)
        unusual += len(rows) - int(repeats.max())
        # From the furthest inwards, until one agrees.
        for index in (distinct - right).abs().amax(1).argsort(descending=True):
            comparison = compare(distinct[index][None].to(rows.dtype), right[None])
            worst = max(worst, comparison.error)
            if comparison:
                break
            wrong += int(repeats[index])
    ms = 1000 * median(times)
    return {"calls": len(outputs), "wrong": wrong, "unusual": unusual, "worst": worst, "ms": ms}


def work(name: str, folder: Path, pipe: Connection) -> None:
    """Get both engines of one condition ready, and count whenever the parent names a round."""
    torch.set_num_threads(1)
    images, expected = torch.load(folder / "images.pt")
    condition = CONDITIONS[name]
    ready = {}
    errors = {}
    for precision in PRECISIONS:
        try:
            plan = build(folder / f"{precision}.onnx", condition)
            x = images.to("cuda", DTYPES[precision])
            run = condition.start(plan, x[:1].clone())
            run(x[:1]).cpu()
            ready[precision] = (run, x)
        except Exception as error:  # the other conditions still count
            errors[precision] = {"error": brief(error)}
    pipe.send("ready")

    for round_name in iter(pipe.recv, None):
        found = dict(errors)
        for precision, (run, x) in ready.items():
            try:
                found[precision] = count(run, x, expected, SECONDS[round_name][precision])
            except Exception as error:
                found[precision] = {"error": brief(error)}
        pipe.send(found)


@contextmanager
def busy_gpu() -> Iterator[None]:
    """Keep the GPU busy with matmuls, from a thread of this process."""
    started = threading.Event()
    stop = threading.Event()

    def multiply() -> None:
        x = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
        while not stop.is_set():
            (x @ x).sum().item()
            started.set()

    threading.Thread(target=multiply, daemon=True).start()
    started.wait(10)
    try:
        yield
    finally:
        stop.set()


def receive(pipe: Connection, deadline: float) -> Any:
    """Return a worker's next message, or None if it has died or time runs out."""
    with suppress(EOFError, OSError):
        if pipe.poll(max(deadline - time.monotonic(), 0)):
            return pipe.recv()
    return None


def ask(pipe: Connection, round_name: str) -> dict[str, Counts] | None:
    """Have a worker count. Return what it found in each precision, or None if it does not reply."""
    try:
        pipe.send(round_name)
    except OSError:
        return None
    return receive(pipe, time.monotonic() + REPLY_SECONDS)


def described(counts: Counts) -> str:
    if "error" in counts:
        return counts["error"]
    return (
        f"{counts['wrong']} of {counts['calls']} wrong, {counts['unusual']} unlike the usual "
        f"answer, worst error {counts['worst']:.1e}, {counts['ms']:.2f} ms"
    )


def run_round(
    round_name: str, pipes: dict[str, Connection], ready: set[str], deadline: float
) -> Iterator[Counts]:
    """Give each condition its turn, and yield its row. `ready` is kept up to date."""
    for name, pipe in pipes.items():
        for late in pipes.keys() - ready:
            if receive(pipes[late], deadline=0):
                ready.add(late)
        not_ready = len(pipes) - len(ready)

        found = None
        if name in ready and time.monotonic() < deadline + REPLY_SECONDS:
            found = ask(pipe, round_name)
        if not found:
            ready.discard(name)
            found = {"both": {"error": "not counted: it died, or time ran out"}}

        line = "; ".join(f"{key.upper()} {described(counts)}" for key, counts in found.items())
        note = f" ({not_ready} other conditions were not ready)" if not_ready else ""
        print(f"{name}, {round_name} GPU: {line}{note}", flush=True)
        yield {"condition": name, "card": round_name, "not_ready": not_ready, **found}


def take_turns(pipes: dict[str, Connection], seconds: float, out: Path) -> None:
    """Wait for the workers, and run both rounds. `out` is rewritten after each row."""
    deadline = time.monotonic() + seconds
    counting_seconds = len(pipes) * sum(sum(each.values()) for each in SECONDS.values())
    ready = {name for name, pipe in pipes.items() if receive(pipe, deadline - counting_seconds)}
    rows = []
    for round_name in SECONDS:
        with busy_gpu() if round_name == "busy" else nullcontext():
            for row in run_round(round_name, pipes, ready, deadline):
                rows.append(row)
                out.write_text(json.dumps({"machine": machine.describe(), "rows": rows}, indent=1))


def start_worker(name: str, folder: Path, cache: Path) -> Connection:
    """Start one condition's process, and return the pipe to it."""
    os.environ["NBHELPERS_CACHE"] = str(cache)
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1" if CONDITIONS[name].blocking else "0"
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    spawn.Process(target=work, args=(name, folder, theirs)).start()
    theirs.close()
    os.environ["CUDA_LAUNCH_BLOCKING"] = "0"
    return ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--only", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    parser.add_argument("--seconds", type=float, default=120, help="the time on the GPU, roughly")
    args = parser.parse_args()
    libraries.require_gpu("The probe")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        export(folder)
        print(f"Exported. Starting {len(args.only)} conditions.", flush=True)
        try:
            pipes = {}
            for number, name in enumerate(args.only):
                pipes[name] = start_worker(name, folder, cache=folder / str(number))
            take_turns(pipes, args.seconds, args.out)
        finally:
            for process in multiprocessing.active_children():
                process.kill()
                process.join()


if __name__ == "__main__":
    main()
