"""`build --save`, and the two ways into the runtime, `TrtRunner` and run.py, tested alike."""

import json
import os
import runpy
import shlex
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest
import torch
from awkward_models import RIGHT

from nbhelpers import TrtRunner, compare, export_onnx
from nbhelpers.course.cli import main
from trtkit import machine
from trtkit.deploy.folder import rehash_plan
from trtkit.measure.tensors import tensors_in
from trtkit.runtime.plan import Plan

# The axes are named apart, so that only the engine knows that the two batches must be equal.
GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
g (float[a, 16] x, int64[b, 16] ids) => (float[a, 32] y, bool[a, 16] keep, int64[b, 16] twice) {
    floats = Cast<to = 1>(ids)
    y = Concat<axis = 1>(x, floats)
    negative = Neg(x)
    keep = Greater(x, negative)
    twice = Add(ids, ids)
}
"""
RANGES = "--range x=1x16,4x16,24x16 --range ids=1x16,4x16,24x16"


def inputs(batch):
    return torch.randn(batch, 16), torch.randint(9, (batch, 16))


def expected(x, ids):
    return torch.cat([x, ids.float()], 1), x > 0, ids + ids


def open_as(runtime, folder):
    if runtime == "TrtRunner":
        return TrtRunner(folder / "model.plan", cuda_graph=True)
    return runpy.run_path(str(folder / "run.py"))["model"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("engine")
    onnx.save(onnx.parser.parse_model(GRAPH), root / "m.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBHELPERS_CACHE", str(root / "cache"))
        assert main(["build", f"{root}/m.onnx", *RANGES.split(), "--save", f"{root}/out"]) == 0
    return root / "out"


@pytest.fixture(params=["TrtRunner", "run.py"])
def runtime(request):
    return request.param


@pytest.mark.builder
def test_a_folder_describes_its_engine_without_running_it(folder):
    facts = json.loads((folder / "saved.json").read_text())
    assert [(x["name"], x["dtype"], x["shape"]) for x in facts["outputs"]] == [
        ("y", "float32", [4, 32]),
        ("keep", "bool", [4, 16]),
        ("twice", "int64", [4, 16]),
    ]
    assert facts["run"]["rebuild"].endswith(RANGES)
    assert facts["run"]["check_on_load"] == (machine.gpu() is None)
    assert "UNCHECKED" in str(facts["caveats"])
    assert Plan.load(folder / "model.plan").metadata["shapes"]["ids"][2] == [24, 16]


@pytest.mark.builder
def test_its_onnx_file_runs_on_the_cpu_and_says_so(folder, capsys):
    assert main(["verify", str(folder), "--device", "cpu"]) == 0
    assert "The GPU engine is NOT being run" in capsys.readouterr().out


@pytest.mark.gpu
def test_any_batch_and_layout_gives_new_tensors_of_the_right_types(folder, runtime):
    model, calls = open_as(runtime, folder), [inputs(batch) for batch in (4, 1, 24, 4, 1)]
    answers = [model(*call) for call in calls]  # none may be overwritten by a later one
    for call, answer in zip(calls, answers, strict=True):
        assert [x.dtype for x in answer] == [torch.float32, torch.bool, torch.int64]
        assert compare(answer, expected(*call))
    x, ids = inputs(4)
    shifted = torch.cat([x.new_zeros(1), x.flatten()]).cuda()[1:].view(4, 16)
    for form in (x.numpy(), x.double(), x.cuda().T.contiguous().T, shifted):
        assert compare(model(ids=ids.int(), x=form), expected(x, ids))


@pytest.mark.gpu
def test_what_does_not_fit_is_an_error_and_spoils_no_later_call(folder, runtime):
    model, (x, ids) = open_as(runtime, folder), inputs(4)
    for call, said in [
        (inputs(25), "'x' has shape"),
        ((x, ids.float()), "must be torch.int64"),
        ((x,), "takes the inputs"),
        ((x, ids[:3]), "do not fit"),
    ]:
        with pytest.raises((TypeError, ValueError), match=said):
            model(*call)
        assert compare(model(x, ids), expected(x, ids))


@pytest.mark.gpu
def test_calls_from_threads_and_streams_stay_apart(folder, runtime):
    model = open_as(runtime, folder)
    model(*inputs(4))

    def work(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [x.cpu() for x in model(*call)]

    calls = [inputs(4) for _ in range(60)]
    with ThreadPoolExecutor(3) as pool:
        assert compare(list(pool.map(work, calls)), [expected(*call) for call in calls])


@pytest.mark.gpu
def test_an_engine_with_a_branch_takes_both_ways(tmp_path, runtime):
    model, first, _, second = RIGHT["torch.cond"]()
    export_onnx(model, first, tmp_path / "m.onnx")
    assert main(["build", f"{tmp_path}/m.onnx", "--save", f"{tmp_path}/out"]) == 0
    run = open_as(runtime, tmp_path / "out")
    for call in (first, second, first):
        assert compare(tensors_in(run(*call)), tensors_in(model(*call)))


@pytest.mark.gpu
def test_a_folder_is_rebuilt_by_its_own_command(dense_onnx, tmp_path, monkeypatch, capsys):
    assert main(["build", str(dense_onnx(batch=4)[0]), "--save", f"{tmp_path}/out"]) == 0
    monkeypatch.chdir(tmp_path / "out")
    Path("model.plan").write_bytes(b"for another GPU")
    rehash_plan(Path())
    rebuild = json.loads(Path("saved.json").read_text())["run"]["rebuild"]
    assert main(["verify", "."]) == 1
    assert rebuild in capsys.readouterr().err
    assert main(shlex.split(rebuild)[1:]) == 0
    assert main(["verify", "."]) == 0


@pytest.mark.gpu
def test_a_folder_built_with_the_gpu_hidden_is_verified_with_it(tmp_path, monkeypatch, capsys):
    pytest.importorskip("tensorrt_rtx")
    folder, flags = tmp_path / "out", "--model test_resnet --no-pretrained --image-size 32"
    command = f"-m nbhelpers build {flags} --batch-range 1,2,4 --precision fp16 --save".split()
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, *command, folder], env=hidden, check=True)
    facts = json.loads((folder / "saved.json").read_text())
    assert facts["gpu"] is None
    assert "has not run yet" in facts["caveats"][0]
    monkeypatch.chdir(folder)
    status = main(["verify", "."])
    if status and "RTX" not in machine.gpu().name:  # such a plan is promised only to RTX GPUs
        assert "is for another TensorRT or GPU" in capsys.readouterr().err
        warnings.warn("This GPU refused the portable plan, so it was rebuilt.", stacklevel=1)
        assert main(shlex.split(facts["run"]["rebuild"])[1:]) == 0
        status = main(["verify", "."])
    assert status == 0
    subprocess.run([sys.executable, "run.py"], check=True)
