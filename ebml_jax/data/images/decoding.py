"""Any picture as a square of RGB pixels."""

import io
import os
from typing import Any

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps, UnidentifiedImageError

from ebml_jax.errors import UserError

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def is_image_name(path: str) -> bool:
    """Of a path inside a data set. Hidden files, and the copies that macOS adds to archives, do not count."""
    hidden = any(part.startswith(".") and part != "." or part == "__MACOSX" for part in path.split("/"))
    return path.lower().endswith(SUFFIXES) and not hidden


def decode(picture: Any, size: int, name: str) -> UInt8[np.ndarray, "size size 3"]:
    """From a path, bytes, a PIL image or an array. It is turned upright, laid on white and stretched."""
    try:
        if isinstance(picture, str | os.PathLike | bytes):
            with Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture) as opened:
                return _square(opened, size)
        image = picture if isinstance(picture, Image.Image) else _from_array(np.asarray(picture))
        return _square(image, size)
    except UnidentifiedImageError as error:
        raise UserError(f"{name} is not an image that can be read.") from error
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{name} cannot be read as an image ({error}).") from error


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim not in (2, 3):
        raise ValueError(f"its shape is {pixels.shape}, not (height, width) or (height, width, channels)")
    top = 1 if pixels.dtype.kind in "fb" else 255
    if not (pixels.min() >= 0 and pixels.max() <= top):
        raise ValueError("pixels must be integers from 0 to 255, or floats from 0 to 1")
    pixels = np.round(pixels * (255 / top)).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _square(image: Image.Image, size: int) -> np.ndarray:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = _from_array(np.asarray(image) >> 8)
    elif image.mode == "F":
        image = _from_array(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))
