"""The commands and the client of docs/deploying.md, as they stand on that page.

Those for embeddings need a real model. They are in blocks marked `bash`, which are not run here.
"""

import io
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import timm
import torch

from nbhelpers import load_image
from nbhelpers.course.cli import main
from nbhelpers.vision import PHOTOS
from trtkit.paths import DOCS, NOTEBOOKS

# A small model of the same family, and smaller batches, stand in for the page's own.
MODEL = "test_resnet"
PAGE = (DOCS / "deploying.md").read_text().replace("resnet18", MODEL).replace("1,8,32", "1,2,4")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def train(path, favourite):
    """Write a checkpoint as Lightning does, of a model that leans to one class."""
    model = timm.create_model(MODEL, num_classes=7, zero_init_last=False).eval()
    model.fc.bias.data[favourite] += 3
    weights = {f"model.{name}": value for name, value in model.state_dict().items()}
    weights["criterion.weight"] = torch.ones(7)
    torch.save({"state_dict": weights, "epoch": 9, "pytorch-lightning_version": "2.4.0"}, path)
    return model


def ask_server(script, *flags):
    """Start the server on a free port, run the page's client, and return what it got."""
    command = [sys.executable, script, *flags, "--port=0", "--stop-with-parent"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        address, names = server.stdout.readline().decode().split()[-1], {}
        with redirect_stdout(io.StringIO()) as said:
            exec(blocks("python")[0].replace("http://127.0.0.1:8000", address), names)
    assert server.returncode == 0
    return said.getvalue(), names["x"], torch.tensor(names["scores"])


def test_two_versions_go_from_a_checkpoint_to_one_client(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("notebooks").symlink_to(NOTEBOOKS)
    load_image(PHOTOS[0]).save("photo.jpg")
    models, replies = [train("v1.ckpt", 2), train("v2.ckpt", 5)], []

    for line in "".join(blocks("sh")).splitlines():
        program, *words = shlex.split(line)
        if program == "nbhelpers" and words[0] != "build":  # that one has tests of its own
            assert main(words) == 0, line
        elif program == "cp":
            shutil.copy(*words)
        elif program == "python":
            replies.append(ask_server(*words))

    assert [said for said, *_ in replies] == ["class 2\n", "class 5\n"]
    for model, (_, x, scores) in zip(models, replies, strict=True):
        torch.testing.assert_close(scores, model(x[None])[0].detach(), atol=1e-3, rtol=1e-3)
    assert "onnxruntime" in Path("classifier/requirements.txt").read_text()
