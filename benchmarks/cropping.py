"""The agreement between the crop graph, on ONNX Runtime's CPU provider, and the CPU's own cropping.

Boxes have log-uniform sides from 8 pixels to the whole of a 4K frame, and some cross its edge. Both paths use the same
encoder and classes, so that only the pixels differ.
"""

import logging
from pathlib import Path

import numpy as np
from common import create_mosaic, create_parser

from cil.export.crop_graph import create_crop_graph
from cil.runtime import Classifier
from cil.runtime.backends.onnxruntime import import_onnxruntime
from cil.runtime.datasets.directories import find_images
from cil.runtime.images.crops import compute_offset_tables, pack_frame
from cil.runtime.images.preprocessing import ImageSource

FRAME_SIZE = (3840, 2160)


def generate_boxes(count, rng):
    """Return the whole frame and `count - 1` random boxes whose centers are inside it, [count, 4]."""
    sizes = np.exp(rng.uniform(np.log(8), np.log(FRAME_SIZE[1]), (count - 1, 1))) * rng.uniform(1, 1.8, (count - 1, 2))
    centers = rng.uniform(0, FRAME_SIZE, (count - 1, 2))
    return np.vstack([(0, 0, *FRAME_SIZE), np.hstack([centers - sizes / 2, centers + sizes / 2])])


def run_crop_graph(session, crop):
    """Return the pixels of `crop`, from the inputs that a GPU back end would give to the crop graph in `session`."""
    buffer = np.empty(crop.frame.pixels.size, np.uint8)
    inputs = compute_offset_tables(crop.frame, *pack_frame(crop.frame.pixels, buffer))
    return session.run(None, inputs | {"frame": buffer, "boxes": np.float32([crop.box])})[0][0]


def main():
    """Print the difference in pixels, and the fractions of equal labels and of equal best candidates."""
    parser = create_parser(__doc__)
    parser.add_argument("bundle", type=Path, help="a bundle with classes; it is not changed")
    parser.add_argument("images", type=Path, help="a directory of photos, from which the frame is tiled")
    parser.add_argument("--boxes", type=int, default=1000, help="the number of boxes")
    parser.add_argument("--precision", help="the precision of the encoder")
    arguments = parser.parse_args()
    logging.disable()

    frame = np.asarray(create_mosaic(find_images([arguments.images])[::7], *FRAME_SIZE))
    boxes = generate_boxes(arguments.boxes, np.random.default_rng(0))
    with Classifier.load(arguments.bundle, backend="cpu", precision=arguments.precision, read_only=True) as classifier:
        spec = classifier.bundle.spec
        session = import_onnxruntime().InferenceSession(create_crop_graph(spec.image_size, "fp16").SerializeToString())
        cpu_pixels = np.array(classifier.preprocess_boxes(frame, boxes))
        source = ImageSource(frame)
        graph_pixels = np.array([run_crop_graph(session, source.defer_crops(spec, [box])[0]) for box in boxes])
        pairs = list(zip(*map(classifier.classify_pixels, (cpu_pixels, graph_pixels)), strict=True))
    differences = np.abs(cpu_pixels.astype(np.int16) - graph_pixels)
    crossing_count = ((boxes[:, :2] < 0) | (boxes[:, 2:] > FRAME_SIZE)).any(1).sum()
    labeled_count = sum(first.label is not None for first, _ in pairs)
    print(f"{len(boxes)} boxes, of which {crossing_count} cross the edge and {labeled_count} get a label")
    print(f"pixels: {differences.mean():.2f} levels apart on average, and {differences.max()} at most")
    print(f"same label: {np.mean([first.label == second.label for first, second in pairs]):.1%}")
    print(f"same best candidate: {np.mean([a.candidates[0].label == b.candidates[0].label for a, b in pairs]):.1%}")


if __name__ == "__main__":
    main()
