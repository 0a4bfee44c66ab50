"""notebooks/server.py, on small folders that are written by hand."""

import asyncio
import json
import runpy
import shutil
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import torch
from aiohttp import test_utils
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from nbhelpers import benchmark, compare
from trtkit.paths import NOTEBOOKS

STORED = Path(__file__).parents[1] / "stored"
server = SimpleNamespace(**runpy.run_path(str(NOTEBOOKS / "server.py")))

DOUBLE = """
def model(x):
    if (x == 13).any():
        raise RuntimeError("unlucky")
    return 2 * x
"""
TEXT = """
def model(ids, mask):
    return [(ids * mask).sum(1, keepdim=True).float(), 10.0 * ids]
"""
CHECK = """
import torch
from pathlib import Path

def check(model):
    example = torch.load(Path(__file__).with_name("example.pt"))
    outputs = model(*example["inputs"])
    for y, expected in zip(outputs if type(outputs) is list else [outputs], example["outputs"]):
        assert torch.equal(y, expected)
"""
DECIBELS = "(lambda db: db.maximum(db.max() - 80))(20 * x.abs().clamp(min=1e-4).log10())"
WORDS = {"?": 0, "one": 1, "two": 2, "[start]": 3, "[end]": 4}


def saved(folder, code, outputs, examples, **ranges):
    """Write a folder. Each of `ranges` is an input's name, with its least and greatest shape."""
    (folder / "run.py").write_text(code + CHECK)
    shutil.copy(STORED / "saved_with_ranges" / "check.py", folder)
    model, cases = runpy.run_path(str(folder / "run.py"))["model"], []
    for inputs in examples:
        answer = model(*inputs)
        cases.append({"inputs": inputs, "outputs": [answer] if torch.is_tensor(answer) else answer})
    torch.save({**cases[0], "others": cases[1:]}, folder / "example.pt")
    specs = [
        {"name": name, "dtype": str(x.dtype).removeprefix("torch."), "min": low, "max": high}
        for (name, (low, high)), x in zip(ranges.items(), examples[0], strict=True)
    ]
    facts = {"inputs": specs, "outputs": [{"name": n} for n in outputs], "run": {"device": "cpu"}}
    (folder / "saved.json").write_text(json.dumps(facts | {"limits": {}}))
    return folder


def of_x(folder, answer, low=1, high=8):
    """Write a folder whose model is an expression in `x`, which has two columns."""
    torch.manual_seed(0)
    examples = [[torch.rand(rows, 2) + 0.1] for rows in (max(low, 2), low, high)]
    return saved(folder, f"model = lambda x: {answer}", ["y"], examples, x=([low, 2], [high, 2]))


def of_tokens(folder, code, outputs, low=4, high=16, names=("input_ids", "attention_mask")):
    """Write a folder of a text model. As in a real one, the made-up masks are full of holes."""
    torch.manual_seed(0)
    tokenizer = Tokenizer(models.WordLevel(WORDS, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if "token_type_ids" in names:
        tokenizer.post_processor = processors.BertProcessing(("[end]", 4), ("[start]", 3))
    tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))
    examples = [
        [torch.randint(1, 9, s) if name == "input_ids" else torch.randint(2, s) for name in names]
        for s in ((2, min(low + 1, high)), (1, low), (4, high))
    ]
    examples[-1][1][0] = 0
    return saved(folder, code, outputs, examples, **dict.fromkeys(names, ([1, low], [4, high])))


@pytest.fixture
def double(tmp_path):
    return saved(tmp_path, DOUBLE, ["y"], [[torch.rand(4, 2)]], x=([1, 2], [8, 3]))


@pytest.fixture
def text(tmp_path):
    return of_tokens(tmp_path, TEXT, ["total", "tokens"])


def post(folder, *bodies, **flags):
    """Send the bodies at once, and return each status and reply."""

    async def one(client, body):
        reply = await client.post("/predict", data=body if type(body) is str else json.dumps(body))
        return reply.status, await reply.json()

    async def everything():
        app = server.make_app(folder, **flags)
        async with test_utils.TestClient(test_utils.TestServer(app)) as client:
            return await asyncio.gather(*(one(client, body) for body in bodies))

    return asyncio.run(everything())


def warm(folder, **flags):
    model = server.SavedModel(folder, **flags)
    model.warm_up()
    return model


def queued(model, requests):
    """Answer requests that are all waiting. Return the answers, and the shapes of the calls."""
    shapes, call = [], model.call
    model.call = lambda arrays: shapes.append(arrays[0].shape) or call(arrays)

    async def everything():
        batcher = server.Batcher(model)
        asked = (batcher.ask([arrays]) for arrays in requests)
        return await asyncio.gather(*asked, return_exceptions=True)

    return asyncio.run(everything()), shapes


def floats(*rows):
    return [np.array(rows, np.float32)]


def tokens(*ids):
    return [np.array([ids]), np.ones((1, len(ids)), int)]


def test_with_no_flags_each_request_runs_alone_and_unpadded(text):
    _, shapes = queued(warm(text), [tokens(*[1] * n) for n in (5, 5, 9, 2)])
    assert shapes == [(1, 5), (1, 5), (1, 9), (1, 4)]  # the folder takes no fewer than 4 tokens


def test_each_flag_allows_only_its_own(text):
    requests = [tokens(*[1] * n) for n in (5, 9, 5)]
    assert queued(warm(text, batches=[1, 4]), requests)[1] == [(4, 5), (1, 9)]
    assert queued(warm(text, lengths=[8]), requests)[1] == [(1, 8), (1, 16), (1, 8)]


def test_a_batch_takes_all_that_are_waiting(double):
    model = warm(double, batches=[1, 4, 8])
    answers, shapes = queued(model, [floats([n, 0]) for n in range(20, 39)])
    assert shapes == [(8, 2), (8, 2), (4, 2)]
    assert answers == [{"y": [[2 * n, 0]]} for n in range(20, 39)]


def test_only_requests_of_one_shape_share_a_batch(double):
    requests = [floats([1, 1]), floats([2, 2, 2]), floats([3, 3], [4, 4]), floats(*[[5, 5]] * 6)]
    answers, shapes = queued(warm(double, batches=[1, 4, 8]), requests)
    assert shapes == [(4, 2), (1, 3), (8, 2)]
    assert answers == [{"y": (2 * x).tolist()} for (x,) in requests]


def test_a_request_that_the_model_fails_on_leaves_the_others_right(double):
    (a, bad, b), _ = queued(warm(double, batches=[1, 4]), [floats([n, 0]) for n in (1, 13, 2)])
    assert (a, b) == ({"y": [[2, 0]]}, {"y": [[4, 0]]})
    assert bad.status == 422 and "unlucky" in str(bad)


def test_a_broken_model_is_not_blamed_on_the_request(double):
    model = warm(double)
    model.model = lambda x: 1 / 0
    assert queued(model, [floats([1, 1])])[0][0].status == 500


def test_the_queue_is_bounded(double):
    answers, _ = queued(warm(double), [floats([1, 1])] * (server.MAX_WAITING + 1))
    assert answers[-2] == {"y": [[2, 2]]} and answers[-1].status == 503


def test_each_bad_request_is_refused_with_its_cause(double):
    bad = [
        ("{x", 400, "not JSON"),
        ("[" * 100_000, 400, "not JSON"),
        ([1], 422, "keys ['x']"),
        ({"text": "one"}, 422, "keys ['x']"),
        ({"x": [1, 2]}, 422, "shape [2], not from [1, 2] to [8, 3]"),
        ({"x": [[1, 2]] * 9}, 422, "shape [9, 2]"),
        ({"x": []}, 422, "shape [0]"),
        ({"x": [[1, 2], [3]]}, 422, "equal lengths"),
        *(({"x": [[1, v]]}, 422, "finite") for v in (np.nan, 1e39, "2", None, {}, 10**400)),
        ({"x": [[1, 3e38]]}, 422, "answer holds NaN or infinity"),
        ({"x": [[1, 13]]}, 422, "unlucky"),
    ]
    good = [{"x": [[n, 0.5]]} for n in range(20, 20 + len(bad))]
    mixed = [body for one, case in zip(good, bad, strict=True) for body in (one, case[0])]
    replies = post(double, *mixed, batches=[1, 8])
    assert replies[::2] == [(200, {"y": [[2 * one["x"][0][0], 1]]}) for one in good]
    for (status, reply), (_, wanted, cause) in zip(replies[1::2], bad, strict=True):
        assert status == wanted and cause in reply["error"]


@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_a_body_past_the_limit_is_refused(double):
    ((status, reply),) = post(double, " " * (server.MAX_BODY_BYTES + 1))
    assert status == 413 and "limit" in reply["error"]


def test_one_string_among_numbers_is_refused_in_little_memory():
    value = [0] * 8000 + ["a" * 25_000]
    tracemalloc.start()
    try:
        with pytest.raises(server.Refused, match="finite numbers"):
            server.as_array(value, {"name": "x", "dtype": "float32"})
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_padding_reaches_no_answer(text):
    requests = [tokens(3), tokens(*[1] * 7), tokens(2, 5)]
    answers, shapes = queued(warm(text, batches=[1, 4], lengths=[8]), requests)
    assert shapes == [(4, 8)]
    assert answers == [{"total": [[x.sum()]], "tokens": (10 * x).tolist()} for x, _ in requests]


EMBEDDER = """
def model(ids, mask):
    states = ids[..., None] * torch.arange(1.0, 17.0)
    return [states, (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)]
"""


@pytest.mark.parametrize("flags", [{}, {"batches": [1, 4], "lengths": [8]}])
def test_each_text_of_a_list_gets_its_own_tokens_and_its_whole_embedding(tmp_path, flags):
    folder = of_tokens(tmp_path, EMBEDDER, ["last_hidden_state", "sentence_embedding"])
    texts = ["two", "one " * 16, "one two", "two " * 5, "one"]  # more than one batch
    ((status, reply),) = post(folder, {"text": texts}, **flags)
    assert status == 200
    assert [np.shape(x) for x in reply["last_hidden_state"]] == [(n, 16) for n in (1, 16, 2, 5, 1)]
    assert reply["sentence_embedding"] == np.outer([2, 1, 1.5, 2, 1], range(1, 17)).tolist()


def test_a_folder_of_one_length_pads_a_short_text_and_cuts_no_output(tmp_path):
    folder = of_tokens(tmp_path, EMBEDDER, ["states", "embedding"], low=16)
    ((_, reply),) = post(folder, {"text": "two two"})
    assert reply["embedding"] == [list(range(2, 33, 2))]
    assert np.shape(reply["states"]) == (1, 16, 16)


def test_pairs_and_cut_texts_get_the_tokenizers_own_tokens(tmp_path):
    names = ["input_ids", "attention_mask", "token_type_ids"]
    code = "model = lambda ids, mask, types: [ids, types]"
    folder = of_tokens(tmp_path, code, ["ids", "types"], high=15, names=names)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(15)
    long = "one two ? " * 9
    pairs = [("one", "two two"), ("two", long), (long, "one one"), (long, "two " + long)]
    texts, seconds = zip(*pairs, strict=True)
    paired, single, document, whole = post(
        folder,
        {"text": texts, "text_pair": seconds, "truncate": True},
        {"text": "one", "text_pair": "two two"},
        {"text": long * 1000, "truncate": True},
        {"text": texts, "text_pair": seconds},
    )
    expected = tokenizer.encode_batch(pairs)
    assert paired[1] == {"ids": [e.ids for e in expected], "types": [e.type_ids for e in expected]}
    assert single[1] == {"ids": [[3, 1, 4, 2, 2, 4]], "types": [[0, 0, 0, 1, 1, 1]]}
    assert document[1]["ids"] == [tokenizer.encode(long).ids]
    assert whole[0] == 413


def test_bad_lists_of_texts_are_refused(text):
    bodies = [{"text": texts} for texts in ([], ["one"] * 65, ["one", 7], [["one"]], {"a": 1})]
    bodies += [{"text": ["one", "two"], "text_pair": "one"}, {"text": "one", "truncated": True}]
    assert [status for status, _ in post(text, *bodies)] == [422] * len(bodies)


def test_text_is_tokenized_whole_or_refused(text):
    texts = ["one two two one two", "one " * 17, "a" * 30_000, "\ud83d", 7]
    ids = [
        {"input_ids": [[1.5]], "attention_mask": [[1]]},
        {"input_ids": [[1, 2]], "attention_mask": [[1]]},
    ]
    good, *bad = post(text, *({"text": one} for one in texts), *ids)
    assert good == (200, {"total": [[8]], "tokens": [[10, 20, 20, 10, 20]]})
    assert [status for status, _ in bad] == [413, 413, 422, 422, 422, 422]


def test_every_bucket_is_met_before_the_first_request(text):
    model, shapes = server.SavedModel(text, batches=[1, 4], lengths=[8]), set()
    model.model.prepare = lambda ids, mask: shapes.add(ids.shape)
    model.warm_up()
    assert shapes == {(1, 8), (1, 16), (4, 8), (4, 16)}
    with pytest.raises(ValueError, match="outside the saved range, 1 to 4"):
        server.SavedModel(text, batches=[1, 8])


def test_a_fixed_batch_takes_fewer_rows(tmp_path):
    code = "def model(x):\n    assert len(x) == 4\n    return (x > 9).bool()"
    examples = [[torch.randint(20, (4, 2), dtype=torch.uint8)]]
    folder = saved(tmp_path, code, ["y"], examples, x=([4, 2], [4, 2]))
    good, too_large = post(folder, {"x": [[1, 255]]}, {"x": [[1, 256]]})
    assert good == (200, {"y": [[False, True]]}) and too_large[0] == 422


@pytest.mark.parametrize(
    "answer",
    [
        "x - x.mean(0)",
        "x.sum()",
        "x.T",
        "x.flip(0)",
        "x.cumsum(0)",  # as in a recurrent layer whose axis 0 is time: the first row is right
        "x / len(x)",
        DECIBELS,  # only a loud neighbour shows this
        "x * (x.min() > 0)",  # and only a silent one this
    ],
)
def test_a_model_whose_rows_meet_is_served_alone_and_never_batched(tmp_path, answer):
    folder = of_x(tmp_path, answer)
    model = runpy.run_path(str(folder / "run.py"))["model"]
    inputs = [torch.rand(2, 2) * scale for scale in (1e4, 1e-3, 1, 0)]
    replies = post(folder, *({"x": x.tolist()} for x in inputs))
    assert replies == [(200, {"y": model(x).tolist()}) for x in inputs]
    with pytest.raises(ValueError, match="--batches"):
        warm(folder, batches=[1, 8])


def test_one_wrong_row_in_one_bucket_is_found(tmp_path):
    folder = of_x(tmp_path, "x * (torch.arange(len(x)) != 6)[:, None]")
    warm(folder, batches=[1, 4])
    with pytest.raises(ValueError, match=r"size \[8\]: rows do not get the 'y'"):
        warm(folder, batches=[1, 4, 8])


def test_a_fixed_batch_whose_rows_meet_takes_no_short_request(tmp_path):
    short, whole = post(of_x(tmp_path, "x.cumsum(0)", 4, 4), *({"x": [[1, 2]] * n} for n in (1, 4)))
    assert short[0] == 422 and whole[1]["y"][-1] == [4, 8]


def test_a_model_that_padding_changes_is_never_padded(tmp_path):
    folder = of_tokens(tmp_path, "model = lambda ids, mask: ids.roll(-1, 1) * 1.0", ["next"])
    enough, short = post(folder, {"text": "one two two two two"}, {"text": "one two"})
    assert enough == (200, {"next": [[2, 2, 2, 2, 1]]}) and short[0] == 422
    with pytest.raises(ValueError, match=r"--lengths is unsafe.*'next'"):
        warm(folder, lengths=[8])


def test_junk_under_a_made_up_mask_does_not_refuse_a_flag(tmp_path):
    code = "model = lambda ids, mask: torch.where(mask > 0, ids, ids.numel()) * 1.0"
    folder = of_tokens(tmp_path, code, ["y"])
    assert post(folder, {"text": "two"}, batches=[1, 4], lengths=[8]) == [(200, {"y": [[2]]})]


def test_an_answer_that_json_cannot_carry_stops_the_start(tmp_path):
    with pytest.raises(ValueError, match="'y' holds NaN or infinity"):
        warm(of_x(tmp_path, "x - torch.tensor([0, torch.inf])"))


@pytest.mark.parametrize("name", ["tokenizer.json", "example.pt", "saved.json", "check.py"])
def test_a_damaged_file_is_named(text, name):
    (text / name).write_bytes(b"{damaged")
    with pytest.raises(ValueError, match=f"^{name} cannot be read"):
        server.make_app(text)


@pytest.mark.parametrize("name", ["saved", "saved_with_ranges"])
def test_a_folder_that_fails_its_own_check_is_not_served(tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    example = torch.load(folder / "example.pt")
    example["outputs"][0] = -example["outputs"][0]
    torch.save(example, folder / "example.pt")
    with pytest.raises(ValueError, match="has changed"):
        server.make_app(folder)


def test_the_process_drops_clients_that_have_gone_and_stops_despite_a_stalled_one(tmp_path):
    waits = "while (x == 7).all() and Path(__file__).with_name('hold').exists(): time.sleep(0.01)"
    code = f"import time\ndef model(x):\n    {waits}\n    return x\n"
    folder = saved(tmp_path, code, ["y"], [[torch.rand(1, 1)]], x=([1, 1], [1, 1]))
    command = [sys.executable, NOTEBOOKS / "server.py", folder, "--port=0", "--stop-with-parent"]
    request = b'POST /predict HTTP/1.1\r\nHost: a\r\nContent-Length: 12\r\n\r\n{"x": [[7]]}'
    (folder / "hold").touch()

    def sent(content):
        client = socket.create_connection(("127.0.0.1", port), 60)
        client.sendall(content)
        return client

    def get(route):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/{route}", None, 60) as r:
            return json.load(r)

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            port = int(process.stdout.readline().split(b":")[-1])
            with sent(request), sent(request[:-5]):
                get("stats")  # each reply shows that the server has seen what came before it
                with sent(request), sent(request):
                    get("stats")
                get("stats")
                (folder / "hold").unlink()
                get("health")
                assert get("stats")["requests"] == 2  # the first, and the health check
                process.terminate()
                assert process.wait(30) == 0
        finally:
            process.kill()


def test_a_scalar_input_is_each_requests_own(tmp_path):
    examples = [[torch.rand(2, 2).bfloat16(), torch.tensor(2.0)]]
    ranges = {"x": ([1, 2], [8, 2]), "by": ([], [])}
    folder = saved(tmp_path, "model = lambda x, by: x * by", ["y"], examples, **ranges)
    replies = post(folder, *({"x": [[1, 2]], "by": by} for by in (3, 4)))
    assert replies == [(200, {"y": [[3, 6]]}), (200, {"y": [[4, 8]]})]


@pytest.mark.parametrize("flags", [{}, {"batches": [2]}])
@pytest.mark.parametrize("name", ["saved", "saved_with_ranges"])
def test_a_folder_of_an_earlier_release_is_served(name, flags):
    example = torch.load(STORED / name / "example.pt")
    names = ["input_0"] if name == "saved" else ["weights", "tokens"]
    body = {name: x[:1].tolist() for name, x in zip(names, example["inputs"], strict=True)}
    ((status, reply),) = post(STORED / name, body, **flags)
    assert status == 200
    for given, expected in zip(reply.values(), example["outputs"], strict=True):
        torch.testing.assert_close(torch.tensor(given), expected[:1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_benchmarks_own_folder_is_served_in_batches(tmp_path, scorer, device):
    model, inputs, shapes = scorer
    backend = "tensorrt" if device == "cuda" else "onnxruntime"
    options = {"backends": [backend], "device": device, "repetitions": 2}
    benchmark(model, inputs(2, 6), shapes=shapes, save=tmp_path / "saved", **options)

    calls = [inputs(1, 6) for _ in range(6)] + [inputs(2, 9)]
    bodies = [{name: x.tolist() for name, x in call.items()} for call in calls]
    replies = post(tmp_path / "saved", *bodies, batches=[1, 4])
    for call, (status, reply) in zip(calls, replies, strict=True):
        assert status == 200
        given = [torch.tensor(reply[name]) for name in ("scores", "hidden")]
        compare(given, list(model(**call).values()), tolerance=0.03).require()
