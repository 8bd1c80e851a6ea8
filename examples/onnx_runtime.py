"""Classify images with an exported ONNX file and plain ONNX Runtime. It needs Pillow, and does not need cil.

Usage: python examples/onnx_runtime.py FILE.onnx IMAGE...
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def load_pixels(path, size):
    """Return the whole upright image at `path` as RGB uint8 [size, size, 3], with no center crop or normalization."""
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    return np.asarray(upright.resize((size, size), Image.Resampling.BICUBIC, reducing_gap=1.5))


def main():
    """Print the label and the confidence of each image."""
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
    labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    size = session.get_inputs()[0].shape[1]

    for path in sys.argv[2:]:
        pixels = load_pixels(path, size)[None]  # A batch may have any number of images.
        [class_index], [confidence] = session.run(["class_index", "confidence"], {"pixels": pixels})
        label = labels[class_index] if class_index >= 0 else "unknown"
        print(f"{path}\t{label}\t{confidence:.3f}")


if __name__ == "__main__":
    main()
