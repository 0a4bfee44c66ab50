"""Decoding an image file to upright 8-bit RGB. Saved folders carry a copy."""

import io
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from ..errors import BadInput

pillow_heif.register_heif_opener()

MAX_PIXELS = 80_000_000
MAX_ASPECT = 1000  # a model's transform scales up the short side, so a strip would fill the memory
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "PPM")


def decode_image(source: str | os.PathLike[str] | bytes) -> Image.Image:
    """Read an image from a path, or from the bytes of its file.

    Returns:
        An upright 8-bit RGB image, with transparent parts white.

    Raises:
        BadInput: If it is missing, damaged, too large or not an image.
    """
    file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).expanduser()
    name = "The image" if isinstance(source, bytes) else str(file)
    problem = f"has more than the limit of {MAX_PIXELS:,} pixels. Shrink it"
    try:
        with Image.open(file, formats=FORMATS) as image:
            if max(image.size) > MAX_ASPECT * min(image.size):
                problem = f"is a strip of {image.width}x{image.height}, past 1:{MAX_ASPECT}"
            elif image.width * image.height <= MAX_PIXELS:
                return upright_rgb(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        pass
    except UnidentifiedImageError:
        problem = f"is not an image in one of {', '.join(FORMATS)}"
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        problem = f"cannot be opened: {error.strerror}"
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        problem = f"is damaged or cut short: {error}"
    raise BadInput(f"{name} {problem}.")


def upright_rgb(image: Image.Image) -> Image.Image:
    """Return a copy of an image that is turned as its EXIF says, in 8-bit RGB."""
    file_format = image.format
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bit_gray(image, file_format)
    elif image.mode == "CMYK" and profile:
        with suppress(ImageCms.PyCMSError):  # with a broken profile, the plain formula serves
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            image = converted or image
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bit_gray(image: Image.Image, file_format: str | None) -> Image.Image:
    """Scale deep gray, which `convert` would clip. Cameras put 8 to 12 bits in a 16-bit TIFF."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    low = float(values.min())
    peak = float(values.max())
    black = 0.0
    if file_format != "TIFF" and image.mode != "F":  # other formats always use their whole range
        white = 65535.0
    elif image.mode == "F" or low < 0:  # such values have no agreed range
        black = min(low, 0)
        white = max(peak, 255 if peak > 128 else 1)
    else:
        white = next((top for top in (255, 1023, 4095, 65535) if peak <= top), peak)
    scaled = (values - black) * (255 / (white - black))
    return Image.fromarray(scaled.round().astype(np.uint8))
