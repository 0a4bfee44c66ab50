"""From a sentence-transformers model's name to the library's own embeddings, over HTTP."""

import asyncio
import json
import runpy
from pathlib import Path

import torch
from aiohttp.test_utils import TestClient, TestServer

from nbhelpers import compare
from trtkit.paths import NOTEBOOKS

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sits on the mat.", "Fast!", "Le café est fermé aujourd'hui. " * 2]


def post(app, *bodies):
    async def ask():
        async with TestClient(TestServer(app, host="127.0.0.1")) as client:
            return [await (await client.post("/predict", json=body)).json() for body in bodies]

    return asyncio.run(ask())


def test_a_name_becomes_a_folder_that_serves_the_librarys_embeddings(run, monkeypatch):
    from sentence_transformers import SentenceTransformer

    from trtkit.deploy.save import Keeper

    whole = Keeper.keep_fastest  # save the FP16 variant, whichever is quicker here
    monkeypatch.setattr(Keeper, "keep_fastest", lambda k, tried, r: whole(k, tried[-1:], r))
    flags = "--device cpu --repetitions 2 --backend onnxruntime:fp16 --save embedder"
    status, text = run(f"bench --model {NAME} --range input_ids=1x4,2x16,4x32 {flags}")
    assert status == 0, text
    facts = json.loads(Path("embedder/saved.json").read_text())
    names = [output["name"] for output in facts["outputs"]]
    assert names == ["last_hidden_state", "pooler_output", "sentence_embedding"]
    assert "tokenizers==" in Path("embedder/requirements.txt").read_text()

    make_app = runpy.run_path(str(NOTEBOOKS / "server.py"))["make_app"]
    long = {"text": TEXTS[0] * 20}
    app = make_app(Path("embedder"), batches=[1, 4], lengths=[16])
    several, refused, cut = post(app, {"text": TEXTS}, long, long | {"truncate": True})
    library = SentenceTransformer(NAME, device="cpu")
    library.max_seq_length = 32
    served = torch.tensor(several["sentence_embedding"] + cut["sentence_embedding"])
    compare(served, library.encode([*TEXTS, long["text"]])).require()
    assert "The limit is 32" in refused["error"]
