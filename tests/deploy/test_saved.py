"""A saved folder stands alone, is what was timed, and says what it was checked against."""

import hashlib
import json
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import onnx
import pytest
import torch
from awkward_models import Does
from torch import nn

from nbhelpers import Metric, benchmark, compare
from nbhelpers.course.cli import main
from trtkit.deploy import save
from trtkit.deploy.manifest import checksum
from trtkit.runtime import engine

QUICK = {"device": "cpu", "repetitions": 3, "seconds": 0.01, "backends": []}
STORED = Path(__file__).parents[1] / "stored"


def load(folder):
    return runpy.run_path(str(folder / "run.py"), run_name="__main__")["model"]


def manifest_of(folder):
    return json.loads((folder / "saved.json").read_text())


@pytest.fixture
def last_wins(monkeypatch):
    """Offer only the last variant for saving, since a test must not depend on speed."""
    choose = save._fastest_as_saved

    def choose_last(request, candidates, scratch):
        return choose(request, candidates[-1:], scratch)

    monkeypatch.setattr(save, "_fastest_as_saved", choose_last)


@pytest.mark.parametrize(
    ("backend", "device"),
    [("eager", "cpu"), ("onnxruntime", "cpu")]
    + [
        pytest.param(backend, "cuda", marks=pytest.mark.gpu)
        for backend in ("torch.compile", "torch-tensorrt", "tensorrt", "onnxruntime-tensorrt")
    ],
)
def test_it_runs_by_itself_by_name_and_refuses_misfits(
    scorer, tmp_path, last_wins, backend, device
):
    model, inputs, shapes = scorer
    folder, options = tmp_path / "out", QUICK | {"backends": [backend], "device": device}
    turned = dict(reversed(inputs(2, 6).items()))
    row = benchmark(model, turned, shapes=shapes, save=folder, **options).rows[-1]
    assert row.get("saved"), row
    facts = manifest_of(folder)
    assert facts["run"]["cuda_graph"] == row["cuda_graph"] == (device == "cuda")
    assert [(x["name"], x["max"]) for x in facts["inputs"]] == [(n, [4, 12]) for n in shapes]
    assert "torch==" in (folder / "requirements.txt").read_text()
    assert "Not checked" in (folder / "report.md").read_text()

    run, other = load(folder), inputs(3, 9)
    assert compare(run.named(**dict(reversed(other.items()))), model(**other))
    assert compare(run(*(x.numpy() for x in other.values())), model(**other))
    for args, kwargs, said in [
        (reversed(other.values()), {}, "must be torch.int64"),
        ((), {"ids": other["tokens"], "weights": other["weights"]}, "takes the inputs"),
        (inputs(5, 9).values(), {}, r"has shape \(5, 9\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=said):
            run(*args, **kwargs)
    assert main(["verify", str(folder)]) == 0


def test_it_runs_where_the_package_cannot_be_imported(masked):
    script = "import runpy, sys; sys.modules['nbhelpers'] = sys.modules['trtkit'] = None\n"
    script += "runpy.run_path('run.py', run_name='__main__')"
    said = subprocess.check_output([sys.executable, "-c", script], cwd=masked, text=True)
    assert "gives the expected output" in said
    assert (masked / "_trtkit/runtime/engine.py").read_bytes() == Path(engine.__file__).read_bytes()


def test_a_compiled_model_with_no_cuda_graph_is_saved(tmp_path, last_wins, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # no C++ build
    options, x = QUICK | {"backends": ["torch.compile"]}, torch.randn(2, 8)
    row = benchmark(nn.Tanh(), x, save=tmp_path / "out", **options).rows[-1]
    assert row.get("saved"), row
    assert compare(load(tmp_path / "out")(x), x.tanh())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out: out[0].__setitem__((400, slice(1, None)), 0),
        lambda out: out[0][:, 1:].mul_(-1),
        lambda out: out[1].__setitem__(7, 99),
    ],
    ids=["one row", "beside a mask", "an integer"],
)
def test_its_check_is_as_strict_as_compare(masked, tmp_path, spoil, capsys):
    folder = shutil.copytree(masked, tmp_path / "out")
    example = torch.load(folder / "example.pt")
    case = example["others"][-1]
    spoil(case["outputs"])
    torch.save(example, folder / "example.pt")
    manifest = manifest_of(folder)
    manifest["checksums"]["example.pt"] = checksum(folder / "example.pt")
    (folder / "saved.json").write_text(json.dumps(manifest))
    with pytest.raises(AssertionError, match=f"has changed on {case['name']}"):
        load(folder)
    assert main(["verify", str(folder)]) == 1
    assert f"{case['name']}: DIFFERS" in capsys.readouterr().out


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    class Masked(nn.Module):
        def forward(self, x):
            return x.masked_fill(torch.arange(16) == 0, -torch.inf), x.argmax(1)

    folder, seeded = tmp_path_factory.mktemp("masked"), torch.Generator().manual_seed(0)
    benchmark(Masked(), torch.randn(4096, 16, generator=seeded), save=folder, **QUICK)
    return folder


def test_verify_says_what_a_folder_lacks(masked, tmp_path, capsys):
    folder = shutil.copytree(masked, tmp_path / "out")
    (folder / "model.pt2").unlink()
    assert main(["verify", str(folder)]) == 1
    assert main(["verify", str(tmp_path)]) == 1
    said = capsys.readouterr().err
    assert "lacks model.pt2" in said
    assert "no saved.json" in said


def test_a_file_that_is_its_own_reference_is_unchecked_until_it_has_another(
    dense_onnx, tmp_path, capsys
):
    (path, weight), x, folder = dense_onnx(), torch.randn(2, 16), tmp_path / "out"
    for reference, unchecked in [(None, True), (lambda x: x @ weight, False)]:
        benchmark(path, x, reference=reference, save=folder, **QUICK)
        assert main(["verify", str(folder)]) == 0
        said = capsys.readouterr().out
        assert ("UNCHECKED" in said) == unchecked
        assert ("agrees" in said) != unchecked
        assert ("UNCHECKED" in str(manifest_of(folder)["caveats"])) == unchecked
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert manifest_of(folder)["source"]["sha256"] == digest
    assert digest in (folder / "report.md").read_text()


def test_a_boolean_output_stays_boolean(tmp_path):
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[8] x) => (bool[8] keep) '
    onnx.save(onnx.parser.parse_model(text + "{y = Neg(x) keep = Less(y, x)}"), tmp_path / "m.onnx")
    x = torch.randn(8)
    benchmark(tmp_path / "m.onnx", x, save=tmp_path / "out", **QUICK)
    (keep,) = load(tmp_path / "out")(x)
    assert torch.equal(~keep, x <= 0)


def test_only_answers_that_a_metric_excused_replace_the_references(tmp_path, last_wins):
    model = Does(lambda _, x, y: x * x.square().mean(-1, keepdim=True).rsqrt())
    loud, quiet, folder = 300 + torch.randn(4, 64), torch.randn(4, 64), tmp_path / "out"
    options = QUICK | {
        "backends": ["eager:fp16"],
        "score": Metric("f1", lambda fn, x: 90.0, limit=1),
    }
    row = benchmark(model, quiet, check_inputs=[loud], save=folder, **options).rows[-1]
    assert row["status"] == "wrong"  # FP16 gives zeros for it
    assert not folder.exists()

    benchmark(model, quiet, check_inputs=[quiet * 0 + 1], tolerance=1e-6, save=folder, **options)
    example = torch.load(folder / "example.pt")
    assert example["outputs"][0].dtype == torch.float16
    assert example["others"][-1]["outputs"][0].dtype == torch.float32
    assert main(["verify", str(folder)]) == 0


def test_sizes_that_the_model_cannot_take_are_listed_and_refused(tmp_path):
    def skip_connection(_, x, y):
        return x + nn.functional.interpolate(nn.functional.avg_pool2d(x, 4), scale_factor=4.0)

    shapes = {"x": ((1, 1, 32, 32), (1, 1, 64, 64), (1, 1, 128, 128))}
    model, folder = Does(skip_connection), tmp_path / "out"
    benchmark(model, torch.randn(1, 1, 64, 64), shapes=shapes, save=folder, **QUICK)
    assert manifest_of(folder)["inputs"][0]["multiple_of"] == [1, 1, 4, 4]
    assert "multiples of" in (folder / "report.md").read_text()
    sides = [case["inputs"][0].shape[2:] for case in torch.load(folder / "example.pt")["others"]]
    assert any(height != width for height, width in sides)
    run, x = load(folder), torch.randn(1, 1, 36, 52)
    assert compare(run(x), model(x))
    with pytest.raises(ValueError, match=r"'x' has shape \(1, 1, 50, 50\).*multiple of 4"):
        run(torch.randn(1, 1, 50, 50))


@pytest.mark.parametrize("order", [1, -1], ids=["PyTorch first", "ONNX first"])
def test_a_second_version_is_called_as_the_first_was(dense_onnx, tmp_path, order):
    (path, weight), x, folder = dense_onnx(), torch.randn(2, 16), tmp_path / "out"
    first, second = [(Does(lambda _, x, y: x.tanh()), x.tanh()), (path, x @ weight)][::order]
    benchmark(first[0], x, save=folder, **QUICK)
    before = load(folder)
    benchmark(second[0], x, save=folder, **QUICK)
    after = load(folder)
    assert type(after(x)) is type(before(x)) is (torch.Tensor if order == 1 else list)
    assert compare(after.named(x=x), dict.fromkeys(before.named(x=x), second[1]))


def test_outputs_keep_their_places_and_a_new_one_comes_last(tmp_path):
    def returning(*names):
        steps = {"logits": torch.neg, "probs": torch.sigmoid, "more": torch.tanh}
        return Does(lambda _, x, y: {name: steps[name](x) for name in names})

    x, folder = torch.randn(4, 4), tmp_path / "out"
    for model in (returning("logits", "probs"), returning("probs", "more", "logits")):
        assert benchmark(model, x, save=folder, **QUICK).rows[0]["saved"]
    assert compare(load(folder)(x), (-x, x.sigmoid(), x.tanh()))
    assert compare(load(folder).named(x), model(x))
    assert main(["verify", str(folder)]) == 0


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("")])
def test_verify_fails_where_run_py_would(masked, tmp_path, damage):
    damage(shutil.copytree(masked, tmp_path / "out") / "_trtkit/measure/compare.py")
    assert main(["verify", str(tmp_path / "out")]) == 1


def test_a_damaged_model_file_fails_verify_and_run_py(masked, tmp_path, capsys):
    folder = shutil.copytree(masked, tmp_path / "out")
    with (folder / "model.pt2").open("ab") as file:
        file.write(b"\0")
    assert main(["verify", str(folder)]) == 1
    assert "model.pt2 is damaged" in capsys.readouterr().err
    with pytest.raises(ValueError, match="is damaged"):
        load(folder)


def test_a_metric_gets_a_saved_files_one_output_as_a_tensor(dense_onnx, tmp_path):
    score = Metric("f1", lambda fn, x: 90.0 + fn(x).ndim, limit=1)
    (path, _), x = dense_onnx(), torch.ones(2, 16)
    (row,) = benchmark(path, x, score=score, save=tmp_path / "out", **QUICK).rows
    assert row.get("saved"), row


def test_a_folder_of_the_first_release_runs_and_is_saved_over(tmp_path, capsys):
    folder = shutil.copytree(STORED / "saved", tmp_path / "old")
    script = (folder / "run.py").read_bytes()
    assert main(["verify", str(folder)]) == 0
    assert "UNCHECKED" in capsys.readouterr().out
    for _ in range(2):
        benchmark(nn.Tanh(), torch.randn(2, 8), save=folder, **QUICK)
    (answer,) = load(folder)(torch.ones(2, 8))  # a list, as it was
    assert compare(answer, torch.ones(2, 8).tanh())
    assert (folder / "run.py.old").read_bytes() == script
    assert not (folder / "model.onnx").exists()


def test_a_folder_of_the_second_release_keeps_its_positions_when_saved_over(scorer, tmp_path):
    """That release took positions from the order of a dict, which here was not `forward`'s."""
    folder = shutil.copytree(STORED / "saved_with_ranges", tmp_path / "old")
    model, inputs, shapes = scorer
    tokens, weights = inputs(3, 9).values()
    assert main(["verify", str(folder)]) == 0
    assert [x.shape for x in load(folder)(weights, tokens)] == [(3, 4), (3, 9, 16)]
    (row,) = benchmark(model, inputs(2, 6), shapes=shapes, save=folder, **QUICK).rows
    assert row["saved"], row
    run = load(folder)
    for answer in (run(weights, tokens), run(weights, tokens), run(tokens=tokens, weights=weights)):
        assert isinstance(answer, list)
        assert compare(answer, model(tokens, weights))
    assert main(["verify", str(folder)]) == 0
