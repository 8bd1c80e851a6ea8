"""The headroom of each encoder below the FP16 maximum on real images, and the error that FP16 causes.

This runs torch on the CPU, which rounds every result to FP16 but accumulates in fp32. GPU kernels may differ.
"""

import random
from pathlib import Path

import numpy as np
import torch
from common import create_parser, print_table
from torch.overrides import TorchFunctionMode

from cil.export.graphs import convert_to_fp16
from cil.models.encoders import ENCODERS, load_encoder
from cil.runtime.datasets.directories import find_images
from cil.runtime.images.preprocessing import ImageSource
from cil.trainer.run import Run

FP16_MAX = torch.finfo(torch.float16).max


class PeakRecorder(TorchFunctionMode):
    """A torch mode that records the largest magnitudes.

    Attributes:
        max_output: Of any operation's output.
        max_norm_input: Of any layer norm's input.
    """

    def __init__(self):
        super().__init__()
        self.max_output = 0.0
        self.max_norm_input = 0.0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.max_output = max(self.max_output, result.abs().max().item())
        if function is torch.nn.functional.layer_norm:
            self.max_norm_input = max(self.max_norm_input, args[0].abs().max().item())
        return result


def compute_outputs(model, pixels):
    """Return the lookup keys and each output of `model` for `pixels`, each as float64 [batch, width]."""
    keys, embeddings = model.encode(pixels)
    return [keys.double(), *embeddings.double().split(model.output_widths, dim=1)]


@torch.inference_mode()
def measure_encoder(name, model, paths):
    """Return the table row of `model`, titled `name`, for the images `paths`. Its cosine is NaN after an overflow."""
    size = model.image_size
    flat_images = [np.full((size, size, 3), value, np.uint8) for value in (0, 255)]  # a covered lens, and glare
    photos = [ImageSource(path).load_image(size).resize((size, size)) for path in paths]
    fp16_model = convert_to_fp16(model)
    recorder = PeakRecorder()
    cosines = []
    for pixels in torch.from_numpy(np.array([*flat_images, *photos])).split(8):
        with recorder:
            expected = compute_outputs(model, pixels)
        cosines += map(torch.cosine_similarity, expected, compute_outputs(fp16_model, pixels))
    return [
        name,
        f"{recorder.max_output:.0f}",
        f"{FP16_MAX / recorder.max_output:.0f}x",
        f"{recorder.max_norm_input:.0f}",
        f"{torch.cat(cosines).min().item():.6f}",
    ]


def main():
    """Print one row for each encoder and each run."""
    parser = create_parser(__doc__)
    parser.add_argument("directories", nargs="+", type=Path, help="directories of images")
    parser.add_argument("--images", type=int, default=16, help="the number of images from each directory")
    parser.add_argument("--encoders", nargs="*", default=list(ENCODERS), metavar="NAME", help="by default, all")
    parser.add_argument("--runs", nargs="+", type=Path, default=[], metavar="RUN", help="runs with adapted encoders")
    arguments = parser.parse_args()
    paths = []
    for directory in arguments.directories:
        available_paths = find_images([directory])
        paths += random.Random(0).sample(available_paths, min(arguments.images, len(available_paths)))
    print(f"{len(paths)} images, a black one and a white one. The FP16 maximum is {FP16_MAX:.0f}.")
    rows = [measure_encoder(name, load_encoder(name).model, paths) for name in arguments.encoders]
    rows += [measure_encoder(str(path), Run(path).load_encoder().model, paths) for path in arguments.runs]
    print_table(["encoder", "largest value", "headroom", "largest norm input", "worst cosine to fp32"], rows)


if __name__ == "__main__":
    main()
