"""The checks of the GPU back ends and of arrays in GPU memory. Only the arrays need torch or CuPy."""

from contextlib import closing
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import numpy as np

from cil.runtime import Classifier
from cil.runtime.backends import open_backend, select_precision
from cil.runtime.backends.cuda import CudaStream
from cil.runtime.backends.validation import validate_all_shapes
from cil.runtime.images.crops import stack_inputs
from cil.runtime.store.graph_spec import CROP
from support.images import LABELS, make_image

from .host_graphs import HostGraphBackend
from .report import SkippedError, require_below

MAX_EMBEDDING_DISTANCE = 0.01
_TILE_SIZE = 270
_DELAY_CYCLES = 2 * 10**8  # About 0.1 s on a GPU, after which a producer writes its frame.
_DELAY_KERNEL = 'extern "C" __global__ void delay(long long n) { n += clock64(); while (clock64() < n); }'


def make_frame():
    """Return a 1080p frame of tiles in two lightings, and 20 boxes of several sizes, each inside one tile."""
    tiles = [make_image(LABELS[index % len(LABELS)], index, 1 / (1 + index % 2), _TILE_SIZE) for index in range(32)]
    frame = np.vstack([np.hstack(tiles[start : start + 8]) for start in range(0, 32, 8)])[:, :1920].copy()
    corners = [(index % 7 * _TILE_SIZE, index // 7 * _TILE_SIZE) for index in range(20)]
    return frame, [(x + 4 * index, y + index, x + _TILE_SIZE, y + _TILE_SIZE) for index, (x, y) in enumerate(corners)]


FRAME, BOXES = make_frame()


def embed_boxes(classifier, frame, bgr=False):
    """Return the embeddings of `BOXES`, by the path that `classify_boxes` takes."""
    inputs = stack_inputs(classifier.preprocess_boxes(frame, BOXES, bgr=bgr))
    return classifier.model.embed_pixels(classifier.backend, inputs).embeddings


def compare_embeddings(actual, expected):
    return require_below("cosine distance", 1 - (actual * expected).sum(1).min(), MAX_EMBEDDING_DISTANCE)


def import_library(name):
    try:
        return import_module(name)
    except ImportError as error:
        raise SkippedError(f"{name} is not installed.") from error


def import_cuda_torch():
    torch = import_library("torch")
    if not torch.cuda.is_available():
        raise SkippedError(f"torch {torch.__version__} cannot use the GPU.")
    return torch


def check_graph_capture():
    """Capture and replay copies, as the `tensorrt` back end does with its engines."""
    with closing(CudaStream()) as stream, stream.activate_context():
        source, target = (stream.allocate_pinned_memory(256) for _ in range(2))
        address = stream.allocate_device_memory(256)
        graph = stream.capture_graph(
            lambda: (stream.copy_to_device(address, source), stream.copy_to_host(target, address))
        )
        source[...] = np.arange(256)
        stream.launch_graph(graph)
        stream.synchronize()
        assert target.tolist() == list(range(256)), "the captured copies gave other bytes"
    return "The replay gave the expected bytes"


class BackendChecks:
    """The checks of the back end `name` with `bundle`. `state_path` does not exist, and is never created."""

    def __init__(self, bundle, name, state_path):
        self.bundle = bundle
        self.name = name
        self.state_path = state_path
        self.classifier = None

    def close(self):
        if self.classifier:
            self.classifier.close()

    def check_outputs(self):
        """Open the back end, and compare it with the reference outputs and with the CPU's cropping."""
        bundle = self.bundle
        if self.name == HostGraphBackend.name:
            backend = HostGraphBackend(bundle, select_precision(HostGraphBackend, bundle))
        else:
            backend = open_backend(bundle, self.name)
        self.classifier = Classifier(bundle, backend, self.state_path, read_only=True)
        distance = validate_all_shapes(backend, bundle)
        assert backend.can_crop or f"{CROP}.{backend.precision}" not in bundle.manifest.files, (
            "the crop graph is unusable"
        )
        pixels = np.array([self.classifier.pixels(FRAME[y1:y2, x1:x2]) for x1, y1, x2, y2 in BOXES])
        self.expected = self.classifier.model.embed_pixels(backend, pixels).embeddings
        crops = compare_embeddings(embed_boxes(self.classifier, FRAME), self.expected)
        return f"In {backend.precision}, cosine distance {distance:.2g} from the CPU's fp32; its own crops, {crops}"

    def check_torch_tensors(self):
        """Pass tensors that a side stream writes late, so that a consumer that does not wait reads zeros."""
        torch = import_cuda_torch()
        source = torch.tensor(FRAME, device="cuda")
        layouts = [
            (source, lambda tensor: tensor, False),
            (source.permute(2, 0, 1).flip(0).contiguous(), lambda tensor: tensor, True),
            (torch.nn.functional.pad(source, (0, 1, 0, 16), value=255), lambda tensor: tensor[:, :-16], False),
        ]
        embeddings = []
        for values, select_view, bgr in layouts:
            frame = torch.zeros_like(values)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(_DELAY_CYCLES)
                frame.copy_(values)
                embeddings.append(embed_boxes(self.classifier, select_view(frame), bgr))
        np.testing.assert_array_equal(self.classifier.pixels(source), self.classifier.pixels(FRAME))
        distance = compare_embeddings(np.vstack(embeddings), np.tile(self.expected, (len(layouts), 1)))
        return f"HWC, planar BGR and pitched RGBA: {distance}"

    def check_cupy_arrays(self):
        """Do the same with CuPy, through DLPack and through the CUDA array interface alone."""
        cupy = import_library("cupy")
        source = cupy.asarray(FRAME)
        embeddings = []
        for uses_dlpack in (True, False):
            frame = cupy.zeros_like(source)
            cupy.cuda.Device().synchronize()
            with cupy.cuda.Stream(non_blocking=True):
                cupy.RawKernel(_DELAY_KERNEL, "delay")((1,), (1,), (np.int64(_DELAY_CYCLES),))
                frame[...] = source
                interface = SimpleNamespace(__cuda_array_interface__=frame.__cuda_array_interface__)
                embeddings.append(embed_boxes(self.classifier, frame if uses_dlpack else interface))
        return f"Both protocols: {compare_embeddings(np.vstack(embeddings), np.tile(self.expected, (2, 1)))}"

    def time_calls(self, report, has_tensors):
        classifier = self.classifier
        pixels = classifier.pixels(FRAME)
        functions = [partial(classifier.backend.run_encoder, np.array([pixels] * count)) for count in (1, 16)]
        functions += [partial(classifier.classify, FRAME), partial(classifier.classify_boxes, FRAME, BOXES)]
        if has_tensors:
            frame = import_cuda_torch().tensor(FRAME, device="cuda")
            functions.append(partial(classifier.classify_boxes, frame, BOXES))
        report.time_calls(f"{self.bundle.spec.encoder}, {self.name}", functions)
