"""`model_folder` gives all that a model's own library reads, and one form of its weights."""

import pytest
from huggingface_hub.utils import filter_repo_objects

from nbhelpers import DETR, model_folder


def test_minilm_keeps_its_own_length_limit():
    sentence_transformers = pytest.importorskip("sentence_transformers")
    folder = model_folder("sentence-transformers/all-MiniLM-L6-v2")
    model = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
    assert model.max_seq_length == 256


def test_a_course_model_in_the_cache_needs_no_network(monkeypatch):
    folder = model_folder(DETR)
    monkeypatch.delattr("trtkit.hub._snapshot")
    assert model_folder(DETR) == folder


@pytest.mark.parametrize("name", [DETR, "google/vit-base-patch16-224"])
def test_an_image_model_comes_with_its_processor(name):
    assert (model_folder(name) / "preprocessor_config.json").is_file()


@pytest.mark.parametrize(
    ("wanted", "unwanted"),
    [
        (
            ["config.json", "model.safetensors", "spiece.model", "1_Pooling/config.json"],
            ["pytorch_model.bin", "tf_model.h5", "onnx/model.onnx", "onnx/config.json", "code.py"],
        ),
        (["config.json", "pytorch_model.bin", "vocab.txt"], ["flax_model.msgpack"]),
        (
            ["model.safetensors", "2_Dense/config.json", "2_Dense/pytorch_model.bin"],
            ["pytorch_model.bin"],
        ),
        (["model.safetensors.index.json", "model-00001-of-00002.safetensors"], ["model.onnx"]),
    ],
)
def test_another_model_gets_each_weight_once(tmp_path, monkeypatch, wanted, unwanted):
    def snapshot_download(name, *, allow_patterns, ignore_patterns, **options):
        for file in filter_repo_objects(
            wanted + unwanted, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).touch()
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    folder = model_folder("someone/a-model")
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")}
    assert files == set(wanted)
