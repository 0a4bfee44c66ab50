"""A TensorRT folder of the last release, and the server.py that its owner copied into it."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import onnx
import pytest
import torch

from nbhelpers import compare
from nbhelpers.course.cli import main

STORED = Path(__file__).parents[1] / "stored/tensorrt_folder"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "old")


def assert_serves_the_product(*command):
    weight = onnx.numpy_helper.to_array(onnx.load(STORED / "model.onnx").graph.initializer[0])
    x = torch.randn(3, 16)
    arguments = [sys.executable, *map(str, command), "--port", "0", "--batches", "4", "8"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            ready = next(line for line in server.stdout if line.startswith("Ready at"))
            body = json.dumps({"x": x.tolist()}).encode()
            reply = build_opener(ProxyHandler({})).open(f"{ready.split()[-1]}/predict", body, 60)
            assert compare(torch.tensor(json.load(reply)["y"]), x @ torch.tensor(weight))
        finally:
            server.terminate()


def test_it_verifies_and_serves_on_the_cpu(folder):
    assert main(["verify", str(folder), "--device", "cpu"]) == 0
    assert_serves_the_product("-m", "nbhelpers", "serve", folder, "--device", "cpu")


def test_its_server_still_serves_after_a_new_save(folder):
    source = STORED / "model.onnx"
    assert main(["export", str(source), "--batch-range", "1,2,8", "--save", str(folder)]) == 0
    assert (folder / "server.py").read_bytes() == (STORED / "server.py").read_bytes()
    assert_serves_the_product(folder / "server.py")


@pytest.mark.gpu
def test_it_verifies_and_serves_on_a_gpu_once_rebuilt_for_it(folder, monkeypatch):
    monkeypatch.chdir(folder)
    rebuild = json.loads(Path("saved.json").read_text())["run"]["rebuild"]
    assert main(shlex.split(rebuild)[1:]) == 0
    assert main(["verify", "."]) == 0
    assert_serves_the_product("-m", "nbhelpers", "serve", folder)
