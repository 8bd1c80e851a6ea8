"""Conversion of a sensor_msgs/Image to an array for `Classifier`, without rclpy or cv_bridge."""

import numpy as np

from cil.runtime import PictureError

# For each encoding: the type of a value, and the number of values in a pixel.
PIXEL_LAYOUTS = {
    "rgb8": ("u1", 3),
    "bgr8": ("u1", 3),
    "rgba8": ("u1", 4),
    "bgra8": ("u1", 4),
    "rgb16": ("u2", 3),
    "bgr16": ("u2", 3),
    "mono8": ("u1", 1),
    "8UC1": ("u1", 1),
    "mono16": ("u2", 1),
    "16UC1": ("u2", 1),
    "32FC1": ("f4", 1),
    "yuv422_yuy2": ("u1", 2),
    "yuyv": ("u1", 2),
    "yuv422": ("u1", 2),
    "uyvy": ("u1", 2),
}


def convert_image(message):
    """Convert an image message to the arguments of `Classifier.classify`.

    Values of more than 8 bits stay raw, so that the classifier maps them through its sensor range. BGR pixels are not
    reordered, because the classifier does that faster as it resizes.

    Args:
        message: A sensor_msgs/Image with one of the encodings in `PIXEL_LAYOUTS`.

    Returns:
        The pixels, [height, width] or [height, width, 3], and whether their channel order is BGR.

    Raises:
        PictureError: The encoding is not supported, or the size of the data does not match the header.
    """
    if message.encoding not in PIXEL_LAYOUTS:
        raise PictureError(
            f"The image encoding {message.encoding!r} is not one of {', '.join(PIXEL_LAYOUTS)}. "
            "Set the driver to one of them, or convert with image_proc.",
            code="ros_encoding_unsupported",
            encoding=message.encoding,
        )
    type_code, channel_count = PIXEL_LAYOUTS[message.encoding]
    dtype = np.dtype((">" if message.is_bigendian else "<") + type_code)

    data = np.frombuffer(message.data, np.uint8)
    row_size = message.width * channel_count * dtype.itemsize
    has_partial_pair = channel_count == 2 and message.width % 2  # Two YUV pixels share their chroma.
    if len(data) != message.height * message.step or message.step < row_size or has_partial_pair:
        raise PictureError(
            f"{len(data):,} bytes in rows of {message.step} are not a {message.width} x {message.height} "
            f"{message.encoding} image. Check the node that publishes it.",
            code="ros_image_size_mismatch",
            width=message.width,
            height=message.height,
        )
    rows = np.ascontiguousarray(data.reshape(message.height, message.step)[:, :row_size])  # A row may end in padding.
    pixels = rows.view(dtype).astype(type_code, copy=False).reshape(message.height, message.width, channel_count)
    if channel_count == 1:
        return pixels[..., 0], False
    if channel_count != 3:
        import cv2  # Only YUV and alpha need OpenCV, which ROS includes.

        yuv_code = cv2.COLOR_YUV2RGB_UYVY if message.encoding in ("yuv422", "uyvy") else cv2.COLOR_YUV2RGB_YUY2
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB if channel_count == 4 else yuv_code)
    return pixels, message.encoding.startswith("bgr")
