import shutil

import pytest
import torch

from nbhelpers import NbhelpersError, cast, compare
from trtkit.models.classifiers import find_model, load_classifier
from trtkit.models.imagenet import ImageNetFolder, top_labels
from trtkit.models.images import PHOTOS

_, CAMERA, CAT, COFFEE = PHOTOS
TRIPOD = "n04485082"
EGYPTIAN_CAT = "n02124075"
ESPRESSO = "n07920052"


@pytest.fixture(scope="module")
def resnet():
    return load_classifier("resnet50.a1_in1k")


def fill(root, files):
    for name, photo in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, root / name)
    return root


def test_labels_of_the_shipped_photographs(resnet):
    names = [name for ((name, _),) in top_labels(resnet.model(resnet.photo_batch(4)))]
    assert names == ["space shuttle", "tripod", "Egyptian cat", "espresso"]


def test_a_partial_folder_with_strays_and_a_short_last_batch(resnet, tmp_path):
    files = {
        f"val/{TRIPOD}/a.PNG": CAMERA,
        f"val/{EGYPTIAN_CAT}/b.png": CAT,
        f"val/{ESPRESSO}/c.JPEG": COFFEE,
        f"val/{ESPRESSO}/misfiled.png": CAT,
        f"val/{ESPRESSO}/._c.JPEG": __file__,
        f"val/{ESPRESSO}/notes.txt": __file__,
        "val/thumbnails/d.png": CAT,
        f"train/{TRIPOD}/e.png": CAMERA,
    }
    folder = ImageNetFolder(fill(tmp_path, files), resnet.transform)
    assert repr(folder.accuracy(resnet.model, like=torch.zeros(3))) == "top-1 3/4, top-5 3/4"


def test_a_flat_folder_is_refused(resnet, tmp_path):
    with pytest.raises(NbhelpersError, match="named by its WordNet id"):
        ImageNetFolder(fill(tmp_path, {"a.png": CAT}), resnet.transform)


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("Training", "valid")])
def test_splits_are_not_taken_for_classes(tmp_path, train, test):
    fill(tmp_path, {f"{s}/{name}/a.png": CAT for s in (train, test) for name in ("cat", "dog")})
    with pytest.raises(NbhelpersError, match=rf"splits, not classes.*{tmp_path.name}.{test}\.$"):
        ImageNetFolder(tmp_path, None, own_classes=True)
    assert ImageNetFolder(tmp_path / test, None, own_classes=True).classes == ["cat", "dog"]


def test_a_class_may_be_called_train_or_hold_folders(tmp_path):
    fill(tmp_path, dict.fromkeys(["train/a.png", "bus/day/a.png", "bus/night/a.png"], CAT))
    folder = ImageNetFolder(tmp_path, None, own_classes=True)
    assert folder.classes == ["bus", "train"]
    assert [label for _, label in folder.samples] == [0, 0, 1]


def test_chance_accuracy_warns_and_nan_scores_nothing(resnet, tmp_path):
    folder = ImageNetFolder(fill(tmp_path, {"n01440764/a.png": CAT}), resnet.transform)
    with pytest.warns(UserWarning, match="near chance"):
        scored = folder.accuracy(lambda x: torch.full((1, 1000), torch.nan), like=torch.zeros(1))
    assert scored.top5 == 0


def test_names_resolve_in_the_open():
    assert find_model("resnet50") == ["timm:resnet50", "torchvision:resnet50"]
    random = load_classifier("torchvision:resnet18", pretrained=False, image_size=160)
    assert random.source == "torchvision:resnet18, RANDOM weights"
    assert random.photo_batch(1).shape == (1, 3, 160, 160)
    with pytest.raises(NbhelpersError, match="Near matches: resnet50"):
        find_model("resnet5O0")


def test_the_known_score(resnet, eval_data):
    folder = ImageNetFolder(eval_data / "imagenet-dev", resnet.transform)
    assert repr(folder.accuracy(resnet.model, torch.zeros(16))) == "top-1 498/600, top-5 575/600"


def test_random_weights_give_scores_that_fp16_can_hold():
    classifier = load_classifier("efficientnet_b0", pretrained=False, image_size=64)
    assert classifier.model(classifier.photo_batch(2)).abs().max() > 1e-2


def test_nested_and_upper_case_folders_count_and_dead_links_are_reported(tmp_path):
    for folder in ("n01440764/images", "N01443537", "n01484850"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "a.JPEG").touch()
    (tmp_path / "n01484850/b.JPEG").symlink_to("gone.JPEG")
    with pytest.warns(UserWarning, match=r"Left out 1 links.*b\.JPEG"):
        assert [label for _, label in ImageNetFolder(tmp_path, None).samples] == [0, 1, 2]


@pytest.mark.parametrize("name", ["efficientnet_b0", "mobilenetv3_large_100"])
def test_untrained_models_do_not_magnify_rounding(name):
    torch.manual_seed(0)
    classifier = load_classifier(name, pretrained=False)
    x = classifier.photo_batch(8)
    rounded = cast(cast(classifier.model, torch.half), torch.float)
    expected = classifier.model(x)
    compare(rounded(x), expected, tolerance=0.005).require()
    assert not compare(expected.roll(1, 0), expected, tolerance=0.1)
