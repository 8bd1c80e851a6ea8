"""The camera options that `cil serve` and `cil watch` share, and their parser."""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..runtime.common.formatting import format_names
from .errors import UsageError

if TYPE_CHECKING:
    from ..runtime.camera import Camera

NUMBER_FORMAT = "[CAMERA=]N"
REGION_FORMAT = "[CAMERA/]NAME=X1,Y1,X2,Y2"
_SIZE_FORMAT = "[CAMERA=]WxH"
_ALL_CAMERAS = ""  # The camera name of an option that names no camera.

CaptureSizes = Annotated[
    list[str] | None,
    Option("--capture-size", metavar=_SIZE_FORMAT, help="The frame size to request from a USB camera: 1280x720."),
]
CaptureRates = Annotated[
    list[str] | None,
    Option("--capture-rate", metavar=NUMBER_FORMAT, help="The frames per second to request from a USB camera."),
]
CaptureFormats = Annotated[
    list[str] | None,
    Option(
        "--capture-format", metavar="[CAMERA=]FOURCC", help="The pixel format to request from a USB camera: MJPG, YUYV."
    ),
]


def parse_cameras(
    sources: list[str],
    regions: list[str],
    common_options: dict[str, Any],
    find_on: Sequence[str] = (),
    **option_texts: list[str] | None,
) -> list["Camera"]:
    """Create cameras from command-line options. An option that names a camera overrides one that names none.

    Args:
        sources: Values of the form `[NAME=]SOURCE`.
        regions: Values of the form `[CAMERA/]NAME=X1,Y1,X2,Y2`.
        common_options: Keyword arguments for every `Camera`.
        find_on: The names of the cameras that find objects.
        **option_texts: For other parameters of `Camera`, values of the form `[CAMERA=]VALUE`. A capture option that
            names no camera applies to the devices.

    Returns:
        One camera for each source, not yet open.

    Raises:
        UsageError: A value is malformed or names no camera, or a name is used twice.
        DataError: `Camera` refuses a source or a value.
    """
    from ..runtime.camera import Camera
    from ..runtime.video.sources import detect_source_kind

    sources_by_name = _parse_sources(sources)
    options: dict[str, dict[str, Any]] = {name: {} for name in (_ALL_CAMERAS, *sources_by_name)}
    hint = f"The cameras are {format_names(sources_by_name)}." if sources_by_name else "Add --camera SOURCE."

    def split_camera_option(text: str, separator: str, flag: str) -> tuple[dict[str, Any], str]:
        name, value = _split_name(text, separator)
        if not sources_by_name or name not in options:
            raise UsageError(f"{text!r} applies to no camera. {hint}", code="camera_not_found", param_hint=flag)
        return options[name], value

    for name in find_on:
        if name not in sources_by_name:
            raise UsageError(f"There is no camera {name!r}. {hint}", code="camera_not_found", param_hint="--find-on")
        options[name]["find"] = True
    for option, texts in option_texts.items():
        flag = "--" + option.replace("_", "-")
        for text in texts or ():
            camera_options, value = split_camera_option(text, "=", flag)
            camera_options[option] = _parse_value(option, value, text, flag)
    for text in regions:
        camera_options, value = split_camera_option(text, "/", "--region")
        region_name, box = _parse_region(value, text)
        boxes = camera_options.setdefault("regions", {})
        if region_name in boxes:
            raise UsageError(
                f"Two regions are named {region_name!r}.", code="region_name_duplicate", param_hint="--region"
            )
        boxes[region_name] = box

    shared_options = common_options | options[_ALL_CAMERAS]
    devices = {name for name, source in sources_by_name.items() if detect_source_kind(source, name) == "device"}
    if devices:  # Without any device, `Camera` refuses the capture options.
        for option in [option for option in shared_options if option.startswith("capture_")]:
            value = shared_options.pop(option)
            for name in devices:
                options[name].setdefault(option, value)
    return [Camera(source, name=name, **shared_options | options[name]) for name, source in sources_by_name.items()]


def _split_name(text: str, separator: str) -> tuple[str, str]:
    """Return the camera name before `separator` and the rest of `text`, or an empty name and all of `text`."""
    from ..runtime.video.layout import NAME_PATTERN

    match = re.fullmatch(f"({NAME_PATTERN}){separator}(.*)", text, re.DOTALL)
    return (match[1], match[2]) if match else (_ALL_CAMERAS, text)


def _parse_sources(texts: list[str]) -> dict[str, str]:
    sources_by_name = {}
    for number, text in enumerate(texts, 1):
        name, source = ("", text) if os.path.isfile(text) else _split_name(text, "=")  # A file name may contain "=".
        name = name or f"camera{number}"
        if name in sources_by_name:
            raise UsageError(
                f"Two cameras have the same name, {name!r}. Give each its own.",
                code="camera_name_duplicate",
                param_hint="--camera",
            )
        sources_by_name[name] = source
    return sources_by_name


def _parse_region(value: str, option_text: str) -> tuple[str, list[int]]:
    try:
        name, box = value.split("=")
        return name, [int(coordinate) for coordinate in box.split(",")]
    except ValueError:
        raise UsageError(
            f"{option_text!r} is not {REGION_FORMAT} in whole pixels.",
            code="invalid_option_value",
            param_hint="--region",
        ) from None


def _parse_value(option: str, value: str, option_text: str, flag: str) -> float | str | tuple[int, int]:
    """Return `value` as the type of the `Camera` parameter `option`."""
    if option == "capture_format":
        return value
    try:
        if option == "capture_size":
            width, height = value.lower().split("x")
            return int(width), int(height)
        return float(value)
    except ValueError:
        expected = f"a size, {_SIZE_FORMAT}" if option == "capture_size" else f"a number, {NUMBER_FORMAT}"
        raise UsageError(f"{option_text!r} is not {expected}.", code="invalid_option_value", param_hint=flag) from None
