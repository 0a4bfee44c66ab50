import re

import pytest
from packaging.requirements import Requirement

from nbhelpers import build_engine
from nbhelpers.course.cli import main
from nbhelpers.course.doctor import diagnose
from trtkit import hub
from trtkit.paths import DOCS, NOTEBOOKS

PINNED = {
    "torch": "2.11.0",
    "tensorrt-rtx": "1.4.0.76",
    "torch-tensorrt-rtx": "2.11.0",
    "nemo-toolkit": "3.0.0",
}
HEALTHY = {"system": "Linux", "gpu": "RTX", "compute_capability": "8.9", "driver_cuda": "13.0"}
NO_GPU = {"gpu": None, "compute_capability": None}


@pytest.mark.parametrize(
    ("facts", "versions", "cause", "fix"),
    [
        (NO_GPU | {"driver_cuda": None}, {}, "No NVIDIA driver", "ubuntu-drivers"),
        (NO_GPU | {"driver_cuda": "12.4"}, {}, "needs CUDA 13", "ubuntu-drivers"),
        (NO_GPU, {}, "PyTorch sees no GPU", "TENSORRT=rtx"),
        ({}, {"tensorrt-rtx": None}, "TensorRT is not installed", "TENSORRT=rtx"),
        ({}, {"torch": "2.14.1"}, "but torch is 2.14.1", "TENSORRT=rtx"),
        ({}, {"tensorrt-rtx": "1.6.1"}, "needs tensorrt-rtx 1.4", "TENSORRT=rtx"),
        ({"compute_capability": "9.0"}, {"tensorrt-rtx": "1.7.1"}, "Hopper", "TENSORRT=standard"),
        ({"compute_capability": "7.5"}, {}, "Turing", "TENSORRT=standard"),
        ({}, {"nemo-toolkit": None}, "NeMo", "make"),
    ],
)
def test_each_fault_has_its_cause_and_one_fix(facts, versions, cause, fix):
    needed = Requirement("torch>=2.11,<2.12")
    assert diagnose(HEALTHY | {"versions": PINNED}, needed) == []
    installed = {name: version for name, version in (PINNED | versions).items() if version}
    ((said, command),) = diagnose(HEALTHY | facts | {"versions": installed}, needed)
    assert cause in said
    assert fix in command


@pytest.mark.builder
def test_doctor_builds_an_engine(capsys):
    main(["doctor"])
    assert "Build a tiny engine: ok" in capsys.readouterr().out


@pytest.mark.builder
def test_the_cache_is_listed_and_cleared(dense_onnx, capsys):
    build_engine(dense_onnx(batch=2)[0])
    for flags, said in [([], "dense.onnx: fp32"), (["--clear"], "Deleted 1"), ([], "0 plans")]:
        assert main(["cache", *flags]) == 0
        assert said in capsys.readouterr().out


def test_init_never_overwrites(tmp_path):
    (tmp_path / "00_measuring.ipynb").write_text("my edits")
    assert main(["init", str(tmp_path)]) == 0
    assert (tmp_path / "00_measuring.ipynb").read_text() == "my edits"
    assert (tmp_path / "01_resnet50_torch_tensorrt.ipynb").stat().st_size > 1000


def test_init_mends_a_cut_file_and_its_links_lead_somewhere(tmp_path, capsys):
    course = tmp_path / "my course"
    main(["init", str(course)])
    whole = (course / "index.ipynb").read_bytes()
    (course / "index.ipynb").write_bytes(whole[:100])
    assert main(["init", str(course)]) == 0
    assert (course / "index.ipynb").read_bytes() == whole
    assert f"cd '{course}' &&" in capsys.readouterr().out
    for root in (course, NOTEBOOKS, DOCS):
        for page in (*root.rglob("*.ipynb"), *root.rglob("*.md")):
            for link in re.findall(r"\]\(([\w./]+\.(?:md|ipynb|png))", page.read_text()):
                assert (page.parent / link).exists(), (page, link)


def test_fetch_makes_a_folder_that_works_offline_and_names_what_it_lacks(
    tmp_path, monkeypatch, capsys
):
    name = "timm/resnet18.a1_in1k"
    hub.model_folder(name)
    monkeypatch.setattr(
        hub, "COURSE_MODELS", {name: hub.COURSE_MODELS[name], "a/b": (None, ("c",))}
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert main(["fetch", str(tmp_path)]) == 1
    assert "MISSING  a/b" in capsys.readouterr().out
    monkeypatch.setenv("NBHELPERS_MODELS", str(tmp_path))
    assert (hub.model_folder(name) / "model.safetensors").resolve().is_relative_to(tmp_path)
    weights = tmp_path / name / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1])
    main(["fetch", str(tmp_path)])
    assert weights.read_bytes() == whole
