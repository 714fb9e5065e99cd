"""Decodes image files into samples."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from qc.ir.errors import InputError
from qc.ir.graph import Array, dims_text
from qc.ir.inputs import PACKED, InputFormat
from qc.runtime.samples.color import encode_frame, frame_size

SUFFIXES = frozenset({".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
MAX_PIXELS = 150_000_000
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_LETTERBOX_GRAY = 114


def image_channels(expected: InputFormat, place: str) -> int:
    """How many channels to decode. Refuses an input that takes no images."""
    if expected.color in PACKED:
        return 3
    if expected.layout and expected.shape:
        channels = expected.shape[3 if expected.layout == "nhwc" else 1]
        if channels in (None, 1, 3, 4):
            return channels or 3
    message = f"input '{expected.name}' has the shape {dims_text(expected.shape)}, and takes no images"
    raise InputError(message, place, "give the samples as an .npy or .npz")


def load_image(path: Path, expected: InputFormat, fit: str) -> Array:
    """One uint8 sample in the input's layout and colour format, with a batch axis."""
    image = _decode(path, {1: "L", 3: "RGB", 4: "RGBA"}[image_channels(expected, str(path))])
    pixels = np.asarray(_fit(image, *frame_size(expected), fit))
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.shape[-1] == 3:
        pixels = encode_frame(pixels, expected.color)
    return pixels[None] if expected.layout == "nhwc" else pixels.transpose(2, 0, 1)[None]


def _decode(path: Path, mode: str) -> Image.Image:
    too_large = InputError(f"the image has more than {MAX_PIXELS:,} pixels", str(path), "scale it down")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise too_large
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit gray at 255.
                image = Image.fromarray(np.rint(np.clip(np.asarray(image), 0, 65535) / 257).astype(np.uint8))
            return image.convert(mode)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = "it is damaged, or no image" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"cannot read the image: {cause}", str(path), "remove or replace it") from None


def _fit(image: Image.Image, height: int | None, width: int | None, fit: str) -> Image.Image:
    """An open side follows the picture's proportions."""
    if height is None and width is None:
        return image
    size = (
        width or max(1, round(image.width * (height or 0) / image.height)),
        height or max(1, round(image.height * (width or 0) / image.width)),
    )
    if fit == "crop":
        return ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    if fit == "letterbox":
        gray = (_LETTERBOX_GRAY,) * len(image.getbands())
        return ImageOps.pad(image, size, Image.Resampling.BILINEAR, gray, centering=(0, 0))
    return image.resize(size, Image.Resampling.BILINEAR)
