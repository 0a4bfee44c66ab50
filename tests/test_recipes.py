"""The recipes and docs/deploying.md, followed block by block as they stand on their pages.

Tiny local models stand in for those on the hub, and each answer is compared with the model's own
library. Commands run in this process, and a server gets a free port in place of 8000.
"""

import csv
import json
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from server_support import Client, serving
from task_models import MAX_LENGTH, tiny_embedder, tiny_reranker

from nbhelpers import load_image
from nbhelpers.course.cli import main, parser
from trtkit.cli import bench_flags, model_flags

ROOT = Path(__file__).parents[1]
RECIPES = sorted(ROOT.glob("docs/recipes/*.md"))
ADDRESS = "http://127.0.0.1:8000"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TINY_RESNET = {
    'load_classifier("resnet18.a1_in1k")': 'load_classifier("test_resnet", pretrained=False)',
    "resnet18.a1_in1k": "test_resnet",
}
# A line, or `cat > FILE <<'EOF'` with all that it writes.
SHELL_COMMAND = re.compile(r"^(?:cat .*<<'EOF'\n(?s:.*?)\nEOF|.+)$", re.MULTILINE)


def code_blocks(text):
    """Return each block's language and code."""
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


def commands_in(script):
    return SHELL_COMMAND.findall(script.replace("\\\n", ""))


class Reader:
    """Follows one page in the current folder. `names` has the variables of its Python blocks."""

    def __init__(self, page, replacements, servers):
        self.text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        for old, new in replacements.items():
            assert old in self.text
            self.text = self.text.replace(old, str(new))
        self.names = {}
        self.servers = servers
        self.address = None

    def blocks(self, heading):
        (section,) = [part for part in self.text.split("\n## ") if part.startswith(f"{heading}\n")]
        return code_blocks(section)

    def commands(self, heading):
        scripts = [code for language, code in self.blocks(heading) if language == "sh"]
        return commands_in("".join(scripts))

    def follow(self, heading):
        blocks = self.blocks(heading)
        assert blocks
        for language, code in blocks:
            if language == "python":
                self.run_python(code)
            else:
                for command in commands_in(code):
                    self.run_command(command)

    def run_python(self, code):
        if ADDRESS in code:
            code = code.replace(ADDRESS, self.address)
        exec(code, self.names)

    def run_command(self, command):
        if command.startswith("cat "):
            subprocess.run(["sh", "-c", command], check=True)
            return
        program, *words = shlex.split(command)
        assert program == "nbhelpers"
        if words[0] != "serve":
            assert main(words) == 0, command
            return
        args = parser().parse_args(words)
        server = serving(
            args.folder, batches=args.batches, lengths=args.lengths, device=args.device
        )
        self.address = self.servers.enter_context(server).url


@pytest.fixture
def open_page(tmp_path, monkeypatch):
    """Give readers an empty folder; afterwards stop their servers and forget their imports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as servers:
        yield lambda page, replacements=None: Reader(page, replacements or {}, servers)
    for name in list(sys.modules):
        if name.partition(".")[0] in ("embedder", "forecaster", "shipped"):
            del sys.modules[name]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return tiny_embedder(tmp_path_factory.mktemp("tiny_embedder"))


def encode(folder, texts):
    return SentenceTransformer(str(folder), device="cpu").encode(texts)


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def manifest_of(folder):
    return json.loads(Path(folder, "saved.json").read_text())


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "docs/deploying.md", *RECIPES], ids=lambda page: page.name
)
def test_every_command_is_valid_even_if_it_needs_a_gpu(page):
    blocks = code_blocks(page.read_text(encoding="utf-8"))
    script = "".join(code for language, code in blocks if language == "sh")
    commands = [command for command in commands_in(script) if command.startswith("nbhelpers ")]
    assert commands
    for command in commands:
        args = parser().parse_args(shlex.split(command)[1:])
        if "model" in args:
            flags = bench_flags if args.command == "bench" else model_flags
            assert list(flags.conflicts(args)) == [], command


def test_embed_a_file_and_then_serve_it(open_page, embedder):
    reader = open_page("recipes/embed-a-file.md", {EMBEDDER: embedder})
    reader.follow("On a laptop")
    texts = Path("texts.txt").read_text().splitlines()
    assert_close(np.load("vectors.npy"), encode(embedder, texts))
    assert_close(reader.names["query"], encode(embedder, "A cat sleeps."))

    client = open_page("recipes/serve-embeddings.md", {EMBEDDER: embedder})
    export, serve = client.commands("On a laptop")
    assert export in reader.commands("On a laptop")  # so that folder is already saved
    client.run_command(serve)
    for language, code in client.blocks("On a laptop"):
        if language == "python":
            client.run_python(code)
    assert_close(client.names["vectors"], encode(embedder, client.names["texts"]))
    truncated = client.names["reply"]
    assert truncated.usage.prompt_tokens == MAX_LENGTH
    assert_close(truncated.data[0].embedding, encode(embedder, client.names["document"]))


@pytest.mark.builder
def test_a_tensorrt_embedder_can_be_tried_on_the_cpu(open_page, embedder):
    reader = open_page("recipes/embed-a-file.md", {EMBEDDER: embedder})
    write_texts, *_ = reader.commands("On a laptop")
    build, predict = reader.commands("On a GPU")
    for command in (write_texts, build, f"{predict} --device cpu"):
        reader.run_command(command)
    assert manifest_of("embedder")["run"]["kind"] == "tensorrt"
    texts = Path("texts.txt").read_text().splitlines()
    assert_close(np.load("vectors.npy"), encode(embedder, texts), tolerance=1e-2)


def test_rerank(open_page, tmp_path):
    folder = tiny_reranker(tmp_path / "tiny")
    library = CrossEncoder(str(folder), device="cpu")
    reader = open_page("recipes/rerank.md", {RERANKER: folder})
    reader.follow("On a laptop")

    pairs = [(row["text"], row["text_pair"]) for row in read_csv("pairs.csv")]
    assert_close([float(row["score"]) for row in read_csv("scores.csv")], library.predict(pairs))
    request = reader.names["request"]
    best = library.rank(request["query"], request["documents"], top_k=2)
    results = reader.names["results"]
    assert [result["index"] for result in results] == [hit["corpus_id"] for hit in best]
    assert_close([result["relevance_score"] for result in results], [hit["score"] for hit in best])


def classify(model, path):
    """Return the label and the score that timm gives an image."""
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        (scores,) = model(transform(load_image(path))[None]).softmax(1)
    labels = Path("labels.txt").read_text().splitlines()
    return labels[scores.argmax()], pytest.approx(scores.max().item(), abs=1e-3)


def save_as_lightning_does(model, path):
    weights = {f"model.{name}": value for name, value in model.state_dict().items()}
    weights["criterion.weight"] = torch.ones(4)
    torch.save({"state_dict": weights, "epoch": 9, "pytorch-lightning_version": "2.4.0"}, path)


def ask_the_folders_own_server(command, photo):
    _, *words = shlex.split(command.replace("8000", "0"))
    process = [sys.executable, *words, "--stop-with-parent"]
    with subprocess.Popen(process, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        address = server.stdout.readline().decode().split()[-1]
        answer = Client(address).post("/predict", photo, "image/jpeg").body
    assert server.returncode == 0
    return answer["label"][0], answer["score"][0]


def test_classify_images_and_then_deploy_a_new_version(open_page):
    reader = open_page("recipes/classify-images.md", TINY_RESNET)
    reader.follow("What you need")
    reader.follow("On a laptop")
    model = reader.names["resnet"].model
    rows = read_csv("predictions.csv")
    assert len(rows) == 4
    for row in rows:
        assert (row["label"], float(row["score"])) == classify(model, row["input"])
    first = classify(model, "photos/coffee.jpg")
    answer = reader.names["answer"]
    assert (answer["label"][0], answer["score"][0]) == first

    model.fc.weight.data = model.fc.weight.data.roll(1, 0)
    second = classify(model, "photos/coffee.jpg")
    assert second[0] != first[0]
    save_as_lightning_does(model, "v2.ckpt")
    deployer = open_page("deploying.md", {"resnet18.a1_in1k": "test_resnet"})
    deployer.follow("A new version")
    _, check, serve = deployer.commands("On the target machine")
    assert "onnxruntime" in Path("classifier/requirements.txt").read_text()
    subprocess.run([sys.executable, *shlex.split(check)[1:]], check=True)
    assert ask_the_folders_own_server(serve, reader.names["photo"]) == second


def test_quantize(open_page):
    reader = open_page("recipes/quantize.md")
    reader.follow("What you need")
    reader.follow("On a laptop")
    saved = manifest_of("quantized")["row"]
    assert saved["precision"] == "int8"
    rows = read_csv("predictions.csv")
    right = sum(row["label"] == Path(row["input"]).parent.name for row in rows)
    assert 100 * right / len(rows) == pytest.approx(saved["top1"], abs=0.3)

    reader.follow("Any other model")
    reference, quantized = reader.names["results"].rows
    assert reference["top1"] > 50
    assert quantized["precision"] == "int8"
    assert quantized["status"] == "ok"
    assert quantized["top1"] == pytest.approx(reference["top1"], abs=1)


@pytest.mark.gpu
def test_quantize_on_a_gpu(open_page):
    reader = open_page("recipes/quantize.md")
    reader.follow("What you need")
    reader.follow("On a GPU")  # which exits with 1 if either engine fails or loses accuracy
    assert manifest_of("quantized")["run"]["kind"] == "tensorrt"


def test_ship_any_model(open_page):
    reader = open_page("recipes/ship-any-model.md")
    reader.follow("What you need")
    reader.follow("On a laptop")
    model = reader.names["create"]().requires_grad_(False)
    model.load_state_dict(torch.load("weights.pt"))
    assert_close(reader.names["forecast"], model(reader.names["series"])["forecast"])
    sent = torch.tensor(reader.names["request"]["series"])
    assert_close(reader.names["answer"]["forecast"], model(sent)["forecast"])


@pytest.mark.builder
def test_any_model_builds_for_tensorrt(open_page):
    reader = open_page("recipes/ship-any-model.md")
    reader.follow("What you need")
    _, build, verify = reader.commands("On a GPU")
    reader.run_command(build)
    reader.run_command(f"{verify} --device cpu")
    assert manifest_of("shipped")["run"]["kind"] == "tensorrt"
