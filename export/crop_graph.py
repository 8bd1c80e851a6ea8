"""The graph that crops and resizes boxes of a frame on a GPU, with the filter of `runtime/images/preprocessing.py`.

Resizing is linear and separable, so each box becomes one weight matrix for each axis, and two matrix products apply
them. The graph has only plain operators, which both TensorRT and ONNX Runtime run with a dynamic frame size.
"""

from pathlib import Path

import onnx

from ..runtime.images.preprocessing import REDUCING_GAP
from ..runtime.store.graph_spec import CROP

CROP_PRECISIONS = {"fp16": onnx.TensorProto.FLOAT16, "fp32": onnx.TensorProto.FLOAT}

# The byte of pixel (y, x) in channel c is frame[rows[y] + columns[c, x]], which covers every strided layout.
_GRAPH = """
<ir_version: 9, opset_import: ["" : 18]>
crop (uint8[bytes] frame, int32[height] rows, int32[3, width] columns, float[batch, 4] boxes)
    => (uint8[batch, {size}, {size}, 3] pixels)
<
    float zero = {{0}}, float quarter = {{0.25}}, float half = {{0.5}}, float one = {{1}}, float two = {{2}},
    float one_and_a_half = {{1.5}}, float two_and_a_half = {{2.5}}, float minus_half = {{-0.5}}, float white = {{255}},
    float size = {{{size}}}, float min_reduced_size = {{{min_reduced_size}}},
    float[1, {size}, 1] output_centers = {{{output_centers}}},
    int64 first_index = {{0}}, int64 index_step = {{1}}, int64[1] axis_1 = {{1}}, int64[1] axis_2 = {{2}},
    int64[2] axes_0_2 = {{0, 2}}, int64[2] interleaved_shape = {{-1, {row_length}}},
    int64[4] pixel_shape = {{-1, {size}, {size}, 3}}
>
{{
    box_rows = Unsqueeze (boxes, axis_1)
    x_start, y_start, x_end, y_end = Split <axis = 2, num_outputs = 4> (box_rows)
    height_shape = Shape (rows)
    width_shape = Shape <start = 1> (columns)
    {x_weights}
    {y_weights}

    values = Cast <to = {dtype}> (frame)
    row_offsets = Unsqueeze (rows, axes_0_2)
    column_offsets = Unsqueeze (columns, axis_1)
    offsets = Add (row_offsets, column_offsets)
    planes = Gather (values, offsets)
    plane_rows = Flatten <axis = 2> (planes)
    plane_columns = Transpose (plane_rows)

    x_matrix = Flatten <axis = 2> (x_weights)
    narrow_sums = MatMul (x_matrix, plane_columns)
    typed_zero = Cast <to = {dtype}> (zero)
    typed_white = Cast <to = {dtype}> (white)
    narrow_values = Clip (narrow_sums, typed_zero, typed_white)
    narrow_shape = Concat <axis = 0> (interleaved_shape, height_shape)
    narrow_columns = Reshape (narrow_values, narrow_shape)
    narrow_rows = Transpose <perm = [0, 2, 1]> (narrow_columns)

    sums = MatMul (y_weights, narrow_rows)
    clipped = Clip (sums, typed_zero, typed_white)
    rounded = Round (clipped)
    images = Reshape (rounded, pixel_shape)
    pixels = Cast <to = 2> (images)
}}
"""

# The weights of one axis, [batch, size, length]: a box filter over blocks of `factor` pixels, then an antialiased
# Catmull-Rom filter over the blocks. The added fractions keep an approximate division from crossing an integer.
_AXIS_WEIGHTS = """
    {axis}_length = Squeeze ({shape})
    {axis}_indices = Range (first_index, {axis}_length, index_step)
    {axis}_coordinates = Cast <to = 1> ({axis}_indices)
    {axis}_side = Sub ({axis}_end, {axis}_start)
    {axis}_padded_side = Add ({axis}_side, quarter)
    {axis}_ratio = Div ({axis}_padded_side, min_reduced_size)
    {axis}_whole_ratio = Floor ({axis}_ratio)
    {axis}_factor = Max ({axis}_whole_ratio, one)
    {axis}_block_count = Div ({axis}_side, {axis}_factor)
    {axis}_scale = Div ({axis}_block_count, size)
    {axis}_filter_scale = Max ({axis}_scale, one)

    {axis}_offsets = Sub ({axis}_coordinates, {axis}_start)
    {axis}_pixel_centers = Add ({axis}_offsets, half)
    {axis}_block_positions = Div ({axis}_pixel_centers, {axis}_factor)
    {axis}_blocks = Floor ({axis}_block_positions)
    {axis}_block_starts = Mul ({axis}_blocks, {axis}_factor)
    {axis}_remaining = Sub ({axis}_side, {axis}_block_starts)
    {axis}_partial_lengths = Min ({axis}_remaining, {axis}_factor)
    {axis}_block_lengths = Max ({axis}_partial_lengths, one)
    {axis}_is_after_start = Greater ({axis}_pixel_centers, zero)
    {axis}_is_before_end = Less ({axis}_pixel_centers, {axis}_side)
    {axis}_is_inside = And ({axis}_is_after_start, {axis}_is_before_end)
    {axis}_mask = Cast <to = 1> ({axis}_is_inside)
    {axis}_box_weights = Div ({axis}_mask, {axis}_block_lengths)

    {axis}_block_centers = Add ({axis}_blocks, half)
    {axis}_sources = Div ({axis}_block_centers, {axis}_filter_scale)
    {axis}_target_step = Div ({axis}_scale, {axis}_filter_scale)
    {axis}_targets = Mul (output_centers, {axis}_target_step)
    {axis}_differences = Sub ({axis}_sources, {axis}_targets)
    {axis}_distances = Abs ({axis}_differences)
    {axis}_t = Min ({axis}_distances, two)
    {axis}_t_squared = Mul ({axis}_t, {axis}_t)
    {axis}_inner_slope = Mul ({axis}_t, one_and_a_half)
    {axis}_inner_factor = Sub ({axis}_inner_slope, two_and_a_half)
    {axis}_inner_product = Mul ({axis}_inner_factor, {axis}_t_squared)
    {axis}_inner = Add ({axis}_inner_product, one)
    {axis}_t_minus_1 = Sub ({axis}_t, one)
    {axis}_t_minus_2 = Sub ({axis}_t, two)
    {axis}_outer_square = Mul ({axis}_t_minus_2, {axis}_t_minus_2)
    {axis}_outer_product = Mul ({axis}_outer_square, {axis}_t_minus_1)
    {axis}_outer = Mul ({axis}_outer_product, minus_half)
    {axis}_is_inner = Less ({axis}_t, one)
    {axis}_cubic = Where ({axis}_is_inner, {axis}_inner, {axis}_outer)

    {axis}_raw_weights = Mul ({axis}_cubic, {axis}_box_weights)
    {axis}_totals = ReduceSum ({axis}_raw_weights, axis_2)
    {axis}_unit_weights = Div ({axis}_raw_weights, {axis}_totals)
    {axis}_weights = Cast <to = {dtype}> ({axis}_unit_weights)
"""


def create_crop_graph(image_size: int, precision: str) -> onnx.ModelProto:
    """Build the crop graph, whose tensors `describe_graphs` lists.

    Args:
        image_size: The side of the encoder's input, in pixels.
        precision: "fp16" or "fp32", for the matrix products. The weights are always computed in fp32.

    Returns:
        The checked model.
    """
    dtype = CROP_PRECISIONS[precision]
    text = _GRAPH.format(
        size=image_size,
        dtype=dtype,
        row_length=3 * image_size,
        min_reduced_size=REDUCING_GAP * image_size,
        output_centers=", ".join(str(index + 0.5) for index in range(image_size)),
        x_weights=_AXIS_WEIGHTS.format(axis="x", shape="width_shape", dtype=dtype),
        y_weights=_AXIS_WEIGHTS.format(axis="y", shape="height_shape", dtype=dtype),
    )
    model = onnx.parser.parse_model(text)
    onnx.checker.check_model(model, full_check=True)
    return model


def write_crop_graph(image_size: int, precision: str, directory: Path) -> None:
    """Write `crop.onnx` for inputs of `image_size` into `directory`, if a GPU back end can run `precision`."""
    if precision in CROP_PRECISIONS:
        onnx.save(create_crop_graph(image_size, precision), directory / f"{CROP}.onnx")
