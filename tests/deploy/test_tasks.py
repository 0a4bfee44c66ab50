"""A task's folder answers raw input as the model's own library does, or is not saved."""

import json
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from task_models import MAX_LENGTH, WORDS, tiny_bert, tiny_embedder, tiny_text_classifier

from nbhelpers import NbhelpersError, compare
from nbhelpers.vision import PHOTOS
from trtkit.deploy.tasks.image_transforms import make_transform
from trtkit.models.hugging_face import load_hugging_face
from trtkit.models.tasks import image_task, read_labels

LONG = " ".join(WORDS * 9)
TEXTS = ["the cat sleeps", LONG, "", "A Dog RUNS on the roof", "engine"]
PAIRS = [("how many people", "the cat sleeps"), (LONG, LONG[40:]), ("dog", LONG), (LONG, "cat")]


def load(folder):
    return runpy.run_path(str(folder / "run.py"))["model"]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_answers(answers, expected):
    assert [answer["label"] for answer in answers] == [answer["label"] for answer in expected]
    scores = [answer["score"] for answer in answers]
    assert scores == pytest.approx([answer["score"] for answer in expected], abs=1e-4)


def test_embeddings_are_those_of_encode_in_the_order_given(task_folder):
    source, folder = task_folder("embedder")
    texts = TEXTS * 130  # more than one chunk
    vectors = load(folder).predict(texts)
    assert vectors.dtype == np.float32
    expected = SentenceTransformer(str(source), device="cpu").encode(texts)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert load(folder).predict([]).shape == (0, 16)


def test_token_type_ids_may_be_left_out_of_an_embedders_call(task_folder):
    model = load(task_folder("embedder")[1])
    ids = torch.randint(5, 30, (2, 8))
    mask = torch.ones_like(ids)
    assert compare(model(ids, mask), model(ids, mask, torch.zeros_like(ids)))


def test_a_reranker_scores_pairs_as_its_cross_encoder_does(task_folder):
    source, folder = task_folder("reranker")
    scores = [answer["score"] for answer in load(folder).predict(PAIRS)]
    expected = CrossEncoder(str(source), device="cpu").predict(PAIRS)
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_a_text_classifier_labels_as_the_pipeline_does(task_folder):
    source, folder = task_folder("text_classifier")
    classify = transformers.pipeline("text-classification", str(source), device="cpu")
    assert_same_answers(load(folder).predict(TEXTS), classify(TEXTS, truncation=True))


def test_an_image_classifier_takes_paths_bytes_and_images(task_folder):
    source, folder = task_folder("image_classifier")
    classify = transformers.pipeline("image-classification", str(source), device="cpu")
    expected = [classify(Image.open(path))[0] for path in PHOTOS]
    images = [PHOTOS[0], str(PHOTOS[1]), PHOTOS[2].read_bytes(), Image.open(PHOTOS[3])]
    assert_same_answers(load(folder).predict(images), expected)


def test_processes_decode_as_threads_do(task_folder):
    pipeline = load(task_folder("image_classifier")[1]).pipeline
    items = [PHOTOS[0], b"no image", PHOTOS[2]]
    (samples,) = pipeline.preprocess_in_processes(items)
    for sample, expected in zip(samples, pipeline.preprocess(items), strict=True):
        assert sample.error == expected.error
        assert sample.error or torch.equal(sample.data, expected.data)


@pytest.mark.parametrize(
    ("kind", "items", "said"),
    [
        ("embedder", "one text", "takes a list"),
        ("embedder", [("a", "b")], "not pairs"),
        ("embedder", [3], "not int"),
        ("embedder", ["\ud800"], "not valid Unicode"),
        ("embedder", ["a" * 1_000_001], "The limit is 1,000,000"),
        ("reranker", ["alone"], "text_pair"),
        ("image_classifier", [np.zeros((8, 8, 3))], "not ndarray"),
    ],
)
def test_an_item_of_the_wrong_kind_is_refused(task_folder, kind, items, said):
    with pytest.raises(ValueError, match=said):
        load(task_folder(kind)[1]).predict(items)


def test_a_task_runs_where_the_packages_cannot_be_imported(task_folder):
    script = (
        "import sys; sys.modules.update(nbhelpers=None, trtkit=None, transformers=None)\n"
        "from run import model; print(model.predict(['a cat']).shape)"
    )
    folder = task_folder("embedder")[1]
    said = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True)
    assert said.strip() == "(1, 16)"


def test_every_setting_of_an_embedder_is_obeyed(run, tmp_path):
    options = {"prompts": {"q": "query : "}, "default_prompt_name": "q", "truncate_dim": 8}
    source = tiny_embedder(tmp_path / "model", lower=False, include_prompt=False, **options)
    edit(source / "sentence_bert_config.json", do_lower_case=True, max_seq_length=12)
    edit(source / "tokenizer_config.json", truncation_side="left")
    edit(source / "config.json", architectures=["BertForMaskedLM"])
    status, said = run("export --model ./model --save out")
    assert status == 0, said
    expected = SentenceTransformer(str(source), device="cpu").encode(TEXTS)
    assert expected.shape == (len(TEXTS), 8)
    np.testing.assert_allclose(load(tmp_path / "out").predict(TEXTS), expected, atol=1e-5)


def test_a_folder_that_would_differ_from_its_library_is_not_saved(run, tmp_path):
    source = tiny_text_classifier(tmp_path / "model")
    edit(source / "tokenizer_config.json", split_special_tokens=True)  # not in a tokenizer.json
    status, said = run("export --model ./model --save out")
    assert status == 1
    assert "differs from Transformers' pipeline, most on a special token's name" in said
    assert not (tmp_path / "out").exists()


def test_verify_replays_the_probes(task_folder, run, tmp_path):
    folder = shutil.copytree(task_folder("embedder")[1], tmp_path / "out")
    assert "probes agree with SentenceTransformer.encode" in run("verify out")[1]
    edit(folder / "tokenizer.json", normalizer=None)
    status, said = run("verify out")
    assert status == 1
    assert "the answer differs from SentenceTransformer.encode" in said


def test_another_models_tokenizer_in_the_folder_stops_a_save(task_folder, run, tmp_path):
    (tmp_path / "out").mkdir()
    other = tiny_bert(tmp_path / "other", words=WORDS[::-1])
    shutil.copy(other / "tokenizer.json", tmp_path / "out")
    status, said = run(f"export --model {task_folder('text_classifier')[0]} --save out")
    assert status == 1
    assert "is not this model's tokenizer" in said


def test_a_folder_of_one_short_length_refuses_what_its_library_would_not_cut(run, tmp_path):
    source = tiny_text_classifier(tmp_path / "model")
    edit(source / "tokenizer_config.json", model_max_length=80)
    status, said = run("bench --model ./model --onnx --device cpu --repetitions 2 --save out")
    assert status == 0, said
    model = load(tmp_path / "out")
    assert model.predict(TEXTS[:1])[0]["label"]
    with pytest.raises(ValueError, match="Text 2 is longer than this folder's 64 tokens"):
        model.predict(TEXTS)


def test_missing_weights_and_sparse_encoders_are_refused_by_name(tmp_path):
    source = tiny_text_classifier(tmp_path / "headless")
    weights = load_file(source / "model.safetensors")
    body = {name: x.clone() for name, x in weights.items() if not name.startswith("classifier")}
    save_file(body, source / "model.safetensors", {"format": "pt"})
    with pytest.raises(NbhelpersError, match=r"lacks 2 of its weights.*classifier"):
        load_hugging_face(str(source))

    sparse = SparseEncoder(str(tiny_bert(tmp_path / "base", "BertForMaskedLM")), device="cpu")
    sparse.save(str(tmp_path / "sparse"), create_model_card=False)
    with pytest.raises(NbhelpersError, match="is a SparseEncoder"):
        load_hugging_face(str(tmp_path / "sparse"))


def test_a_range_sets_where_texts_are_cut_but_never_past_the_models_limit(task_folder):
    source = str(task_folder("text_classifier")[0])
    assert load_hugging_face(source, max_length=16).task.max_length == 16
    assert load_hugging_face(source, max_length=64).task.max_length == MAX_LENGTH


def test_a_timm_model_with_its_own_head_gets_its_labels(run, tmp_path):
    trained = timm.create_model("test_vit", num_classes=3).eval()
    torch.nn.init.normal_(trained.head.weight)
    torch.save(trained.state_dict(), tmp_path / "tuned.pt")
    labels = ["cat", "dog", "café"]
    (tmp_path / "labels.txt").write_text("\r\n".join(labels) + "\r\n", encoding="utf-8-sig")
    flags = "--model test_vit --weights tuned.pt --num-classes 3 --labels labels.txt"
    status, said = run(f"export {flags} --save out")
    assert status == 0, said

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(trained))
    pixels = torch.stack([transform(Image.open(path).convert("RGB")) for path in PHOTOS])
    scores, classes = trained(pixels).detach().softmax(1).max(1)
    expected = [
        {"label": labels[number], "score": score}
        for number, score in zip(classes.tolist(), scores.tolist(), strict=True)
    ]
    assert_same_answers(load(tmp_path / "out").predict(PHOTOS), expected)


def test_a_head_of_one_logit_scores_by_its_sigmoid(run, tmp_path):
    trained = timm.create_model("test_vit", num_classes=1).eval()
    torch.nn.init.normal_(trained.head.weight, std=0.1)
    torch.save(trained.state_dict(), tmp_path / "tuned.pt")
    status, said = run("export --model test_vit --weights tuned.pt --num-classes 1 --save out")
    assert status == 0, said
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(trained))
    pixels = torch.stack([transform(Image.open(path).convert("RGB")) for path in PHOTOS])
    expected = [{"label": "0", "score": x.item()} for x in trained(pixels).sigmoid()]
    assert_same_answers(load(tmp_path / "out").predict(PHOTOS), expected)


def test_your_own_weights_do_not_get_the_published_heads_labels(task_folder):
    source = task_folder("text_classifier")[0]
    task = load_hugging_face(str(source), weights=source / "model.safetensors").task
    assert task.settings["labels"] == ["0", "1", "2"]

    transform = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    head = torch.nn.Sequential(
        torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 1000)
    )
    assert image_task(head, transform, None).settings["labels"][1].startswith("goldfish")
    assert image_task(head, transform, None, own_weights=True).settings["labels"][1] == "1"


def test_a_folder_that_has_never_run_is_checked_as_it_loads(task_folder, tmp_path):
    folder = shutil.copytree(task_folder("embedder")[1], tmp_path / "copy")
    how = json.loads((folder / "saved.json").read_text())["run"]
    edit(folder / "saved.json", run=how | {"check_on_load": True})
    assert load(folder).predict(["a cat"]).shape == (1, 16)
    probes = torch.load(folder / "probes.pt")
    torch.save(probes | {"outputs": -probes["outputs"]}, folder / "probes.pt")
    with pytest.raises(Exception, match="From raw input, the answer differs"):
        load(folder)


def test_torchvisions_transform_is_rebuilt_from_its_settings():
    transform = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    head = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    settings = image_task(head, transform, None).settings
    scale, shift = torch.tensor(settings["normalize"])[:, :, None, None]
    image = Image.open(PHOTOS[2])
    pixels = make_transform(settings["transform"])(image) * scale + shift
    torch.testing.assert_close(pixels, transform(image))
    with pytest.raises(NbhelpersError, match="names 2 classes, and the model has 3"):
        image_task(head, transform, ["a", "b"])


@pytest.mark.parametrize(
    ("content", "said"), [(b"a\n\nb\n", "Line 2"), (b"caf\xe9\n", "not UTF-8"), (b"", "blank")]
)
def test_an_unclear_labels_file_is_refused(tmp_path, content, said):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(NbhelpersError, match=said):
        read_labels(tmp_path / "labels.txt")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["embedder", "reranker", "image_classifier"])
def test_a_tensorrt_folder_answers_as_the_cpu_one_does(task_folder, run, tmp_path, kind):
    source, folder = task_folder(kind)
    status, said = run(f"build --model {source} --precision fp16 --save out")
    assert status == 0, said
    assert run("verify out")[0] == 0
    items = {"embedder": TEXTS * 60, "reranker": PAIRS * 40, "image_classifier": PHOTOS * 260}[kind]
    actual = load(tmp_path / "out").predict(items)
    expected = load(folder).predict(items)
    if kind != "embedder":
        actual = np.float32([answer["score"] for answer in actual])
        expected = np.float32([answer["score"] for answer in expected])
    assert compare(actual, expected, tolerance=0.03)
