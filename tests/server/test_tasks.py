"""From a model's name to its library's own answers, over HTTP."""

import base64
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import openai
import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from server_support import Client, serving
from task_models import (
    MAX_LENGTH,
    WORDS,
    tiny_embedder,
    tiny_image_classifier,
    tiny_reranker,
    tiny_text_classifier,
)

from nbhelpers.course.cli import main
from nbhelpers.vision import PHOTOS
from trtkit.deploy.server.limits import MAX_BODY_BYTES, MAX_TASK_CHARACTERS, MAX_TASK_TEXTS

TEXTS = ["The cat sleeps in the garden.", "dog", "a quick red bird sings on the roof, and runs"]
LONG = " ".join(WORDS * 2)
QUERY = "how many people live in berlin?"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Return a function that saves a tiny model once, and gives its source and its folder."""

    @cache
    def save(make_model):
        root = tmp_path_factory.mktemp(make_model.__name__)
        source = str(make_model(root / "source"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NBHELPERS_CACHE", str(root / "cache"))
            assert main(["export", "--model", source, "--save", str(root / "saved")]) == 0
        return source, root / "saved"

    return save


def server_of(make_model, **flags):
    @pytest.fixture(scope="module")
    def server(saved):
        _, folder = saved(make_model)
        with serving(folder, **flags) as client:
            yield client

    return server


embedder = server_of(tiny_embedder)
reranker = server_of(tiny_reranker)
classifier = server_of(tiny_text_classifier, batches=[1, 4], lengths=[16])
image_classifier = server_of(tiny_image_classifier)


@pytest.fixture(scope="module")
def encode(saved):
    source, _ = saved(tiny_embedder)
    return SentenceTransformer(source, device="cpu").encode


@pytest.fixture
def embed(embedder):
    with openai_client(embedder.url) as client:
        yield lambda texts, **options: client.embeddings.create(model="m", input=texts, **options)


def openai_client(url):
    no_proxy = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=no_proxy)


def vectors(reply):
    return np.array([entry.embedding for entry in reply.data])


def assert_close(actual, expected, tolerance=1e-4):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=tolerance)


def many_texts(count):
    pick = np.random.default_rng(0)
    return [" ".join(pick.choice(WORDS, pick.integers(1, 20))) for _ in range(count)]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
@pytest.mark.parametrize("count", [3, 1000])
def test_the_openai_client_gets_the_librarys_vectors_in_order(embed, encode, options, count):
    texts = many_texts(count)
    reply = embed(texts, **options)
    assert [entry.index for entry in reply.data] == list(range(count))
    assert_close(vectors(reply), encode(texts))


def test_a_reply_has_openais_form(embedder, encode):
    body = {"input": "the cat", "model": 'a "name"', "encoding_format": "base64", "user": "u"}
    reply = embedder.post("/v1/embeddings", body).body
    packed = base64.b64decode(reply["data"][0].pop("embedding"))
    assert_close(np.frombuffer(packed, "<f4"), encode("the cat"))
    assert reply == {
        "object": "list",
        "data": [{"object": "embedding", "index": 0}],
        "model": 'a "name"',
        "usage": {"prompt_tokens": 4, "total_tokens": 4},
    }


def test_dimensions_cuts_and_then_normalizes(embed, encode):
    cut = encode(TEXTS)[:, :5]
    expected = cut / np.linalg.norm(cut, axis=1, keepdims=True)
    assert_close(vectors(embed(TEXTS, dimensions=5)), expected)


@pytest.mark.parametrize("ids", [[5, 6], [[5, 6], [7]]])
def test_token_ids_are_refused_with_langchains_setting(embed, ids):
    with pytest.raises(openai.APIStatusError, match="check_embedding_ctx_length=False") as raised:
        embed(ids)
    assert raised.value.type == "invalid_request_error"
    assert raised.value.param == "input"


def test_a_long_text_is_cut_only_on_request(embed, encode):
    with pytest.raises(openai.APIStatusError, match=f"index 1 .* limit is {MAX_LENGTH}") as raised:
        embed(["dog", LONG])
    assert raised.value.status_code == 413
    assert_close(vectors(embed(LONG, extra_body={"truncate": True})), encode([LONG]))


def test_bad_embedding_requests_are_refused_among_good_ones(embedder, encode):
    bad = [
        (b"{input", 400, "not JSON"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "bytes"),
        ({"text": "dog"}, 422, "keys ['input']"),
        ({"input": []}, 422, "Send 1 to"),
        ({"input": ["dog"] * (MAX_TASK_TEXTS + 1)}, 422, f"1 to {MAX_TASK_TEXTS}"),
        ({"input": ["dog", None]}, 422, "string"),
        ({"input": [["dog", "cat"]]}, 422, "string"),
        ({"input": "\ud83d"}, 422, "Unicode"),
        ({"input": "a" * (MAX_TASK_CHARACTERS + 1), "truncate": True}, 413, "characters"),
        ({"input": "dog", "dimensions": 17}, 422, "at most 16"),
        ({"input": "dog", "dimensions": 0}, 422, "positive integer"),
        ({"input": "dog", "encoding_format": "int8"}, 422, "encoding_format"),
        ({"input": "dog", "model": 7}, 422, "model"),
    ]
    texts = many_texts(len(bad))
    with ThreadPoolExecutor(8) as clients:
        refused = clients.map(lambda case: embedder.post("/v1/embeddings", case[0]), bad)
        good = clients.map(lambda text: embedder.post("/v1/embeddings", {"input": text}), texts)
    assert_close([reply.body["data"][0]["embedding"] for reply in good], encode(texts))
    for reply, (_, status, cause) in zip(refused, bad, strict=True):
        assert reply.status == status
        assert cause in reply.body["error"]["message"]


def test_predict_gives_the_embedding_alone(embedder, encode):
    reply = embedder.post("/predict", {"text": TEXTS}).body
    assert list(reply) == ["sentence_embedding"]
    assert_close(reply["sentence_embedding"], encode(TEXTS))


def test_outputs_adds_each_texts_own_tokens(embedder, encode):
    reply = embedder.post("/predict", {"text": TEXTS, "outputs": ["last_hidden_state"]}).body
    expected = encode(TEXTS, output_value="token_embeddings")
    for states, tokens in zip(reply["last_hidden_state"], expected, strict=True):
        assert_close(states, tokens.numpy())


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"text": "dog", "outputs": ["nothing"]}, "sentence_embedding"),
        ({"text": "dog", "outputs": "last_hidden_state"}, "must be a list"),
        ({"text": ["dog"] * 65, "outputs": ["last_hidden_state"]}, "1 to 64"),
        ({"text": "dog", "text_pair": "cat"}, "not pairs"),
    ],
)
def test_predict_refuses_what_an_embedder_cannot_give(embedder, body, cause):
    reply = embedder.post("/predict", body)
    assert reply.status == 422
    assert cause in reply.body["error"]


def test_a_route_or_a_body_of_another_task_is_refused(embedder):
    assert embedder.post("/rerank", {"query": "a", "documents": ["b"]}).status == 404
    assert embedder.post("/predict", PHOTOS[0].read_bytes(), "image/jpeg").status == 422


def test_a_folder_serves_itself(saved, encode):
    _, folder = saved(tiny_embedder)
    without_the_package = (
        "import runpy, sys; sys.modules.update(trtkit=None, nbhelpers=None); del sys.argv[0]; "
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-c", without_the_package, folder / "server.py"]
    command += ["--port=0", "--stop-with-parent"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        client = Client(server.stdout.readline().decode().split()[-1])
        reply = client.post("/v1/embeddings", {"input": "dog"})
    assert_close(reply.body["data"][0]["embedding"], encode("dog"))


def test_rerank_gives_the_librarys_scores_best_first(saved, reranker):
    source, _ = saved(tiny_reranker)
    documents = [*TEXTS, LONG]
    scores = CrossEncoder(source, device="cpu").predict([(QUERY, text) for text in documents])
    body = {"query": QUERY, "documents": documents, "truncate": True}

    results = reranker.post("/rerank", body).body["results"]
    assert [result["index"] for result in results] == np.argsort(-scores).tolist()
    assert_close([result["relevance_score"] for result in results], np.sort(scores)[::-1])
    assert reranker.post("/rerank", body | {"top_n": 2}).body["results"] == results[:2]


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"documents": [LONG]}, 413),
        ({"query": "a" * 20_000, "documents": ["dog"] * 2000, "truncate": True}, 413),
        ({"documents": ["dog"] * (MAX_TASK_TEXTS + 1)}, 422),
        ({"documents": []}, 422),
        ({"documents": [{"text": "dog"}]}, 422),
        ({"query": ["dog"]}, 422),
        ({"top_n": -1}, 422),
        ({"top_k": 1}, 422),
    ],
)
def test_a_bad_rerank_request_is_refused(reranker, change, status):
    assert reranker.post("/rerank", {"query": QUERY, "documents": TEXTS} | change).status == status


def test_texts_get_the_librarys_labels(saved, classifier):
    source, _ = saved(tiny_text_classifier)
    expected = transformers.pipeline("text-classification", source, device="cpu")(TEXTS)
    reply = classifier.post("/predict", {"text": TEXTS}).body
    assert reply["label"] == [answer["label"] for answer in expected]
    assert_close(reply["score"], [answer["score"] for answer in expected])
    assert np.shape(reply["logits"]) == (3, 3)


def test_a_tasks_folder_takes_tensors_with_or_without_token_types(saved, classifier):
    source, _ = saved(tiny_text_classifier)
    tokens = transformers.AutoTokenizer.from_pretrained(source)(TEXTS, padding=True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    expected = model(**{name: torch.tensor(x) for name, x in tokens.items()}).logits.detach()
    whole = classifier.post("/predict", dict(tokens)).body
    del tokens["token_type_ids"]
    assert list(whole) == ["logits"]
    assert_close(whole["logits"], expected.numpy())
    assert classifier.post("/predict", dict(tokens)).body == whole


def test_images_get_the_librarys_labels_beside_a_broken_one(saved, image_classifier):
    source, _ = saved(tiny_image_classifier)
    library = transformers.pipeline("image-classification", source, device="cpu")
    files = [b"not an image", *(path.read_bytes() for path in PHOTOS)]
    with ThreadPoolExecutor(len(files)) as clients:
        broken, *replies = clients.map(
            lambda content: image_classifier.post("/predict", content, "image/jpeg"), files
        )
    assert broken.status == 422
    assert "cannot be read" in broken.body["error"]
    for path, reply in zip(PHOTOS, replies, strict=True):
        best = library(Image.open(path))[0]
        assert reply.body["label"] == [best["label"]]
        assert_close(reply.body["score"], [best["score"]])


def test_a_text_is_never_opened_as_an_images_path(image_classifier):
    reply = image_classifier.post("/predict", {"text": str(PHOTOS[0])})
    assert reply.status == 422
    assert "image/jpeg" in reply.body["error"]


@pytest.mark.gpu
def test_a_tensorrt_folder_serves_many_clients_and_runs_on_the_cpu_too(saved, encode, tmp_path):
    source, _ = saved(tiny_embedder)
    folder = tmp_path / "engine"
    assert main(["build", "--model", source, "--precision", "fp16", "--save", str(folder)]) == 0
    texts = many_texts(640)
    requests = [texts[start : start + 32] for start in range(0, len(texts), 32)]
    for device in (None, "cpu"):
        with serving(folder, device=device) as server, openai_client(server.url) as client:
            create = client.embeddings.create
            with ThreadPoolExecutor(16) as clients:
                replies = [clients.submit(create, model="m", input=part) for part in requests]
            served = np.concatenate([vectors(reply.result()) for reply in replies])
            assert server.get("/health").status == 200
        assert_close(served, encode(texts), tolerance=0.02)
