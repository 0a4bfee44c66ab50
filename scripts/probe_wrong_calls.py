"""Count the wrong calls of ResNet-50 engines at batch 1, under conditions that tell causes apart.

    python scripts/probe_wrong_calls.py wrong-calls.json

Each condition has a process and an empty kernel cache of its own. They all start together, and then
take turns: first on a quiet card, then beside a process that keeps it busy. Run nothing else
meanwhile. All of them together need about 50 GB of GPU memory, so on a smaller card give `--only`.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import nbhelpers
from nbhelpers import TrtRunner, compare, import_tensorrt
from nbhelpers.vision import load_classifier
from trtkit import machine
from trtkit.errors import brief
from trtkit.measure.tensors import DTYPES
from trtkit.runtime import libraries
from trtkit.runtime.engine import context_arguments

Run = Callable[[torch.Tensor], torch.Tensor]
# Seconds of calls. The FP32 fault spoils most calls, and the FP16 one very few.
SECONDS = {"quiet": {"fp16": 1.6, "fp32": 0.3}, "busy": {"fp16": 0.7, "fp32": 0.2}}


def runner(plan: bytes, x: torch.Tensor, **options: bool) -> Run:
    return TrtRunner(plan, **options)


def after_batch_128(plan: bytes, x: torch.Tensor) -> Run:
    run = TrtRunner(plan)
    run(x)
    run(x.repeat(128, 1, 1, 1))
    return run


def with_kept_kernels(plan: bytes, x: torch.Tensor) -> Run:
    TrtRunner(plan)(x)
    return TrtRunner(plan)


def as_batch_2(plan: bytes, x: torch.Tensor) -> Run:
    run = TrtRunner(plan)
    return lambda x: run(x.repeat(2, 1, 1, 1))[:1]


def with_detailed_nvtx(plan: bytes, x: torch.Tensor) -> Run:
    context = TrtRunner(plan).context(x)
    context.trt.nvtx_verbosity = import_tensorrt().ProfilingVerbosity.DETAILED
    return context


def with_events_between_layers(plan: bytes, x: torch.Tensor) -> Run:
    """A profiler that is never read still puts an event after each layer, which may part them."""
    context = TrtRunner(plan).context(x)  # bare bytes have no precision, so it adds none itself
    context.trt.profiler = import_tensorrt().Profiler()
    context.trt.enqueue_emits_profile = False
    return context


def bare(plan: bytes, x: torch.Tensor, own_graph: bool = False) -> Run:
    """Use none of the runner's code: fixed buffers, and an idle card before and after each call."""
    trt = import_tensorrt()
    runtime = trt.Runtime(nbhelpers.logger())
    engine = runtime.deserialize_cuda_engine(plan)
    arguments, kernels = context_arguments(trt, engine, specialize=True)
    if own_graph:
        arguments[0].cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
    context, stream = engine.create_execution_context(*arguments), torch.cuda.Stream()
    source, target = x.clone(), x.new_empty(1, 1000)
    context.set_input_shape("x", tuple(x.shape))
    for place, tensor in enumerate((source, target)):
        context.set_tensor_address(engine.get_tensor_name(place), tensor.data_ptr())

    def run(x: torch.Tensor, keep: Any = (runtime, engine, arguments, kernels)) -> torch.Tensor:
        source.copy_(x)
        torch.cuda.synchronize()
        if not context.execute_async_v3(stream.cuda_stream):
            raise RuntimeError(libraries.last_errors())
        torch.cuda.synchronize()
        return target.clone()

    return run


@dataclass(frozen=True)
class Condition:
    start: Callable[[bytes, torch.Tensor], Run] = runner
    batches: tuple[int, int, int] = (1, 128, 128)
    settings: dict[str, int] = field(default_factory=dict)
    any_card: bool = False
    blocking: bool = False


in_graph = partial(runner, cuda_graph=True)
CONDITIONS = {
    "fresh runner": Condition(),
    "after batch 128": Condition(after_batch_128),
    "kept kernels": Condition(with_kept_kernels),
    "CUDA_LAUNCH_BLOCKING=1": Condition(blocking=True),
    "CUDA graph": Condition(in_graph),
    "specialize=False": Condition(partial(runner, specialize=False)),
    "bare context": Condition(bare),
    "fixed batch": Condition(batches=(1, 1, 1)),
    "fixed batch, CUDA graph": Condition(in_graph, batches=(1, 1, 1)),
    "detailed NVTX": Condition(with_detailed_nvtx),
    "events between layers": Condition(with_events_between_layers),
    "as batch 2": Condition(as_batch_2),
    "TensorRT's own graph": Condition(partial(bare, own_graph=True)),
    "no auxiliary streams": Condition(settings={"max_aux_streams": 0}),
    "plan for any card": Condition(any_card=True),
}


def export(folder: Path) -> None:
    """Write notebook 03's two ONNX files, and two photographs with FP32's scores for them."""
    resnet = load_classifier("resnet50.a1_in1k")
    images, shapes = resnet.photo_batch(2), {"x": [(n, 3, 224, 224) for n in (1, 128, 128)]}
    torch.save((images, resnet.model(images)), folder / "images.pt")
    for precision in SECONDS["quiet"]:
        model, x = nbhelpers.cast(resnet.model, DTYPES[precision]), images.to(DTYPES[precision])
        nbhelpers.export_onnx(model, x, folder / f"{precision}.onnx", shapes, check=False)


def build(path: Path, condition: Condition) -> bytes:
    trt = import_tensorrt()
    builder, network = nbhelpers.new_network()
    parser = trt.OnnxParser(network, nbhelpers.logger())
    if not parser.parse_from_file(str(path)):
        raise RuntimeError(libraries.last_errors())
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    profile.set_shape("x", *((n, 3, 224, 224) for n in condition.batches))
    config.add_optimization_profile(profile)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    for name, value in condition.settings.items():
        setattr(config, name, value)
    if not condition.any_card:
        libraries.target_this_gpu(config)
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise RuntimeError(libraries.last_errors())
    return bytes(plan)


def count(run: Run, images: torch.Tensor, expected: torch.Tensor, seconds: float) -> dict[str, Any]:
    """Call on each image in turn, so that a value left by the last call is a wrong one."""
    outputs, times, ends = list[torch.Tensor](), [], time.perf_counter() + seconds
    while (started := time.perf_counter()) < ends or len(outputs) < len(images):
        outputs.append(run(images[len(outputs) % len(images)][None]).cpu())
        times.append(time.perf_counter() - started)
    wrong, unusual, worst = 0, 0, 0.0
    for place, right in enumerate(expected):
        rows = torch.cat(outputs[place :: len(images)]).nan_to_num(nan=6e4)
        distinct, repeats = rows.float().unique(dim=0, return_counts=True)
        unusual += len(rows) - int(repeats.max())
        # From the furthest inwards, until one agrees.
        for index in (distinct - right).abs().amax(1).argsort(descending=True):
            agreement = compare(distinct[index][None].to(rows.dtype), right[None])
            worst = max(worst, agreement.error)
            if agreement:
                break
            wrong += int(repeats[index])
    ms = 1000 * sorted(times)[len(times) // 2]
    return {"calls": len(outputs), "wrong": wrong, "unusual": unusual, "worst": worst, "ms": ms}


def work(name: str, folder: Path, pipe: Connection) -> None:
    """Get both engines of one condition ready, and count whenever the parent names a round."""
    torch.set_num_threads(1)
    images, expected = torch.load(folder / "images.pt")
    runs, errors = {}, {}
    for precision in SECONDS["quiet"]:
        try:
            plan = build(folder / f"{precision}.onnx", CONDITIONS[name])
            x = images.to("cuda", DTYPES[precision])
            run = CONDITIONS[name].start(plan, x[:1].clone())
            run(x[:1]).cpu()
            runs[precision] = run, x
        except Exception as error:  # the other conditions still count
            errors[precision] = {"error": brief(error)}
    pipe.send("ready")
    for card in iter(pipe.recv, None):
        found = dict(errors)
        for precision, (run, x) in runs.items():
            try:
                found[precision] = count(run, x, expected, SECONDS[card][precision])
            except Exception as error:
                found[precision] = {"error": brief(error)}
        pipe.send(found)


def keep_busy(started: threading.Event, stop: threading.Event) -> None:
    x = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
    while not stop.is_set():
        (x @ x).sum().item()
        started.set()


def receive(pipe: Connection, ends: float) -> Any:
    """Return a worker's next message, or None if it has died or time runs out."""
    with suppress(EOFError, OSError):
        return pipe.recv() if pipe.poll(max(ends - time.monotonic(), 0)) else None
    return None


def described(found: dict[str, Any]) -> str:
    if "error" in found:
        return found["error"]
    return (
        "{wrong} of {calls} wrong, {unusual} unlike the usual answer, worst error {worst:.1e}, "
        "{ms:.2f} ms"
    ).format(**found)


def take_turns(pipes: dict[str, Connection], seconds: float, out: Path) -> None:
    ends, rows = time.monotonic() + seconds, []
    counting = len(pipes) * sum(sum(each.values()) for each in SECONDS.values())
    ready = {name for name, pipe in pipes.items() if receive(pipe, ends - counting)}
    started, stop = threading.Event(), threading.Event()
    for card in SECONDS:
        if card == "busy":
            threading.Thread(target=keep_busy, args=(started, stop), daemon=True).start()
            started.wait(10)
        for name, pipe in pipes.items():
            ready |= {other for other in pipes.keys() - ready if receive(pipes[other], 0)}
            found, others = None, len(pipes) - len(ready)
            if name in ready and time.monotonic() < ends + 15:
                with suppress(OSError):
                    pipe.send(card)
                    found = receive(pipe, time.monotonic() + 15)
            if not found:
                ready.discard(name)
            found = found or {"both": {"error": "not counted: it died, or time ran out"}}
            line = "; ".join(f"{key.upper()} {described(each)}" for key, each in found.items())
            note = f" ({others} other conditions were not ready)" if others else ""
            print(f"{name}, {card} card: {line}{note}", flush=True)
            rows.append({"condition": name, "card": card, "not_ready": others, **found})
            out.write_text(json.dumps({"machine": machine.describe(), "rows": rows}, indent=1))
    stop.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--only", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    parser.add_argument("--seconds", type=float, default=120, help="the time on the GPU, roughly")
    args = parser.parse_args()
    libraries.require_gpu("The probe")
    processes, pipes = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as folder:
        export(Path(folder))
        print(f"Exported. Starting {len(args.only)} conditions.", flush=True)
        try:
            for number, name in enumerate(args.only):
                os.environ["NBHELPERS_CACHE"] = str(Path(folder, str(number)))
                os.environ["CUDA_LAUNCH_BLOCKING"] = str(int(CONDITIONS[name].blocking))
                pipes[name], theirs = processes.Pipe()
                processes.Process(target=work, args=(name, Path(folder), theirs)).start()
                theirs.close()
            os.environ["CUDA_LAUNCH_BLOCKING"] = "0"
            take_turns(pipes, args.seconds, args.out)
        finally:
            for process in processes.active_children():
                process.kill()
                process.join()


if __name__ == "__main__":
    main()
