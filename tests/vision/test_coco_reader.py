"""Notebook 10's reader and score, on COCO files as labelling tools write them."""

import ast
import json
from types import SimpleNamespace

import nbformat
import pytest
from PIL import Image

from nbhelpers import load_image
from trtkit.paths import NOTEBOOKS

CAT = {"image_id": 1, "category_id": 7, "bbox": [2, 3, 10, 12]}
DOG = {"image_id": 1, "category_id": 8, "bbox": [20, 5, 15, 20]}


@pytest.fixture(scope="module")
def scope():
    """Run the notebook's imports and function definitions alone."""
    names = {}
    for cell in nbformat.read(NOTEBOOKS / "10_detection.ipynb", 4).cells:
        if cell.cell_type == "code" and not cell.source.startswith("# needs:"):
            kinds = ast.Import | ast.ImportFrom | ast.FunctionDef
            body = [node for node in ast.parse(cell.source).body if isinstance(node, kinds)]
            exec(compile(ast.Module(body, []), "10_detection", "exec"), names)
    return names


@pytest.fixture
def detection(scope):
    return SimpleNamespace(**scope)


def paint(path, shade):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (40, 30), shade).save(path, "PNG")
    return path


def coco(root, *images, name="annotations/boxes.json"):
    entries = [{"id": number} | entry for number, entry in enumerate(images)]
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text(json.dumps({"images": entries, "annotations": [], "categories": []}))
    return root


def shades(detection, root):
    _, images = detection.read_coco(root)
    return [load_image(path).getpixel((0, 0))[0] for path, _ in images.values()]


def test_coco_files_of_one_name_are_told_apart(detection, tmp_path):
    paint(tmp_path / "images/day/1.png", 10)
    night = paint(tmp_path / "images/night/1.png", 20)
    both = {"file_name": "night/1.png"}, {"file_name": "day\\1.png"}
    assert shades(detection, coco(tmp_path, *both)) == [20, 10]
    with pytest.raises(ValueError, match=r"names 1\.png, which fits.*(day|night)"):
        shades(detection, coco(tmp_path, {"file_name": "1.png"}))
    night.unlink()
    with pytest.raises(ValueError, match="Two images"):
        shades(detection, coco(tmp_path, *both))


def test_cocos_own_layout_gives_the_validation_images(detection, tmp_path):
    paint(tmp_path / "train2017/1.png", 10)
    paint(tmp_path / "val2017/1.png", 20)
    coco(tmp_path, {"file_name": "1.png"}, name="annotations/instances_val2017.json")
    assert shades(detection, tmp_path) == [20]


def test_a_stated_size_is_used_if_it_has_the_files_shape(detection, tmp_path):
    path = paint(tmp_path / "1.png", 10)
    coco(tmp_path, {"file_name": "1.png", "width": 4000, "height": 3000})
    assert detection.read_coco(tmp_path)[1] == {0: (path, (4000, 3000))}
    coco(tmp_path, {"file_name": "1.png", "width": 30, "height": 40})
    with pytest.raises(ValueError, match=r"\(40, 30\) upright, but its boxes are for \(30, 40\)"):
        detection.read_coco(tmp_path)


def pets(root, *, cat="cat", dog="dog", boxes=(CAT, DOG), name="boxes.json", size=(40, 30)):
    paint(root / "1.png", 10)
    content = {
        "images": [{"id": 1, "file_name": "1.png", "width": size[0], "height": size[1]}],
        "categories": [{"id": 7, "name": cat}, {"id": 8, "name": dog}],
        "annotations": boxes,
    }
    (root / name).write_text(json.dumps(content))
    return root


@pytest.fixture
def map_of_a_perfect_detector(scope, monkeypatch):
    def found(*args, **options):
        named = {"cat": CAT, "dog": DOG}
        return [{"bbox": box["bbox"], "name": name, "score": 0.9} for name, box in named.items()]

    def score(root):
        scope["truth"], scope["images"] = scope["read_coco"](root)
        scope["ids"] = scope["known_classes"](scope["truth"], ["cat", "dog"])
        return scope["box_map"](None)

    monkeypatch.setitem(scope, "found", found)
    return score


AS_TEXT = {"image_id": "1", "category_id": "7", "bbox": ["2", "3.0", "10", "12"], "iscrowd": "0"}


@pytest.mark.parametrize(
    "written",
    [
        {},
        {"cat": " cat "},
        {"cat": "Cat\u00a0"},
        {"name": "BOXES.JSON"},
        {"boxes": [AS_TEXT | {"area": "120"}, DOG], "size": ("40", "30")},
    ],
)
def test_the_way_of_writing_does_not_change_the_score(map_of_a_perfect_detector, tmp_path, written):
    assert map_of_a_perfect_detector(pets(tmp_path, **written)) == pytest.approx(100)


def test_a_missed_box_lowers_the_score(map_of_a_perfect_detector, tmp_path):
    elsewhere = CAT | {"bbox": [30, 20, 5, 5]}
    assert map_of_a_perfect_detector(pets(tmp_path, boxes=[elsewhere, DOG])) == pytest.approx(50)


def test_an_unknown_class_is_named_and_not_scored(map_of_a_perfect_detector, tmp_path, capsys):
    assert map_of_a_perfect_detector(pets(tmp_path, cat="kitty")) == pytest.approx(100)
    assert "no such class: kitty" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ({"cat": "kitty", "dog": "puppy"}, "knows none of these classes"),
        ({"dog": "Cat"}, "Two classes have the same name"),
        ({"boxes": [CAT | {"bbox": ["left", 3, 10, 12]}]}, r"boxes\.json is not in COCO.*'left'"),
        ({"boxes": [CAT | {"bbox": None}]}, r"boxes\.json is not in COCO"),
        ({"boxes": [CAT | {"image_id": 2}]}, r"boxes\.json lacks the field or the id '2'"),
    ],
)
def test_a_file_that_cannot_be_scored_is_refused(
    map_of_a_perfect_detector, tmp_path, written, said
):
    with pytest.raises(ValueError, match=said):
        map_of_a_perfect_detector(pets(tmp_path, **written))
