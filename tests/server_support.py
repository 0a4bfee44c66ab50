"""What the server's tests share: folders that are written by hand, and a client."""

import asyncio
import json
import runpy
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import torch
from aiohttp import test_utils, web
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from trtkit.deploy.opening import open_folder
from trtkit.deploy.server.app import make_app
from trtkit.deploy.server.tensor_model import TensorModel
from trtkit.deploy.server.warm_up import warm_up

CHECK = """
import torch
from pathlib import Path

def check(model):
    example = torch.load(Path(__file__).with_name("example.pt"))
    outputs = model(*example["inputs"])
    for y, expected in zip(outputs if type(outputs) is list else [outputs], example["outputs"]):
        assert torch.equal(y, expected)
"""
DOUBLE = """
def model(x):
    if (x == 13).any():
        raise RuntimeError("unlucky")
    return 2 * x
"""
TOKEN_SUM = """
def model(ids, mask):
    return [(ids * mask).sum(1, keepdim=True).float(), 10.0 * ids]
"""
WORDS = {"?": 0, "one": 1, "two": 2, "[start]": 3, "[end]": 4, "[pad]": 9}


def write_folder(folder, code, outputs, examples, **ranges):
    """Write a folder. Each of `ranges` is an input's name, with its least and greatest shape."""
    (folder / "run.py").write_text(code + CHECK)
    model = runpy.run_path(str(folder / "run.py"))["model"]
    cases = []
    for inputs in examples:
        answer = model(*inputs)
        cases.append({"inputs": inputs, "outputs": [answer] if torch.is_tensor(answer) else answer})
    torch.save({**cases[0], "others": cases[1:]}, folder / "example.pt")
    specs = [
        {"name": name, "dtype": str(x.dtype).removeprefix("torch."), "min": low, "max": high}
        for (name, (low, high)), x in zip(ranges.items(), examples[0], strict=True)
    ]
    manifest = {
        "schema": 1,
        "inputs": specs,
        "outputs": [{"name": name} for name in outputs],
        "run": {"device": "cpu"},
        "limits": {},
    }
    (folder / "saved.json").write_text(json.dumps(manifest))
    return folder


def doubling_folder(folder):
    """Write a folder that doubles `x`, and fails on the number 13."""
    return write_folder(folder, DOUBLE, ["y"], [[torch.rand(4, 2)]], x=([1, 2], [8, 3]))


def expression_folder(folder, expression, low=1, high=8):
    """Write a folder whose model is an expression in `x`, which has two columns."""
    examples = [[torch.rand(rows, 2) + 0.1] for rows in (max(low, 2), low, high)]
    code = f"model = lambda x: {expression}"
    return write_folder(folder, code, ["y"], examples, x=([low, 2], [high, 2]))


def text_folder(
    folder,
    code=TOKEN_SUM,
    outputs=("total", "tokens"),
    *,
    low=4,
    high=16,
    names=("input_ids", "attention_mask"),
    marks_pairs=False,
    padding=None,
    cut_from="right",
):
    """Write a folder with a tokenizer. As in a real one, the made-up masks are full of holes."""
    tokenizer = Tokenizer(models.WordLevel(WORDS, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if marks_pairs:
        tokenizer.post_processor = processors.BertProcessing(("[end]", 4), ("[start]", 3))
    tokenizer.enable_truncation(4, direction=cut_from)  # a length left over from its last call
    if padding is not None:
        tokenizer.enable_padding(pad_id=WORDS["[pad]"], pad_token="[pad]", **padding)
    tokenizer.save(str(folder / "tokenizer.json"))

    examples = []
    for shape in ((2, min(low + 1, high)), (1, low), (4, high)):
        masks = [torch.randint(2, shape) for _ in names[1:]]
        examples.append([torch.randint(1, 9, shape), *masks])
    for mask in examples[-1][1:]:
        mask[0] = 0
    ranges = dict.fromkeys(names, ([1, low], [4, high]))
    return write_folder(folder, code, outputs, examples, **ranges)


def warmed(folder, **flags):
    """Return a folder's model, after the server's start-up tests."""
    model = TensorModel(open_folder(folder), **flags)
    warm_up(model)
    return model


@dataclass
class Reply:
    status: int
    body: dict


def post(folder, *bodies, route="/predict", **flags):
    """Serve a folder, send the bodies at once, and return each reply."""

    async def send(client, body):
        reply = await client.post(route, data=body if isinstance(body, str) else json.dumps(body))
        return Reply(reply.status, await reply.json())

    async def send_all():
        server = test_utils.TestServer(make_app(folder, **flags), host="127.0.0.1")
        async with test_utils.TestClient(server) as client:
            return await asyncio.gather(*(send(client, body) for body in bodies))

    return asyncio.run(send_all())


@dataclass
class Client:
    """A blocking client of a server on this machine."""

    url: str

    def post(self, route, body, content_type="application/json"):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self._send(Request(self.url + route, data, {"Content-Type": content_type}))

    def get(self, route):
        return self._send(Request(self.url + route))

    def _send(self, request):
        try:
            reply = build_opener(ProxyHandler({})).open(request, timeout=300)
        except HTTPError as error:
            reply = error
        with reply:
            return Reply(reply.status, json.load(reply))


@contextmanager
def serving(folder, **flags):
    """Serve a folder from a thread of this process, and yield a client."""
    runner = web.AppRunner(make_app(folder, **flags), handler_cancellation=True)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield Client(f"http://127.0.0.1:{runner.addresses[0][1]}")
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()
