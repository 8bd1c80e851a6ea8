"""The crop graph on ONNX Runtime's CPU provider, against the CPU's own resizing."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cil.export.crop_graph import create_crop_graph
from cil.runtime.images.crops import Frame, compute_offset_tables
from cil.runtime.images.preprocessing import ImageSource
from support.photos import PHOTO, make_input_spec

SIZE = 24
FRAME = np.asarray(PHOTO)
HEIGHT, WIDTH, _ = FRAME.shape


def draw_interval(length):
    return st.lists(st.integers(1, length), min_size=2, max_size=2, unique=True).map(sorted)


@pytest.fixture(scope="module", params=["fp16", "fp32"])
def session(request):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    graph = create_crop_graph(SIZE, request.param).SerializeToString()
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


@given(draw_interval(WIDTH), draw_interval(HEIGHT))
@example([0, WIDTH], [0, HEIGHT])
@example([WIDTH - 1, WIDTH], [HEIGHT - 1, HEIGHT])
@example([5, 5 + 3 * SIZE], [5, 4 + 3 * SIZE])  # The first side is the shortest that is box-filtered.
def test_pixels_differ_from_pillow_only_by_rounding(session, x_interval, y_interval):
    box = (x_interval[0], y_interval[0], x_interval[1], y_interval[1])
    inputs = compute_offset_tables(Frame(FRAME), 0, FRAME.strides)
    [[actual]] = session.run(None, inputs | {"frame": FRAME.reshape(-1), "boxes": np.float32([box])})
    expected, _ = ImageSource(FRAME).preprocess(make_input_spec(SIZE, "pillow"), box)
    assert np.abs(actual.astype(int) - expected).max() <= 2
