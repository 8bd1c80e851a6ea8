"""Cropping and resizing on the GPU: a frame is copied there once, and the crop graph turns its boxes into inputs."""

import math
import weakref
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from ..images.crops import MAX_FRAME_SIDE, Corners, Crop, Frame, compute_offset_tables, pack_frame
from ..images.device_array import DeviceArray
from ..images.preprocessing import ImageSource
from ..store.bundle import Bundle
from .cuda import CudaStream
from .gpu_graph import MAX_BATCH_SIZE, GpuGraph

MAX_CROP_ERROR = 1.0  # The mean absolute difference from the CPU's pixels, in 8-bit levels. Rounding gives about 0.3.


class GpuCropper:
    """Fills an encoder's input on the GPU. Call its methods inside the stream's `activate_context`.

    Args:
        graph: The loaded crop graph.
        stream: Its stream.
    """

    def __init__(self, graph: GpuGraph, stream: CudaStream) -> None:
        self._graph = graph
        self._stream = stream
        self._resident_frame: weakref.ref[Frame] | None = None  # A strong reference would retain the caller's memory.
        self._frame_axes: dict[str, int] = {}

    def enqueue_inputs(self, inputs: np.ndarray, encoder_graph: GpuGraph) -> None:
        """Enqueue the work that writes `inputs`, a vector from `stack_inputs`, to the pixels of `encoder_graph`."""
        image_bytes = encoder_graph.compute_byte_count("pixels", {"batch": 1})
        index = 0
        for frame, group in groupby(inputs, lambda item: item.frame if isinstance(item, Crop) else None):
            items = list(group)
            if frame is None:
                encoder_graph.upload_input("pixels", np.array(items), index * image_bytes)
            else:
                if index:  # An earlier frame's upload may still be reading the host buffers.
                    self._stream.synchronize()
                self._enqueue_crops(frame, [item.box for item in items])
                target_address = encoder_graph.addresses["pixels"] + index * image_bytes
                self._stream.copy_on_device(target_address, self._graph.addresses["pixels"], len(items) * image_bytes)
            index += len(items)

    def measure_error(self, bundle: Bundle) -> float:
        """Return the largest mean difference from the CPU's pixels, for boxes of the reference images of `bundle`."""
        size = bundle.spec.image_size
        images = bundle.tensors["reference.pixels"]
        pixels = np.tile(np.hstack(list(images)), (2, 1, 1))[:MAX_FRAME_SIDE, :MAX_FRAME_SIDE]
        height, width = pixels.shape[:2]
        # The boxes range from the whole frame to a few pixels, so that both reduction and enlargement are checked.
        fractions = np.geomspace(1, 4 / height, MAX_BATCH_SIZE)
        boxes = [(width - math.ceil(part * width), 0, width, math.ceil(part * height)) for part in fractions]
        source = ImageSource(pixels, bgr=True)
        expected = np.array([source.preprocess(bundle.spec, box)[0] for box in boxes], np.int16)
        errors = []
        for box_count in (1, MAX_BATCH_SIZE):
            self._enqueue_crops(Frame(pixels, bgr=True), boxes[:box_count])
            actual = self._graph.download_outputs({"batch": box_count})["pixels"]
            self._stream.synchronize()
            errors.append(np.abs(expected[:box_count] - actual).sum((1, 2, 3)).max() / (3 * size**2))
        return float(max(errors))

    def _enqueue_crops(self, frame: Frame, boxes: Sequence[Corners]) -> None:
        if self._resident_frame is None or self._resident_frame() is not frame:
            self._resident_frame = None
            self._enqueue_frame_copy(frame)
            self._resident_frame = weakref.ref(frame)
        self._graph.upload_input("boxes", np.array(boxes, np.float32))
        self._graph.enqueue_inference(self._frame_axes | {"batch": len(boxes)})

    def _enqueue_frame_copy(self, frame: Frame) -> None:
        graph = self._graph
        pixels = frame.pixels
        if isinstance(pixels, DeviceArray):
            byte_range = pixels.compute_byte_range()
            byte_count = len(byte_range)
            self._stream.wait_for_stream(pixels.stream)
            self._stream.copy_on_device(graph.addresses["frame"], byte_range.start, byte_count)
            tables = compute_offset_tables(frame, pixels.address - byte_range.start, pixels.strides)
        else:
            byte_count = pixels.size
            buffer = graph.view_host_buffer("frame", (byte_count,))
            tables = compute_offset_tables(frame, *pack_frame(pixels, buffer))
            self._stream.copy_to_device(graph.addresses["frame"], buffer)
        for name, values in tables.items():
            graph.upload_input(name, values)
        self._frame_axes = {"bytes": byte_count, "height": len(tables["rows"]), "width": tables["columns"].shape[1]}
