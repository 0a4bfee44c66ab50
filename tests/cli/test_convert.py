"""`export`, `build` and `bench` name a model in the same ways, and lose no file."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch import nn

from nbhelpers import OrtRunner, compare, export_onnx, hub
from nbhelpers.cli import model_flags
from nbhelpers.cli.main import main, parser
from nbhelpers.runtimes.onnx_file import OnnxFile
from nbhelpers.runtimes.plan import Plan
from nbhelpers.vision import PHOTOS, load_classifier

TINY = "--model test_resnet --image-size 32"
BENCH = "bench --device cpu --repetitions 2 --image-size 32"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in an empty folder; return its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(shlex.split(line)), "".join(capsys.readouterr()))


@pytest.fixture
def tuned():
    return load_classifier("test_resnet", pretrained=False, num_classes=3).model


@pytest.mark.parametrize("form", ["plain", "wrapped", "safetensors"])
def test_a_checkpoint_is_exported_with_its_own_weights(run, tuned, form):
    state, name = tuned.state_dict(), "w.safetensors" if form == "safetensors" else "w.pth"
    if form == "wrapped":
        state = {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}
    (safetensors.torch.save_file if form == "safetensors" else torch.save)(state, name)
    flags = f"{TINY} --weights {name} --num-classes 3 --batch-range 1,2,4"
    assert run(f"export {flags} --out m.onnx")[0] == 0
    x = torch.randn(3, 3, 32, 32)
    assert compare(OrtRunner("m.onnx")(x), tuned(x))


def test_a_checkpoint_that_does_not_fit_or_would_run_code_is_refused(run, tuned):
    class Runs:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    other = timm.create_model("test_vit", num_classes=3).state_dict()
    for content, flags, said in [
        (tuned.state_dict(), "", "--num-classes 3"),
        (other, "--num-classes 3", "for another model"),
        ({"state_dict": Runs()}, "", "could run code"),
        ([1, 2], "", "no state dict"),
    ]:
        torch.save(content, "w.pt")
        status, text = run(f"export {TINY} --weights w.pt {flags} --out m.onnx")
        assert (status, said in text) == (1, True), text
    assert sorted(os.listdir()) == ["w.pt"]


@pytest.mark.builder
def test_a_program_becomes_onnx_and_then_a_plan(run):
    model, x = nn.Sequential(nn.Linear(8, 9), nn.Softmax(1)).eval(), torch.randn(2, 8)
    torch.export.save(torch.export.export(model, (x,)), "m.pt2")
    assert run("export --model m.pt2 --batch-range 1,2,8 --out m.onnx")[0] == 0
    status, text = run("build m.onnx --out m.plan")
    assert (status, "--batch-range" in text) == (1, True)
    half = "--precision fp16 --keep-fp32 Softmax"
    assert run(f"build m.onnx --out m.plan --batch-range 1,4,8 {half}")[0] == 0
    facts = Plan.load("m.plan").metadata
    assert (facts["precision"], *facts["shapes"].values()) == ("fp16", [[1, 8], [4, 8], [8, 8]])
    assert run("build --model m.pt2 --out n.plan")[0] == 0
    assert "is what this command reads" in run("build m.onnx --out m.onnx --batch-size 2")[1]


def test_chosen_nodes_stay_in_fp32(run):
    class Norm(nn.Module):
        def forward(self, x):
            return (x / x.square().mean(1, keepdim=True).sqrt()) @ torch.eye(8)

    export_onnx(Norm().eval(), torch.randn(2, 8), "m.onnx")
    assert (
        run("export m.onnx --out h.onnx --precision fp16 --keep-fp32 Pow ReduceMean Sqrt")[0] == 0
    )
    file = OnnxFile("h.onnx")
    makers = {node.output[0]: node for node in file.model.graph.node}
    root = next(node for node in makers.values() if node.op_type == "Sqrt")
    assert (file.precision, makers[root.input[0]].op_type) == ("fp16", "ReduceMean")


def test_a_hugging_face_model_takes_ranges(run):
    ranges = " ".join(f"--range {name}=1x4,2x16,4x32" for name in ("input_ids", "attention_mask"))
    status, text = run(f"export --model {hub.DISTILBERT} {ranges} --out m.onnx")
    assert (status, "input_ids (1 to 4, 4 to 32)" in text) == (0, True), text
    assert [value.name for value in OnnxFile("m.onnx").model.graph.output] == ["logits"]


def test_real_inputs_reach_every_back_end(run):
    Path("norm_model.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x, gain):\n"
        "        return gain * x * x.square().mean(1, keepdim=True).rsqrt()\n"
    )
    np.savez("quiet.npz", gain=np.ones((3, 1)), x=np.random.RandomState(0).randn(3, 16))
    torch.save({"x": 300 + torch.randn(5, 16), "gain": torch.ones(5, 1)}, "loud.pt")
    line = "bench --device cpu --model norm_model:Model --backend eager:fp16 --inputs quiet.npz"
    assert run(line)[0] == 0
    status, text = run(f"{line} --inputs loud.pt")
    assert (status, "on check input 1" in text) == (1, True)


def test_accuracy_on_class_folders_of_ones_own(run, tuned):
    torch.save(tuned.state_dict(), "w.pt")
    for name in ("cats", "dogs", "eels", ".ipynb_checkpoints"):
        Path("data", name).mkdir(parents=True)
        shutil.copy(PHOTOS[0], f"data/{name}")
    line = f"{BENCH} {TINY} --weights w.pt --num-classes 3 --compute-accuracy --images data"
    with pytest.warns(UserWarning, match="near chance"):
        assert run(f"{line} --json r.json")[0] == 0
    (row,) = json.loads(Path("r.json").read_text())["rows"]
    assert (row["images"], round(row["top1"])) == (3, 33)
    shutil.rmtree("data/eels")
    assert "folders cats, dogs have shape (images, 2)" in run(line)[1]


def test_outputs_go_through_links_and_pipes_and_keep_their_mode(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("real.json").touch(0o600)
    Path("link.json").symlink_to("real.json")
    os.mkfifo("pipe")
    heard = []
    reader = threading.Thread(target=lambda: heard.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    assert run(f"{BENCH} --onnx --json link.json --csv pipe --report=~/r.html")[0] == 0
    reader.join(10)
    assert len(heard[0].splitlines()) == 3
    assert (Path("link.json").is_symlink(), Path("real.json").stat().st_mode & 0o777) == (1, 0o600)
    assert len(json.loads(Path("real.json").read_text())["rows"]) == 2
    assert "<table" in Path("r.html").read_text()


def test_a_dash_is_standard_output_and_holds_nothing_else(tmp_path):
    command = [sys.executable, "-m", "nbhelpers", *BENCH.split(), "--json", "-"]
    assert json.loads(subprocess.check_output(command, cwd=tmp_path))["schema"] == 1


def test_a_name_stays_text_in_a_report(run, dense_onnx):
    dense_onnx()[0].rename("<b>|$x$.onnx")
    for name, text in [("r.md", r"\<b\>\|\$x\$"), ("r.html", "&lt;b&gt;|$x$")]:
        status, said = run(f"bench --model '<b>|$x$.onnx' --report {name} --save 'my model'")
        assert (status, "python 'my model/run.py'" in said) == (0, True)
        assert text in Path(name).read_text()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--model resnet18 --no-pretrained --image-size 100000", "past this machine's limit"),
        ("--attention --embed-dim 100000", "past this machine's limit"),
        ("--model torch.nn:Softmax2d --input-shape 4 --verbose", "does not run on these inputs"),
        ("--model absent.pt2", "does not exist"),
    ],
)
def test_what_cannot_work_gets_a_message(run, flags, said):
    status, text = run(f"bench {flags}")
    assert (status, said in text) == (1, True), text


def test_a_wrong_row_names_a_command_for_the_same_model():
    flags = ["--model", "my pkg:make", "--input-shape", "3x8", "--input-shape", "4:int64"]
    asked = parser().parse_args(["bench", *flags, "--all"])
    command = model_flags.fault_command(asked, {"precision": "fp16", "batch": 8})
    named = parser().parse_args(shlex.split(command)[1:])
    assert (named.command, model_flags.conflict(named)) == ("find-fault", None)
    assert (named.model, named.input_shape) == (asked.model, asked.input_shape)
