"""Serve a saved folder over HTTP. It needs aiohttp, its requirements.txt and, for text, tokenizers.

POST /predict takes a JSON object with a nested list for each input that saved.json names, batch
axis included, and returns one for each output. If the folder holds a tokenizer.json, it also takes
{"text": ...}, one or a list, with "text_pair" and "truncate": true if you want them. GET /health
runs the model once, and GET /stats counts the work done. The server has no authentication and no
TLS, so it listens on the loopback address alone: put a proxy in front of it.
"""

import argparse
import asyncio
import json
import os
import runpy
import signal
import socket
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from importlib import import_module, util
from itertools import cycle, groupby, islice, product
from operator import gt, lt
from pathlib import Path
from typing import Any

import numpy as np
import torch
from aiohttp import web

HOST = "127.0.0.1"
MAX_WAITING = 1024  # requests; further ones are told to come back later
MAX_BODY_BYTES = 32_000_000
MAX_TEXTS, MAX_CHARACTERS = 64, 20_000  # in a request, and in a text
TOKENS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

Arrays = list[np.ndarray]  # a request: one array for each of the model's inputs
Answer = dict[str, Any]  # a tensor, or a nested list, for each of its outputs


class Refused(Exception):
    """Why one request gets no answer, and the HTTP status that says so."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@contextmanager
def explained(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has its own errors
        raise ValueError(f"{problem}: {error}") from error


class SavedModel:
    """A folder's model. `buckets` lists the sizes to which it pads axis 0 (rows) and 1 (tokens)."""

    def __init__(self, folder: Path, batches: Sequence[int] = (), lengths: Sequence[int] = ()):
        with explained("example.pt cannot be read"):
            example = torch.load(folder / "example.pt", map_location="cpu", weights_only=True)
        with explained("saved.json cannot be read"):
            facts = json.loads((folder / "saved.json").read_bytes())
            old = "inputs" not in facts  # then run.py's check runs only under the name __main__
            self.facts = facts_of_old_folder(example, facts) if old else facts
        with explained("run.py fails"), redirect_stdout(sys.stderr):
            self.script = runpy.run_path(f"{folder}/run.py", run_name="__main__" if old else None)
        with explained("check.py cannot be read"):
            self.judge = torch.allclose if old else runpy.run_path(f"{folder}/check.py")["judge"]
        self.model, self.examples = self.script["model"], [example, *example.get("others", ())]
        self.inputs = {spec["name"]: spec for spec in self.facts["inputs"]}
        self.outputs = [spec["name"] for spec in self.facts["outputs"]]
        self.least, self.most = self.facts["inputs"][0]["min"], self.facts["inputs"][0]["max"]

        self.has_rows = all(0 in axes for axes in self.like(0, "inputs") + self.like(0, "outputs"))
        masked = self.has_rows and {"input_ids", "attention_mask"} <= set(self.inputs)
        has_tokens = masked and all(1 in axes for axes in self.like(1, "inputs"))
        if batches and not self.has_rows:
            raise ValueError("--batches is for a model whose tensors all start with a batch axis.")
        if lengths and not has_tokens:
            raise ValueError("--lengths is for a model of input_ids with an attention_mask.")
        self.batches = sorted(set(batches))
        self.lengths = sorted({*lengths, self.most[1]}) if lengths else []
        padded = 2 if has_tokens else 1 if batches or (self.has_rows and self.least[0] > 1) else 0
        self.buckets = [self.batches or self.least[:1], self.lengths or self.least[1:2]][:padded]
        for sizes, low, high in zip(self.buckets, self.least, self.most, strict=False):
            if sizes[0] < low or sizes[-1] > high:
                raise ValueError(f"{sizes} is outside the saved range, {low} to {high}.")
        # At one length, nothing tells a token axis from another of its size, so none is cut.
        varies = has_tokens and len({case["inputs"][0].shape[1] for case in self.examples}) > 1
        self.token_axes = [axes - {0} if varies else set() for axes in self.like(1, "outputs")]

    def like(self, axis: int, side: str) -> list[set[int]]:
        """For each input, or output, find the axes that always match the first input's `axis`."""
        sizes = [case["inputs"][0].shape[axis : axis + 1] for case in self.examples]
        return [
            {n for n in range(tensors[0].ndim) if [x.shape[n : n + 1] for x in tensors] == sizes}
            for tensors in zip(*(case[side] for case in self.examples), strict=True)
        ]

    def call(self, arrays: Arrays) -> list[torch.Tensor]:
        tensors = [
            torch.from_numpy(x).to(self.facts["run"]["device"], getattr(torch, spec["dtype"]))
            for x, spec in zip(arrays, self.inputs.values(), strict=True)
        ]
        with torch.no_grad():
            outputs = self.model(*tensors)
        return [y.cpu() for y in ([outputs] if torch.is_tensor(outputs) else outputs)]

    def pad(self, parts: Sequence[np.ndarray], bucket: Sequence[int]) -> np.ndarray:
        """Stack one input of several requests. Spare tokens are 0, so the mask hides them."""
        batch, start = np.zeros((*bucket, *parts[0].shape[len(bucket) :]), parts[0].dtype), 0
        for part in parts:
            batch[start:][tuple(map(slice, part.shape))] = part
            start += len(part)
        batch[start:] = batch[0]  # a row of zeros may not be a valid input
        return batch

    def predict(self, requests: list[Arrays], buckets: list[list[int]]) -> list[Answer]:
        """Answer requests in one call, padded to the smallest bucket that holds them, if any."""
        if not buckets:
            return [dict(zip(self.outputs, self.call(requests[0]), strict=True))]
        rows = [len(arrays[0]) for arrays in requests]
        lengths = [arrays[0].shape[1] for arrays in requests] if len(buckets) == 2 else []
        bucket = [sum(rows), max(lengths)] if lengths else [sum(rows)]
        for axis, sizes in enumerate(buckets):
            bucket[axis] = min((n for n in sizes if n >= bucket[axis]), default=bucket[axis])
        outputs = self.call([self.pad(parts, bucket) for parts in zip(*requests, strict=True)])
        answers: list[Answer] = [{} for _ in requests]
        for name, output, token_axes in zip(self.outputs, outputs, self.token_axes, strict=True):
            for n, part in enumerate(output[: sum(rows)].split(rows)):
                for axis in token_axes if lengths else ():
                    part = part.narrow(axis, 0, lengths[n])
                answers[n][name] = part
        return answers

    def warm_up(self) -> None:
        """Meet every bucket, pass the folder's check, and test each way of joining or padding."""
        flagged = 2 if self.lengths else 1 if self.batches else 0  # how many axes have a flag
        for bucket in product(*self.buckets):
            if flagged and hasattr(self.model, "prepare"):  # an old folder's model is a function
                self.model.prepare(*(self.pad([x], bucket) for x in self.requests(bucket)[0]))
        if "check" in self.script:
            with explained("It fails its own check"), redirect_stdout(sys.stderr):
                self.script["check"](self.model)
        for bucket in product(*self.buckets) if flagged else ():
            with explained(f"--batches or --lengths is unsafe. In a call of size {list(bucket)}"):
                self.test(bucket, scales=[1e6, 0] if self.batches else [])
        if len(self.buckets) > flagged:  # an axis with no flag is padded to its least size alone
            ranges = zip(self.buckets, self.least, self.most, strict=False)
            try:
                self.test([min(2 * low, high) if low > 1 else 1 for _, low, high in ranges], [])
            except Exception as error:
                print(f"A short request will be refused. Padded, {error}", file=sys.stderr)
                del self.buckets[flagged:]
        self.example = self.requests(self.least[: len(self.buckets)])[0]
        for name, y in self.predict([self.example], self.buckets)[0].items():
            if not y.isfinite().all():
                raise ValueError(f"{name!r} holds NaN or infinity, which JSON cannot carry.")

    def requests(self, bucket: Sequence[int]) -> list[Arrays]:
        """Cut the stored examples into requests that fit `bucket`. Texts get several lengths."""
        cases = [
            [(x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True) for x in xs]
            for xs in (case["inputs"] for case in self.examples)
        ]
        if not bucket:
            return cases
        rows = max(self.least[0] // 2, 1)
        cut = [[x[n : n + rows] for x in xs] for xs in cases for n in range(0, len(xs[0]), rows)]
        if len(bucket) == 2:
            lengths = {min(xs[0].shape[1], bucket[1]) for xs in cases} | {(self.least[1] + 1) // 2}
            for arrays, length in zip(cut, cycle(sorted(lengths))):
                arrays[:] = [x.take(range(length), axis=1, mode="wrap") for x in arrays]
                arrays[list(self.inputs).index("attention_mask")].fill(1)
        return cut

    @np.errstate(all="ignore")
    def test(self, bucket: Sequence[int], scales: list[float]) -> None:
        """Answer each stored row alone, and in `bucket` beside other rows and scaled copies."""
        places = bucket[0] // max(self.least[0] // 2, 1)
        scales, axes, found = scales[: places - 1], len(bucket), defaultdict(list)
        for _, alike in groupby(self.requests(bucket), lambda xs: [x.shape[axes:] for x in xs]):
            while group := list(islice(alike, places - len(scales))):
                neighbours = [  # integers may be ids, so only floats are scaled
                    [np.nan_to_num(x * scale) if x.dtype.kind == "f" else x for x in group[0]]
                    for scale in scales
                ]
                answers = self.predict(neighbours + group, [[size] for size in bucket])
                for request, answer in zip(group, answers[len(scales) :], strict=True):
                    (alone,) = self.predict([request], [[size] for size in self.least[:axes]])
                    for name, expected in alone.items():
                        found[name, expected.shape].append((answer[name], expected))
        for (name, _), pairs in found.items():
            # The rows are judged as one sample, since rounding can swamp a row that is near zero.
            actual, expected = (torch.stack(side)[None] for side in zip(*pairs, strict=True))
            if not self.judge(actual, expected, **self.facts["limits"]):
                raise ValueError(f"rows do not get the {name!r} that they get alone.")


def facts_of_old_folder(example: dict[str, Any], facts: dict[str, Any]) -> dict[str, Any]:
    """Describe a folder whose saved.json lists no inputs. It takes its example's shapes."""
    inputs = [
        {"name": f"input_{n}", "dtype": str(x.dtype).removeprefix("torch.")}
        | {"min": list(x.shape), "max": list(x.shape)}
        for n, x in enumerate(example["inputs"])
    ]
    outputs = [{"name": f"output_{n}"} for n in range(len(example["outputs"]))]
    return {"inputs": inputs, "outputs": outputs, "run": facts["row"], "limits": {"atol": 1e-3}}


def parse(body: bytes, model: SavedModel, tokenizer: Any) -> list[Arrays]:
    """Turn a body into requests that the model takes, one for each text, or refuse it."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refused(400, f"The body is not JSON: {error}") from None
    keys = set(fields) if isinstance(fields, dict) else set()
    if keys == set(model.inputs):
        requests = [[as_array(fields[name], spec) for name, spec in model.inputs.items()]]
    elif tokenizer and keys - {"text_pair", "truncate"} == {"text"}:
        sides = [fields[key] for key in ("text", "text_pair") if key in fields]
        sides = [side if isinstance(side, list) and model.has_rows else [side] for side in sides]
        if not 1 <= len(sides[0]) == len(sides[-1]) <= MAX_TEXTS:
            raise Refused(422, f"Send 1 to {MAX_TEXTS} texts, and as many in any text_pair.")
        cut = fields.get("truncate") is True
        requests = [tokenize(tokenizer, texts, cut, model) for texts in zip(*sides, strict=True)]
    else:
        either = ", or ['text']" if tokenizer else ""
        raise Refused(422, f"Send a JSON object with the keys {list(model.inputs)}{either}.")
    for arrays in requests:
        check_shapes(arrays, model)
    return requests


def check_shapes(arrays: Arrays, model: SavedModel) -> None:
    padded = len(model.buckets)
    for x, (name, spec) in zip(arrays, model.inputs.items(), strict=True):
        low = [1] * padded + spec["min"][padded:]
        high = [model.batches[-1], *spec["max"][1:]] if model.batches else spec["max"]
        if x.ndim != len(low) or any(map(lt, x.shape, low)) or any(map(gt, x.shape, high)):
            raise Refused(422, f"{name} has shape {list(x.shape)}, not from {low} to {high}.")
    if len({x.shape[:padded] for x in arrays}) > 1:
        raise Refused(422, f"The inputs' sizes differ: {[list(x.shape) for x in arrays]}.")


def tokenize(tokenizer: Any, texts: tuple[str, ...], truncate: bool, model: SavedModel) -> Arrays:
    try:
        tokens = tokenizer.encode(*(text[:MAX_CHARACTERS] for text in texts))
    except (KeyError, TypeError, ValueError):
        raise Refused(422, "The text must be a string of valid Unicode.") from None
    if (size := max(map(len, texts))) > MAX_CHARACTERS and not truncate:
        raise Refused(413, f"The text has {size} characters. The limit is {MAX_CHARACTERS}.")
    if (excess := len(tokens) - model.most[-1]) > 0 and not truncate:
        raise Refused(413, f"The text has {len(tokens)} tokens. The limit is {model.most[-1]}.")
    inputs = zip(model.inputs, model.example, strict=True)
    arrays = [np.array([getattr(tokens, TOKENS[name])], like.dtype) for name, like in inputs]
    if excess <= 0:
        return arrays
    # The longer text loses its end. The library would also pair up all the pieces that it cut off.
    places = [[n for n, owner in enumerate(tokens.sequence_ids) if owner == i] for i in (0, 1)]
    dropped = [max(places, key=len).pop() for _ in range(excess)]
    return [np.delete(x, dropped, axis=1) for x in arrays]


@np.errstate(all="ignore")
def as_array(value: Any, spec: dict[str, Any]) -> np.ndarray:
    """Convert nested lists to an input's type, unless that would change more than the rounding."""
    wanted = np.dtype("float32" if spec["dtype"] == "bfloat16" else spec["dtype"])
    # As objects first: beside one string, NumPy would make every number a string of that length.
    types = set(map(type, np.array(value, object).ravel()))
    if list in types:
        raise Refused(422, f"The lists of {spec['name']} must be of equal lengths.")
    if types <= {bool, int, float} and (given := np.array(value)).dtype.kind in "biuf":
        converted = given.astype(wanted)
        if np.all(np.isfinite(converted) if wanted.kind == "f" else converted == given):
            return converted
    raise Refused(422, f"{spec['name']} must hold finite numbers that fit {spec['dtype']}.")


class Batcher:
    """The queue, and the one thread that runs the model while the event loop handles HTTP."""

    def __init__(self, model: SavedModel) -> None:
        self.model, self.thread = model, ThreadPoolExecutor(1)
        self.running: asyncio.Task | None = None
        self.queue: dict[asyncio.Future, Arrays] = {}  # the oldest first
        self.stats = {"requests": 0, "batches": 0, "model_seconds": 0.0}

    async def ask(self, requests: list[Arrays]) -> Answer:
        """Wait for the answers to one client's requests, and join them."""
        if len(self.queue) + len(requests) > MAX_WAITING:
            raise Refused(503, f"The queue holds at most {MAX_WAITING} requests. Try again later.")
        mine = {asyncio.get_running_loop().create_future(): arrays for arrays in requests}
        self.queue.update(mine)
        self.running = self.running or asyncio.create_task(self.run())
        try:
            answers = [await future for future in mine]
        finally:  # if the client has gone, so do its requests
            for future in mine:
                self.queue.pop(future, None)
        for answer in answers:
            if isinstance(answer, Refused):
                raise answer
        if len(answers) == 1:
            return answers[0]
        return {name: [row for answer in answers for row in answer[name]] for name in answers[0]}

    async def run(self) -> None:
        """Whenever the model is free, give it the requests that are waiting. There is no timer."""
        while self.queue:
            futures = self.take_batch()
            requests = [self.queue.pop(future) for future in futures]
            answers = await asyncio.wrap_future(self.thread.submit(self.answer, requests))
            for future, answer in zip(futures, answers, strict=True):
                if not future.cancelled():
                    future.set_result(answer)
        self.running = None

    def take_batch(self) -> list[asyncio.Future]:
        """Choose the oldest request, and all that can join it, up to the largest bucket."""
        batch, room, wanted = [], max(self.model.batches, default=1), None
        for future, arrays in self.queue.items():
            rows = len(arrays[0]) if self.model.batches else 1
            unpadded = [x.shape[2 if self.model.lengths else 1 :] for x in arrays]
            if rows <= room and wanted in (None, unpadded):
                batch.append(future)
                room, wanted = room - rows, unpadded
            if room == 0:
                break
        self.stats["requests"] += len(batch)
        self.stats["batches"] += 1
        return batch

    def answer(self, requests: list[Arrays]) -> Sequence[Answer | Refused]:
        """Run a batch. If it fails, run each request alone, so that only the bad one fails."""
        started = time.perf_counter()
        try:
            answers = self.model.predict(requests, self.model.buckets)
        except Exception as error:  # each back end has its own errors
            if len(requests) > 1:
                return [self.answer([arrays])[0] for arrays in requests]
            example = self.model.example  # if that still runs, the request is at fault
            if requests[0] is example or isinstance(self.answer([example])[0], Refused):
                return [Refused(500, f"The model no longer runs: {error}")]
            return [Refused(422, f"The model failed on this request: {error}")]
        answers = [{name: y.tolist() for name, y in answer.items()} for answer in answers]
        self.stats["model_seconds"] += time.perf_counter() - started
        return answers


def make_app(folder: Path, batches: Sequence[int] = (), lengths: Sequence[int] = ()) -> Any:
    model, tokenizer = SavedModel(folder, batches, lengths), None
    if (path := folder / "tokenizer.json").exists() and set(model.inputs) <= set(TOKENS):
        with explained("tokenizer.json cannot be read"):
            tokenizer = import_module("tokenizers").Tokenizer.from_file(str(path))
        tokenizer.no_padding()
        tokenizer.no_truncation()
    batcher = Batcher(model)
    batcher.thread.submit(model.warm_up).result()

    async def predict(request: web.Request) -> web.Response:
        try:
            return as_json(await batcher.ask(parse(await request.read(), model, tokenizer)))
        except web.HTTPRequestEntityTooLarge:
            return as_json({"error": f"The limit is {MAX_BODY_BYTES} bytes."}, 413)
        except Refused as refusal:
            return as_json({"error": str(refusal)}, refusal.status)

    async def health(_: web.Request) -> web.Response:
        try:
            await batcher.ask([model.example])
        except Refused as refusal:
            return as_json({"error": str(refusal)}, 503)
        return as_json({"batches": model.batches, "lengths": model.lengths})

    async def stats(_: web.Request) -> web.Response:
        return as_json(batcher.stats | {"http_cpu_seconds": time.thread_time()})

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.add_routes([web.post("/predict", predict), web.get("/health", health)])
    app.add_routes([web.get("/stats", stats)])
    return app


def as_json(content: dict[str, Any], status: int = 200) -> web.Response:
    try:
        text = json.dumps(content, allow_nan=False)
    except ValueError:
        return as_json({"error": "The answer holds NaN or infinity, which JSON cannot carry."}, 422)
    return web.Response(body=text.encode(), status=status, content_type="application/json")


def stop_when_stdin_closes() -> None:
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    add, sizes = flags.add_argument, dict[str, Any](type=int, nargs="+", default=(), metavar="N")
    add("folder", type=Path, nargs="?", default=Path(__file__).parent, help="default: this file's")
    add("--port", type=int, default=8000, help="0 takes any free one (8000)")
    add("--batches", **sizes, help="let requests share a call, padded to one of these batch sizes")
    add("--lengths", **sizes, help="pad tokens to one of these lengths, or to the greatest saved")
    add("--stop-with-parent", action="store_true", help="stop when standard input is closed")
    args = flags.parse_args()
    if args.stop_with_parent:
        threading.Thread(target=stop_when_stdin_closes, daemon=True).start()
    try:
        listener = socket.create_server((HOST, args.port))
        app = make_app(args.folder.expanduser(), args.batches, args.lengths)
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        sys.exit(f"Cannot serve {args.folder}: {error}")
    web.run_app(
        app,
        sock=listener,
        loop=import_module("uvloop").new_event_loop() if util.find_spec("uvloop") else None,
        backlog=MAX_WAITING,
        access_log=None,
        handler_cancellation=True,  # of a request whose client has gone
        shutdown_timeout=3,
        print=lambda _: print(f"Ready at http://{HOST}:{listener.getsockname()[1]}", flush=True),
    )


if __name__ == "__main__":
    main()
