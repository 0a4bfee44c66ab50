"""`export`, `build` and `bench` name a model in the same ways, and lose no file."""

import hashlib
import json
import os
import shlex
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
import transformers
from torch import nn

from nbhelpers import OrtRunner, TrtRunner, compare, export_onnx, quantize_int8
from nbhelpers.course.cli import main, parser
from nbhelpers.vision import PHOTOS, load_classifier
from trtkit import hub
from trtkit.cli import bench_flags, model_flags
from trtkit.export.onnx_file import OnnxFile
from trtkit.runtime.plan import Plan

TINY = "--model test_resnet --image-size 32"
BENCH = "bench --device cpu --repetitions 2 --image-size 32"


@pytest.fixture
def tuned():
    torch.manual_seed(1)  # not the random weights that the commands make
    return load_classifier("test_resnet", pretrained=False, num_classes=3).model


def test_a_checkpoint_is_exported_and_is_then_the_files_reference(run, tuned):
    state = {f"net.{key}": value for key, value in tuned.state_dict().items()}
    torch.save({"state_dict": state | {"criterion.weight": torch.ones(3)}}, "last.ckpt")
    own = "--weights last.ckpt --num-classes 3"
    status, text = run(f"export {TINY} {own} --batch-range 1,2,4 --out m.onnx")
    assert status == 0, text
    assert "passed over: criterion" in text, text
    x = torch.randn(3, 3, 32, 32)
    assert compare(OrtRunner("m.onnx")(x), tuned(x))

    bench = "bench --device cpu --repetitions 2 --model m.onnx --reference test_resnet"
    line = f"{bench} {own} --save out --report out/bench.md"
    assert run(line)[0] == 0
    manifest = json.loads(Path("out/saved.json").read_text())
    assert manifest["inputs"][0]["max"] == [4, 3, 32, 32]
    assert manifest["caveats"] == []
    checksum = hashlib.sha256(Path("m.onnx").read_bytes()).hexdigest()
    assert manifest["source"]["model"] == "m.onnx"
    assert manifest["source"]["command"] == f"nbhelpers {line}"
    assert manifest["source"]["sha256"] == checksum
    assert checksum in Path("out/bench.md").read_text()
    status, text = run(f"{bench} --no-pretrained --num-classes 3")
    assert status == 1
    assert "DIFFERS" in text


def test_an_int8_file_is_held_to_another_file_or_to_stored_outputs(run, dense_onnx):
    path, weight = dense_onnx()
    x = torch.randn(64, 16)
    quantize_int8(path, [x / 4], "clipped.onnx")  # calibrated on too narrow a range
    quantize_int8(path, [x], "good.onnx")
    np.save("x.npy", x)
    np.savez("y.npz", y=x @ weight)
    bench = "bench --device cpu --repetitions 2 --inputs x.npy --tolerance 0.05 --model"
    status, text = run(f"{bench} clipped.onnx")
    assert status == 0
    assert "UNCHECKED" in text
    for reference in (path.name, "y.npz"):
        assert run(f"{bench} good.onnx --reference {reference}")[0] == 0
        assert run(f"{bench} clipped.onnx --reference {reference}")[0] == 1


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
        assert status == 1, text
        assert said in text, text
    assert sorted(os.listdir()) == ["w.pt"]


@pytest.mark.builder
def test_a_program_becomes_onnx_and_then_a_plan(run):
    model = nn.Sequential(nn.Linear(8, 9), nn.Softmax(1)).eval()
    x = torch.randn(2, 8)
    torch.export.save(torch.export.export(model, (x,)), "m.pt2")
    assert run("export --model m.pt2 --batch-range 1,2,8 --out m.onnx")[0] == 0
    for flags, batches in [("", [1, 2, 8]), ("--batch-size 3", [3, 3, 3])]:
        assert run(f"build m.onnx --out m.plan {flags}")[0] == 0
        assert [*Plan.load("m.plan").metadata["shapes"].values()] == [[[n, 8] for n in batches]]
    half = "--precision fp16 --keep-fp32 Softmax"
    assert run(f"build m.onnx --out m.plan --batch-range 1,4,8 {half}")[0] == 0
    manifest = Plan.load("m.plan").metadata
    assert manifest["precision"] == "fp16"
    assert list(manifest["shapes"].values()) == [[[1, 8], [4, 8], [8, 8]]]
    assert run("build --model m.pt2 --out n.plan")[0] == 0
    assert "is what this command reads" in run("build m.onnx --out m.onnx --batch-size 2")[1]


@pytest.mark.builder
def test_build_saves_the_references_answers_and_refuses_a_wrong_file(run, dense_onnx):
    path, weight = dense_onnx()
    x = torch.randn(4, 16)
    status, text = run(f"build {path} --save out")
    assert status == 1
    assert "--batch-range" in text
    torch.save(x, "x.pt")
    torch.save(x @ weight, "right.pt")
    torch.save(x @ weight.T, "wrong.pt")
    line = f"build {path} --inputs x.pt --precision fp16 --save out --reference"
    assert run(f"{line} wrong.pt")[0] == 1
    assert not Path("out").exists()
    assert run(f"{line} right.pt")[0] == 0
    assert torch.equal(torch.load("out/example.pt")["outputs"][0], x @ weight)
    manifest = json.loads(Path("out/saved.json").read_text())
    assert manifest["run"]["kind"] == "tensorrt"
    assert manifest["limits"]["tolerance"] == 0.03
    status, text = run("verify out")
    on_a_laptop = not torch.cuda.is_available()
    assert status == on_a_laptop, text
    assert ("has not run yet" in text) == on_a_laptop, text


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
    assert file.precision == "fp16"
    assert makers[root.input[0]].op_type == "ReduceMean"


def test_a_hugging_face_model_takes_one_range_and_is_the_reference_of_a_part(run):
    config = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=12)
    transformers.BertModel(config).save_pretrained("embedder")
    transformers.AutoTokenizer.from_pretrained(hub.model_folder(hub.DISTILBERT)).save_pretrained(
        "embedder"
    )
    status, text = run("export --model embedder --range input_ids=1x4,2x16,4x32 --out m.onnx")
    assert status == 0, text
    assert "attention_mask (1 to 4, 4 to 32)" in text, text
    assert OnnxFile("m.onnx").model.graph.output[0].name == "last_hidden_state"
    names = [value.name for value in OnnxFile("m.onnx").inputs]
    onnx.utils.extract_model("m.onnx", "part.onnx", names, ["pooler_output"])
    flags = "--reference embedder" + "".join(f" --range {n}=1x4,2x16,4x32" for n in names)
    status, text = run(f"bench --device cpu --repetitions 2 --model part.onnx {flags}")
    assert status == 0, text
    assert "max (4x32)" in text, text


def test_real_inputs_reach_every_backend(run):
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
    assert status == 1
    assert "on check input 1" in text


def test_a_label_map_is_refused_with_the_flag_that_allows_it(run):
    Path("label_model.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Conv2d):\n"
        "    def __init__(self):\n"
        "        super().__init__(3, 19, 3)\n"
        "    def forward(self, x):\n"
        "        return super().forward(x).argmax(1)\n"
    )
    line = "export --model label_model:Model --image-size 128 --precision fp16 --out m.onnx"
    status, text = run(line)
    assert status == 1, text
    assert "--mismatch" in text, text
    assert run(f"{line} --mismatch 0.01")[0] == 0


def test_accuracy_on_class_folders_of_ones_own(run, tuned):
    torch.save(tuned.state_dict(), "w.pt")
    for name in ("cats", "dogs", "eels", ".ipynb_checkpoints"):
        Path("data", name).mkdir(parents=True)
        shutil.copy(PHOTOS[0], f"data/{name}")
    line = f"{BENCH} {TINY} --weights w.pt --num-classes 3 --compute-accuracy --images data"
    with pytest.warns(UserWarning, match="near chance"):
        assert run(f"{line} --json r.json")[0] == 0
    (row,) = json.loads(Path("r.json").read_text())["rows"]
    assert row["images"] == 3
    assert round(row["top1"]) == 33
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
    assert Path("link.json").is_symlink()
    assert Path("real.json").stat().st_mode & 0o777 == 0o600
    assert len(json.loads(Path("real.json").read_text())["rows"]) == 2
    assert "<table" in Path("r.html").read_text()


def test_a_dash_is_standard_output_and_holds_nothing_else(capfd):
    assert main([*BENCH.split(), "--json", "-"]) == 0
    assert json.loads(capfd.readouterr().out)["schema"] == 1


def test_a_name_stays_text_in_a_report(run, dense_onnx):
    dense_onnx()[0].rename("<b>|$x$.onnx")
    for name, text in [("r.md", r"\<b\>\|\$x\$"), ("r.html", "&lt;b&gt;|$x$")]:
        status, said = run(f"bench --model '<b>|$x$.onnx' --report {name} --save 'my model'")
        assert status == 0
        assert "python 'my model/run.py'" in said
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
    assert status == 1, text
    assert said in text, text


@pytest.mark.parametrize(
    "flags",
    [
        "--model 'my pkg:make' --input-shape 3x8:float32 --input-shape 4:int64 --batch-size 1 8",
        "--model resnet18 --weights w.pt --num-classes 7 --batch-range 1,8,32 --tolerance 0",
        "--model m.onnx --reference a/b --inputs 1.pt --inputs 2.pt --range ids=1x4,8x9,8x99",
    ],
)
def test_a_wrong_row_names_a_command_for_the_same_engine(flags):
    line = (
        f"nbhelpers bench --backend tensorrt {flags} --save 'my model' --imagenet val --approximate"
    )
    asked = parser().parse_args(shlex.split(line)[1:])
    asked.command_line = line
    row = {"precision": "fp16", "batch": 8, "rules": ["stem", "tanh GELU"]}
    named = parser().parse_args(shlex.split(bench_flags.fault_command(asked, row))[1:])
    assert named.command == "find-fault"
    assert list(model_flags.conflicts(named)) == []
    asked.precision = "fp16"
    if asked.batch_size:
        asked.batch_size = [[8]]
    its_own = {"command", "handler", "usage_error", "imagenet", "save"}
    shared = vars(asked).keys() & vars(named).keys() - its_own
    assert {k: getattr(named, k) for k in shared} == {k: getattr(asked, k) for k in shared}
    assert named.rules == row["rules"]


@pytest.mark.gpu
def test_the_suggested_command_fails_where_bench_did(run, monkeypatch):
    """The squares overflow FP16 only when 900 of them are added, at the top of the range."""
    Path("summing_model.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x.square().sum(1, keepdim=True) + x\n"
    )
    torch.save(20 + torch.rand(2, 16), "x.pt")
    flags = "--model summing_model:Model --inputs x.pt --range x=1x8,2x16,4x900"
    status, text = run(f"bench {flags} --backend tensorrt")
    assert status == 1
    assert "holds at 8 to" in text
    # Let the overflow past the exporter, so that it is the engine that fails.
    monkeypatch.setattr("trtkit.export.range_check.RangeCheck.assert_right", lambda *_: None)
    assert run(f"bench {flags} --backend tensorrt --json r.json")[0] == 1
    reason = json.loads(Path("r.json").read_text())["rows"][1]["reason"]
    _, text = run(reason.partition("run: nbhelpers ")[2])
    assert "across its ranges: DIFFERS" in text
    assert "max (4x900)" in text


def test_export_saves_a_cpu_folder_with_the_tasks_shapes_and_own_labels(run, tuned):
    torch.save(tuned.state_dict(), "w.pt")
    Path("names.txt").write_text("cat\ndog\neel\n")
    own = "--weights w.pt --num-classes 3 --labels names.txt"
    status, text = run(f"export {TINY} {own} --save out")
    assert status == 0, text
    assert text.index("Inputs: x (1 to 32, 3, 32, 32)") < text.index("Writing it as ONNX")
    manifest = json.loads(Path("out/saved.json").read_text())
    assert manifest["run"]["kind"] == "onnxruntime"
    assert manifest["row"]["status"] == "not timed"
    assert manifest["task"]["labels"] == ["cat", "dog", "eel"]
    status, text = run("verify out")
    assert status == 0, text


def test_export_needs_somewhere_to_write(run):
    with pytest.raises(SystemExit) as stopped:
        run(f"export {TINY}")
    assert stopped.value.code == 2


@pytest.mark.builder
def test_a_tensorrt_folder_is_verified_on_a_cpu(run):
    status, text = run(f"build {TINY} --no-pretrained --save out")
    assert status == 0, text
    status, text = run("verify out --device cpu")
    assert status == 0, text


def test_a_wrong_file_is_written_only_with_no_check(run, dense_onnx):
    path, weight = dense_onnx()
    x = torch.randn(4, 16)
    torch.save(x, "x.pt")
    torch.save(x @ weight.T, "wrong.pt")
    line = f"export {path} --inputs x.pt --reference wrong.pt --out m.onnx --save out"
    assert run(line)[0] == 1
    assert not Path("m.onnx").exists()
    assert not Path("out").exists()
    assert run(f"{line} --no-check")[0] == 0
    assert Path("m.onnx").exists()
    status, text = run("verify out")
    assert status == 1
    assert "--no-check" in text


def test_a_file_that_cannot_be_checked_is_refused_with_the_flag_that_allows_it(run, vendor_onnx):
    line = f"export {vendor_onnx} --out m.onnx"
    status, text = run(line)
    assert status == 1
    assert "--no-check" in text
    assert run(f"{line} --no-check")[0] == 0


def test_an_fp16_overflow_is_refused_with_no_gpu(run):
    Path("squaring_model.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x / x.square().sum(1, keepdim=True).sqrt()\n"
    )
    torch.save(300 + torch.randn(2, 16), "x.pt")
    status, _ = run(
        "export --model squaring_model:Model --inputs x.pt --precision fp16 --out h.onnx"
    )
    assert status == 1
    assert not Path("h.onnx").exists()


@pytest.mark.builder
def test_a_plan_never_replaces_the_users_json_file(run, dense_onnx):
    path, _ = dense_onnx(batch=2)
    Path("settings.json").write_text('{"mine": true}')
    assert run(f"build {path} --out settings")[0] == 1
    assert json.loads(Path("settings.json").read_text()) == {"mine": True}


@pytest.mark.gpu
def test_a_bare_fp32_plan_is_right_without_the_workaround_or_is_refused(run):
    """On a GPU whose FP32 kernels overlap, ResNet-50 is wrong in most calls."""
    line = "build --model resnet50.a1_in1k --batch-size 32"
    status, text = run(f"{line} --out m.plan")
    if status == 1:
        assert "its kernels overlap. Use --save" in text
        assert not Path("m.plan").exists()
        status, text = run(f"{line} --save out")
        assert status == 0, text
        return
    resnet = load_classifier("resnet50.a1_in1k")
    x = resnet.photo_batch(32).cuda()
    expected = resnet.model.cuda()(x)
    runner = TrtRunner(Plan.load("m.plan"))
    runner.serialize_kernels = False
    for _ in range(25):
        assert compare(runner(x), expected)


@pytest.mark.gpu
def test_build_checks_the_engine_with_every_axis_at_its_maximum(run):
    flags = "--model torch.nn:Tanh --input-shape 16 --range input=1x4,1x16,64x256"
    status, text = run(f"build {flags} --precision fp16 --out m.plan")
    assert status == 0, text
    assert "max (64x256)" in text
