"""Classify images with an exported fp32 ONNX file and OpenCV 5's DNN module. It does not need cil.

Usage: python examples/onnx_opencv.py FILE.onnx IMAGE...

OpenCV does not expose a file's metadata, so the onnx package reads the labels and the input size.
"""

import json
import sys

import cv2
import numpy as np
import onnx

HALVING_KERNEL = np.array([-3, -9, 29, 111, 111, 29, -9, -3], np.float32) / 256  # Bicubic, for a factor of 2.


def resize_frame(frame, size):
    """Return the whole BGR `frame` as RGB uint8 [size, size, 3], with no center crop or normalization."""
    # cil resizes with an antialiased bicubic filter, which cv2.resize lacks. These two steps approximate it.
    interpolation = cv2.INTER_AREA if min(frame.shape[:2]) > 2 * size else cv2.INTER_CUBIC
    doubled = cv2.resize(frame, (2 * size, 2 * size), interpolation=interpolation)
    filtered = cv2.sepFilter2D(doubled, -1, HALVING_KERNEL, HALVING_KERNEL, anchor=(3, 3))
    return cv2.cvtColor(filtered[::2, ::2], cv2.COLOR_BGR2RGB)


def main():
    """Print the label and the confidence of each image."""
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(sys.argv[1]).metadata_props}
    network = cv2.dnn.readNetFromONNX(sys.argv[1])

    for path in sys.argv[2:]:
        frame = cv2.imread(path)
        if frame is None:
            sys.exit(f"OpenCV cannot read {path}.")
        # Do not use blobFromImage: the input is uint8, and its last axis is the channels.
        network.setInput(resize_frame(frame, metadata["image_size"])[None], "pixels")
        [class_index], [confidence] = network.forward(["class_index", "confidence"])
        label = metadata["labels"][class_index] if class_index >= 0 else "unknown"
        print(f"{path}\t{label}\t{confidence:.3f}")


if __name__ == "__main__":
    main()
