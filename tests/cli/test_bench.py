"""`nbhelpers bench`: its flags, its rows and its files."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from nbhelpers.course.cli import main
from trtkit import machine
from trtkit.models.images import PHOTOS


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Run the command in an empty folder; return its exit status and its rows."""
    monkeypatch.chdir(tmp_path)

    def run(flags):
        status = main(f"bench --device cpu --repetitions 2 --json r.json {flags}".split())
        saved = tmp_path / "r.json"
        return status, json.loads(saved.read_text())["rows"] if saved.exists() else []

    return run


@pytest.mark.parametrize(
    "flags",
    [
        "--model resnet50 --attention",
        "--model resnet50 --separable",
        "--model resnet50 --residual",
        "--num-heads 2",
        "--tensorrt --device cpu",
        "--all --onnx",
        "--compute-accuracy",
        "--imagenet somewhere",
        "--batch-size 0",
        "--batch-size 1,,2",
        "--input-shape 3x4",
        "--model m.onnx --labels names.txt",
        "--weights w.pt --model resnet50 --json w.pt",
        "--attention --image-size 8",
        "--model resnet50 --reference resnet50",
        "--model m.onnx --reference outputs.npy",
        "--model m.onnx --reference m.npz --inputs x.npz --json m.npz",
        "--model resnet50 --batch-range 0,1,2",
    ],
)
def test_flags_that_conflict_are_usage_errors(flags):
    with pytest.raises(SystemExit) as stopped:
        main(["bench", *flags.split()])
    assert stopped.value.code == 2


def test_help_leads_with_the_users_own_model(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--help"])
    text = capsys.readouterr().out
    flags = ["--model", "--weights", "--inputs", "--all", "--save", "--separable"]
    places = [text.index(f"\n  {flag} ") for flag in flags]
    assert places == sorted(places)


def test_finding_and_listing_models(capsys):
    assert main(["bench", "--find-model", "resnet50"]) == 0
    assert main(["bench", "--find-model", "resnet5"]) == 1
    assert "resnet50" in capsys.readouterr().err
    assert main(["bench", "--list-models"]) == 0
    assert "torchvision:vit_b_16\n" in capsys.readouterr().out


def test_batches_files_and_a_save_that_runs(bench, tmp_path, capsys):
    status, rows = bench("--image-size 32 --batch-size 1,2 --onnx --csv r.csv --save out --verbose")
    assert status == 0
    assert [(row["backend"], row["batch"]) for row in rows] == [
        (backend, batch) for batch in (1, 2) for backend in ("eager", "onnxruntime")
    ]
    assert len({row["macs"] for row in rows}) == 1
    assert sum(row.get("saved", False) for row in rows) == 2
    assert len((tmp_path / "r.csv").read_text().splitlines()) == 5
    assert "(1, 64, 16, 16)" in capsys.readouterr().out
    subprocess.run([sys.executable, "out/batch-2/run.py"], check=True)


@pytest.mark.parametrize(
    ("base", "flag", "change"),
    [
        ("", "--group 4", -1),
        ("", "--separable", -1),
        ("", "--residual", 0),
        ("--attention", "--num-heads 4", 0),
        ("--attention", "--reduction-factor 2", -1),
        ("--attention", "--expansion 4", 1),
        ("--attention", "--embed-dim 96", -1),
        ("--attention", "--patch-size 8", 1),
    ],
)
def test_each_shape_flag_moves_the_macs_its_own_way(bench, base, flag, change):
    before, after = (bench(f"--image-size 32 {base} {extra}")[1][0] for extra in ("", flag))
    assert np.sign(after["macs"] - before["macs"]) == change
    assert after["model"] != before["model"]


def test_accuracy_on_every_backend(bench, tmp_path, capsys):
    (tmp_path / "images/n07920052").mkdir(parents=True)
    shutil.copy(PHOTOS[-1], tmp_path / "images/n07920052")
    status, rows = bench("--model resnet18 --onnx --compute-accuracy --imagenet images")
    assert status == 0
    assert [row["top1"] for row in rows] == [100, 100]
    assert "timm:resnet18, pretrained weights timm/resnet18.a1_in1k" in capsys.readouterr().out


def test_a_factory_whose_export_fails_keeps_its_finished_rows(bench, tmp_path):
    (tmp_path / "own_model.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x, ids):\n"
        "        return x if ids.sum() > 0 else -x\n"
    )
    status, rows = bench("--model own_model:Model --input-shape 4 --input-shape 2:int64 --onnx")
    assert status == 1
    assert [row["status"] for row in rows] == ["ok", "failed"]


def test_an_onnx_file(bench, dense_onnx, capsys):
    status, rows = bench(f"--model {dense_onnx()[0].name} --batch-size 3")
    assert status == 0
    assert rows[0]["batch"] == 3
    assert rows[0]["macs"] == 256
    assert bench(f"--model {dense_onnx(batch=4)[0].name} --batch-size 3")[0] == 1
    assert "must be (4, 16)" in capsys.readouterr().err


def test_tensorrt_runs_or_is_a_failed_row(tmp_path):
    status = main(
        ["bench", "--onnx", "--tensorrt", "--image-size", "32", "--json", f"{tmp_path}/r"]
    )
    last = json.loads((tmp_path / "r").read_text())["rows"][-1]
    if machine.gpu():
        assert status == 0
        assert last["precision"] == "fp16"
        assert "tensorrt" in last["ran"].lower()
    else:
        assert status == 1
        assert last["median_ms"] is None
        assert "needs an NVIDIA GPU" in last["reason"]


@pytest.mark.parametrize("flag", ["--json", "--csv", "--report"])
def test_no_output_replaces_the_model_under_any_name(run, dense_onnx, tmp_path, flag):
    path, _ = dense_onnx()
    before = path.read_bytes()
    (tmp_path / "link").symlink_to(path)
    for name in (path.name, "link"):
        status, text = run(f"bench --device cpu --model {path.name} {flag} {name}")
        assert status == 1
        assert "is what this command reads" in text
    assert path.read_bytes() == before


def test_the_search_approximates_only_when_asked(bench, tmp_path):
    (tmp_path / "gelu_model.py").write_text(
        "from torch import nn\ndef make():\n    return nn.Sequential(nn.Linear(8, 8), nn.GELU())\n"
    )
    flags = "--model gelu_model:make --input-shape 8 --backend eager+tuned"
    for extra, tried in [("", []), ("--approximate", ["tanh GELU"])]:
        _, rows = bench(f"{flags} {extra}")
        assert [step["step"] for step in rows[1]["steps"]] == tried
