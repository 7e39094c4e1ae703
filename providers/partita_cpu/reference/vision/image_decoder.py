"""ImageDecoder."""

import io

import numpy as np

from partita.utils.locks import defer_fork
from partita.utils.signals import reraise_signal_exception
from partita_cpu.reference.registry import register_kernel
from partita_cpu.reference.validation import get_option

# Only the formats that ONNX specifies: Pillow decodes some others by running external programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


@register_kernel("ImageDecoder", since=20)
def image_decoder(stream: np.ndarray, *, pixel_format: str) -> np.ndarray:
    mode = get_option("pixel_format", pixel_format, {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"})
    with defer_fork():  # Pillow imports a format's plug-in when it opens a file.
        from PIL import Image

        try:
            with Image.open(io.BytesIO(stream.tobytes()), formats=_FORMATS) as image:
                pixels = np.atleast_3d(np.array(image.convert(mode)))
        except (OSError, SyntaxError, ValueError) as error:
            reraise_signal_exception(error)
            return np.empty((0, 0, len(mode)), np.uint8)  # ONNX specifies an empty result instead of an error.
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
