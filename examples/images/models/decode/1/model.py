import io

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image, ImageOps, UnidentifiedImageError

# From the pretrained_cfg of timm/resnet50.a1_in1k.
SIZE, CROP_FRACTION = 224, 0.95
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# A file of a few hundred bytes can claim billions of pixels. This limit replaces Pillow's, which at first only warns.
MOST_PIXELS = 64_000_000
Image.MAX_IMAGE_PIXELS = None


def decode(data):
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {MOST_PIXELS:,}")
    return ImageOps.exif_transpose(image.convert("RGB"))


def centre(image):
    """Scales the shorter side to 235 and takes the middle. As one step, since a thin strip would scale to gigabytes."""
    edges = []
    for side in image.size:
        scaled = int(SIZE / CROP_FRACTION) * side // min(image.size)
        start = round((scaled - SIZE) / 2)
        edges.append((start * side / scaled, (start + SIZE) * side / scaled))
    (left, right), (top, bottom) = edges
    return image.resize((SIZE, SIZE), Image.Resampling.BICUBIC, box=(left, top, right, bottom))


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(pb_utils.get_input_tensor_by_name(request, "jpeg").as_numpy()) for request in requests]

    def answer(self, files):
        pixels = np.empty((len(files), 3, SIZE, SIZE), np.float32)
        for row, (data,) in enumerate(files):
            try:
                image = centre(decode(data))
            except Exception as error:  # Pillow raises many types for a damaged file.
                reason = "it is not a JPEG file" if isinstance(error, UnidentifiedImageError) else error
                refusal = pb_utils.TritonError(f"cannot read image {row}: {reason}", pb_utils.TritonError.INVALID_ARG)
                return pb_utils.InferenceResponse(error=refusal)
            pixels[row] = ((np.asarray(image, np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)
        return pb_utils.InferenceResponse([pb_utils.Tensor("pixels", pixels)])
