"""Reading pictures, whatever form they come in."""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from trtkit.errors import BadInput
from trtkit.paths import DATA, StrPath, existing_file

pillow_heif.register_heif_opener()

MAX_PIXELS = 80_000_000
MAX_ASPECT = 1000  # a model's transform scales up the short side, so a strip would fill the memory
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "PPM")
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}
PHOTOS = sorted((DATA / "photos").glob("*.png"))
"""The paths of the four shipped photographs: an astronaut, a camera, a cat and a coffee."""


def load_image(path: StrPath) -> Image.Image:
    """Read a JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF, HEIC or PPM file of up to 80 megapixels.

    It returns an upright 8-bit RGB `PIL.Image`, with transparent parts white.
    """
    path = existing_file(path, "image")
    problem = f"has more than the limit of {MAX_PIXELS:,} pixels. Shrink it"
    try:
        with Image.open(path, formats=FORMATS) as image:
            if max(image.size) > MAX_ASPECT * min(image.size):
                problem = f"is a strip of {image.width}x{image.height}, past 1:{MAX_ASPECT}"
            elif image.width * image.height <= MAX_PIXELS:
                return _to_rgb(ImageOps.exif_transpose(image), image.format)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        pass
    except UnidentifiedImageError:
        problem = f"is not an image in one of {', '.join(FORMATS)}"
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        problem = f"is damaged or cut short: {error}"
    raise BadInput(f"{path} {problem}.")


def images_in(folder: Path) -> list[Path]:
    """List the image files at any depth, but for hidden ones."""
    found = []
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.suffix.lower() in SUFFIXES and not hidden and not path.is_dir():
            found.append(path)
    return found


def photo_crops(count: int) -> list[Image.Image]:
    """Return `count` different PIL images: the shipped photographs, then seeded crops of them."""
    photos, rng = [load_image(path) for path in PHOTOS], np.random.RandomState(0)
    crops = photos[:count]
    for index in range(len(crops), count):
        photo = photos[index % len(photos)]
        left, top, right, bottom = rng.uniform(0, 0.25, 4) * np.tile(photo.size, 2)
        crops.append(photo.crop((left, top, photo.width - right, photo.height - bottom)))
    return crops


def _to_rgb(image: Image.Image, kind: str | None) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bit_grey(image, kind)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # with a broken profile, the plain formula serves
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bit_grey(image: Image.Image, kind: str | None) -> Image.Image:
    """Scale deep grey, which `convert` would clip. Cameras put 8 to 12 bits in a 16-bit TIFF."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    low, peak = float(values.min()), float(values.max())
    if kind != "TIFF" and image.mode != "F":  # other formats always use their whole range
        black, white = 0.0, 65535.0
    elif image.mode == "F" or low < 0:  # such values have no agreed range
        black, white = min(low, 0), max(peak, 255 if peak > 128 else 1)
    else:
        black, white = 0, next((top for top in (255, 1023, 4095, 65535) if peak <= top), peak)
    return Image.fromarray(((values - black) * (255 / (white - black))).round().astype(np.uint8))
