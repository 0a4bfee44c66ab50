"""Reading pictures, whatever form they come in."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from nbhelpers.errors import BadInput
from nbhelpers.paths import DATA, StrPath, existing_file

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM")
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}
PHOTOS = sorted((DATA / "photos").glob("*.png"))


def load_image(path: StrPath) -> Image.Image:
    """Return a picture of up to 80 megapixels as upright 8-bit RGB, transparent parts white."""
    path = existing_file(path, "image")
    too_large = BadInput(f"{path} has more than the limit of {MAX_PIXELS:,} pixels. Shrink it.")
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height <= MAX_PIXELS:
                return _to_rgb(ImageOps.exif_transpose(image))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise BadInput(f"{path} is not an image in one of {', '.join(FORMATS)}.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadInput(f"The image {path} is damaged or cut short: {error}") from None
    raise too_large


def photo_crops(count: int) -> list[Image.Image]:
    """Return the shipped photographs, then as many seeded crops of them as make `count`."""
    photos, rng = [load_image(path) for path in PHOTOS], np.random.RandomState(0)
    crops = photos[:count]
    for index in range(len(crops), count):
        photo = photos[index % len(photos)]
        left, top, right, bottom = rng.uniform(0, 0.25, 4) * np.tile(photo.size, 2)
        crops.append(photo.crop((left, top, photo.width - right, photo.height - bottom)))
    return crops


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bit_grey(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # with a broken profile, the plain formula serves
            srgb = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
                or image
            )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bit_grey(image: Image.Image) -> Image.Image:
    """Scale deep grey, which `convert` would clip. Cameras put 8 to 12 bits in a 16-bit file."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0).clip(min=0)
    peak = float(values.max())
    whites = [1] * (image.mode == "F") + [255, 1023, 4095, 65535]
    white = next((white for white in whites if peak <= white), peak)
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
