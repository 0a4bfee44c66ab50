import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from nbhelpers import NbhelpersError, load_image
from trtkit.models.images import PHOTOS, images_in, photo_crops


def distance(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.fixture
def photo():
    return load_image(PHOTOS[-1]).resize((120, 80))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("CMYK", "jpg"), ("RGBA", "png"), ("P", "gif"), ("L", "jpg"), ("LA", "png"), ("RGB", "webp")],
)
def test_each_mode_looks_like_the_picture(photo, tmp_path, mode, suffix):
    (photo.quantize() if mode == "P" else photo.convert(mode)).save(tmp_path / f"a.{suffix}")
    loaded = load_image(tmp_path / f"a.{suffix}")
    assert loaded.mode == "RGB"
    assert distance(loaded, photo.convert("L").convert("RGB") if "L" in mode else photo) < 8


@pytest.mark.parametrize(
    ("white", "dtype"), [(65535, "u2"), (4095, "u2"), (65535, "i4"), (1, "f4")]
)
def test_deep_grey_is_scaled(photo, tmp_path, white, dtype):
    grey = np.asarray(photo.convert("L"))
    Image.fromarray((grey / 255 * white).astype(dtype)).save(tmp_path / "a.tif")
    assert distance(load_image(tmp_path / "a.tif").convert("L"), grey) < 1


def test_exif_rotation_is_applied(photo, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif, quality=95)
    assert distance(load_image(tmp_path / "a.jpg"), photo) < 5


def test_transparent_parts_are_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert load_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


def test_bad_files_are_named(photo, tmp_path):
    whole = io.BytesIO()
    photo.save(whole, "JPEG")
    cases = {
        "cut short": whole.getvalue()[:-600],
        "not an image": b"hello",
        "limit of 80,000,000": b"P6 9000 9000 255 ",
        "limit of": b"P6 90000 90000 255 ",
        "strip of 1x30000": b"P5 1 30000 255 " + bytes(30000),
    }
    for said, content in cases.items():
        (tmp_path / "bad.jpg").write_bytes(content)
        with pytest.raises(NbhelpersError, match=rf"bad\.jpg.*{said}"):
            load_image(tmp_path / "bad.jpg")
    with pytest.raises(NbhelpersError, match=r"absent\.jpg does not exist"):
        load_image(tmp_path / "absent.jpg")


def test_crops_are_all_different():
    assert len({crop.tobytes() for crop in photo_crops(12)}) == 12


def test_everyday_files(eval_data):
    files = [p for p in (eval_data / "formats").glob("*/*") if p.suffix]
    assert len(files) >= 20
    for path in files:
        assert np.asarray(load_image(path).convert("L")).std() > 5, path
    upright, *turned = (load_image(p) for p in sorted((eval_data / "formats/exif").glob("*.jpg")))
    assert max(distance(upright, other) for other in turned) < 10


def test_a_phones_heic_is_the_picture(photo, tmp_path):
    photo.save(tmp_path / "a.heic", quality=95)
    assert distance(load_image(tmp_path / "a.heic"), photo) < 4


@pytest.mark.parametrize(("black", "white"), [(0, 1.02), (-1, 1), (0, 3)])
def test_floats_of_any_range_are_the_picture(photo, tmp_path, black, white):
    grey = np.asarray(ImageOps.autocontrast(photo.convert("L")))
    Image.fromarray((black + grey / 255 * (white - black)).astype("f4")).save(tmp_path / "a.tif")
    assert distance(load_image(tmp_path / "a.tif").convert("L"), grey) < 1


def test_a_dark_16_bit_png_stays_dark(tmp_path):
    Image.fromarray(np.full((8, 8), 1000, "u2")).save(tmp_path / "a.png")
    assert load_image(tmp_path / "a.png").getpixel((0, 0)) == (4, 4, 4)


def test_a_linked_folder_is_listed_and_a_loop_is_left(tmp_path):
    for name in ("photos/b.jpg", "photos/.hidden/c.jpg", "elsewhere/a.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    photos = tmp_path / "photos"
    (photos / "a").symlink_to(tmp_path / "elsewhere")
    (photos / "loop").symlink_to(photos)
    assert images_in(photos) == [photos / "a/a.png", photos / "b.jpg"]
