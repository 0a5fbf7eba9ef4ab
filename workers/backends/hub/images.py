"""Decodes callers' images, within limits."""

import io
import warnings
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

# Pillow would hand some others to programs, such as Ghostscript.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_MOST_PIXELS = 64_000_000
# Many models enlarge an image until its shorter side fits.
_WIDEST_RATIO = 100
# Each damaged tag of a caller's file would be a line in the log.
warnings.filterwarnings("ignore", module=r"PIL\.")


def open_image(data: bytes) -> Any:
    try:
        image = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        if image.width * image.height > _MOST_PIXELS:
            raise ValueError(f"'image' is {image.width} by {image.height}, and the limit is {_MOST_PIXELS} pixels")
        if max(image.size) > _WIDEST_RATIO * min(image.size):
            raise ValueError(f"'image' is {image.width} by {image.height}, and the limit is {_WIDEST_RATIO} to 1")
        image.load()
    except UnidentifiedImageError:
        raise ValueError(f"'image' must be a file in one of the formats {', '.join(_IMAGE_FORMATS)}") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"'image' cannot be read: {error}") from None
    # Pillow's own conversion clips 16-bit grey, which turns nearly every pixel white.
    return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode.startswith("I;16") else image
