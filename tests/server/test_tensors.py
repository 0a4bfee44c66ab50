"""POST /predict with tensors, on new folders and on those of earlier releases."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from server_support import Reply, doubling_folder, expression_folder, post, write_folder

from nbhelpers import benchmark, compare
from trtkit.deploy.server import replies
from trtkit.deploy.server.limits import MAX_BODY_BYTES
from trtkit.deploy.server.refusals import Refused
from trtkit.deploy.server.tensor_requests import as_array

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def double(tmp_path):
    return doubling_folder(tmp_path)


def test_each_bad_request_is_refused_with_its_cause_among_good_ones(double):
    bad = [
        ("{x", 400, "not JSON"),
        ("[" * 100_000, 400, "not JSON"),
        ([1], 422, "keys ['x']"),
        ({"text": "one"}, 422, "keys ['x']"),
        ({"x": [1, 2]}, 422, "shape [2], not from [1, 2] to [8, 3]"),
        ({"x": [[1, 2]] * 9}, 422, "shape [9, 2]"),
        ({"x": []}, 422, "shape [0]"),
        ({"x": [[1, 2], [3]]}, 422, "equal lengths"),
        ({"x": [[1, 3e38]]}, 422, "answer holds NaN or infinity"),
        ({"x": [[1, 13]]}, 422, "unlucky"),
    ]
    for value in (np.nan, 1e39, "2", None, {}, 10**400):
        bad.append(({"x": [[1, value]]}, 422, "finite"))
    numbers = range(20, 20 + len(bad))
    mixed = []
    for number, (body, _, _) in zip(numbers, bad, strict=True):
        mixed += [{"x": [[number, 0.5]]}, body]

    answered = post(double, *mixed, batches=[1, 8])
    assert answered[::2] == [Reply(200, {"y": [[2 * number, 1]]}) for number in numbers]
    for reply, (_, status, cause) in zip(answered[1::2], bad, strict=True):
        assert reply.status == status
        assert cause in reply.body["error"]


@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_a_body_past_the_limit_is_refused(double):
    (reply,) = post(double, " " * (MAX_BODY_BYTES + 1))
    assert reply.status == 413
    assert "limit" in reply.body["error"]


def test_one_string_among_numbers_is_refused_in_little_memory():
    value = [0] * 8000 + ["a" * 25_000]
    tracemalloc.start()
    try:
        with pytest.raises(Refused, match="finite numbers"):
            as_array(value, name="x", dtype="float32")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1_000_000


def test_a_fixed_batch_takes_fewer_rows(tmp_path):
    code = "def model(x):\n    assert len(x) == 4\n    return (x > 9).bool()"
    examples = [[torch.randint(20, (4, 2), dtype=torch.uint8)]]
    folder = write_folder(tmp_path, code, ["y"], examples, x=([4, 2], [4, 2]))
    good, too_large = post(folder, {"x": [[1, 255]]}, {"x": [[1, 256]]})
    assert good == Reply(200, {"y": [[False, True]]})
    assert too_large.status == 422


def test_a_scalar_input_is_each_requests_own(tmp_path):
    examples = [[torch.rand(2, 2).bfloat16(), torch.tensor(2.0)]]
    ranges = {"x": ([1, 2], [8, 2]), "by": ([], [])}
    folder = write_folder(tmp_path, "model = lambda x, by: x * by", ["y"], examples, **ranges)
    by_three, by_four = post(folder, {"x": [[1, 2]], "by": 3}, {"x": [[1, 2]], "by": 4})
    assert by_three.body == {"y": [[3, 6]]}
    assert by_four.body == {"y": [[4, 8]]}


def test_a_large_reply_arrives_whole_or_is_refused_whole(tmp_path):
    folder = expression_folder(tmp_path, "x[:, :, None] * torch.arange(30_000.0)")
    whole, overflowed = post(folder, {"x": [[1, 2], [3, 4]]}, {"x": [[1, 2], [3, 1e35]]})
    expected = np.multiply.outer([[1, 2], [3, 4]], np.arange(30_000.0))
    assert whole.body["y"] == expected.tolist()
    assert overflowed.status == 422


@pytest.mark.parametrize("shape", [(50_000,), (700, 30), (2, 3, 5000)])
def test_a_large_reply_is_encoded_in_small_pieces(shape):
    array = np.ones(shape, np.float32)
    content = {"array": array, "list": [torch.ones(shape), 'a "b"'], "none": []}
    pieces = list(replies.json_pieces(content))
    expected = {"array": array.tolist(), "list": [array.tolist(), 'a "b"'], "none": []}
    assert json.loads(b"".join(pieces)) == expected
    assert max(piece.count(b"1.0") for piece in pieces) <= replies.PIECE_VALUES


@pytest.mark.parametrize("route", ["/v1/embeddings", "/rerank"])
def test_a_folder_with_no_task_says_so_on_a_tasks_route(double, route):
    (reply,) = post(double, {"input": "one"}, route=route)
    assert reply.status == 404
    assert "Use /predict" in str(reply.body["error"])


@pytest.mark.parametrize("flags", [{}, {"batches": [2]}])
@pytest.mark.parametrize("name", ["saved", "saved_with_ranges"])
def test_a_folder_of_an_earlier_release_is_served(name, flags):
    example = torch.load(STORED / name / "example.pt")
    inputs = ["input_0"] if name == "saved" else ["weights", "tokens"]
    body = {key: x[:1].tolist() for key, x in zip(inputs, example["inputs"], strict=True)}
    (reply,) = post(STORED / name, body, **flags)
    assert reply.status == 200
    for given, expected in zip(reply.body.values(), example["outputs"], strict=True):
        torch.testing.assert_close(torch.tensor(given), expected[:1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_benchmarks_own_folder_is_served_in_batches(tmp_path, scorer, device):
    model, inputs, shapes = scorer
    backend = "tensorrt" if device == "cuda" else "onnxruntime"
    folder = tmp_path / "saved"
    options = {"backends": [backend], "device": device, "repetitions": 2}
    benchmark(model, inputs(2, 6), shapes=shapes, save=folder, **options)

    calls = [inputs(1, 6) for _ in range(6)] + [inputs(2, 9)]
    bodies = [{name: x.tolist() for name, x in call.items()} for call in calls]
    for call, reply in zip(calls, post(folder, *bodies, batches=[1, 4]), strict=True):
        assert reply.status == 200
        given = [torch.tensor(reply.body[name]) for name in ("scores", "hidden")]
        compare(given, list(model(**call).values()), tolerance=0.03).require()
