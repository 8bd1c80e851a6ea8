"""The layout of a camera: its regions, and whether objects are detected in them."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

from ..common.formatting import format_names
from ..errors import DataError, NotFoundError, PictureError
from .geometry import Box, Size, scale_box

FULL_FRAME_REGION = "frame"  # The name of the only region of a camera that was given none.
NAME_PATTERN = r"[A-Za-z0-9_-]{1,64}"  # Of a camera. Such a name is safe in a URL and in an MQTT topic.
_MAX_REGION_NAME_LENGTH = 64


@dataclass(frozen=True)
class Layout:
    """The settings of a camera that can change while it runs.

    Attributes:
        regions: The box of each region by name. None stands for the full frame.
        find: Whether objects are detected and tracked. Otherwise each region is classified as a whole.
        size: The (width, height) of the frame that the boxes refer to. If it is None, each box refers to the first
            frame that contains it.
        region_ids: The id of each region by name, which a renamed region keeps. The default is its name.
    """

    regions: Mapping[str, Box | None]
    find: bool
    size: Size | None = None
    region_ids: Mapping[str, str] = field(default_factory=dict)
    _first_sizes: dict[str, Size] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "region_ids", {name: self.region_ids.get(name, name) for name in self.regions})

    @classmethod
    def from_options(
        cls,
        regions: Mapping[str, Sequence[int]] | None,
        find: bool,
        size: Sequence[int] | None = None,
        region_ids: Mapping[str, str] | None = None,
    ) -> "Layout":
        """Build a layout from user input.

        Args:
            regions: (x1, y1, x2, y2) in pixels, by name. If there are none, the full frame is the only region.
            find: Whether objects are detected and tracked.
            size: The (width, height) of the frame that `regions` refer to, if it is known.
            region_ids: The ids of regions by name. The default for each is its name.

        Returns:
            The validated layout.

        Raises:
            DataError: A name or a box is invalid.
        """
        boxes: dict[str, Box | None] = {}
        for name, box in (regions or {}).items():
            if normalize_region_name(name) in boxes:
                raise DataError(f"Two regions are named {name!r}. Rename one.", code="region_name_duplicate", name=name)
            boxes[normalize_region_name(name)] = _validate_box(box)
        ids = {normalize_region_name(name): str(region_id) for name, region_id in (region_ids or {}).items()}
        frame_size = _validate_box((0, 0, *size))[2:] if size is not None and boxes else None
        return cls(boxes or {FULL_FRAME_REGION: None}, find, frame_size, ids)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Layout":
        """Return the layout that `to_bytes` serialized as `content`, or raise `DataError` if it is invalid."""
        try:
            return cls.from_options(**json.loads(content))
        except (ValueError, TypeError, AttributeError) as error:
            raise DataError(
                f"A camera's saved layout cannot be read: {error}. Set it again, or delete it.",
                code="layout_corrupt",
                cause=str(error),
            ) from error

    def to_bytes(self) -> bytes:
        """Return the JSON form that is stored in the state."""
        regions = {name: box for name, box in self.regions.items() if box}
        return json.dumps(
            {"regions": regions, "find": self.find, "size": self.size, "region_ids": self.region_ids}
        ).encode()

    def scale_region(self, region: str, frame_size: Size) -> Box | None:
        """Return the box of `region` in a frame of `frame_size`, or None if it is the full frame."""
        box = self.regions[region]
        if box is None:
            return None
        if box[2] <= frame_size[0] and box[3] <= frame_size[1]:
            self._first_sizes.setdefault(region, frame_size)
        width, height = self.size or self._first_sizes.get(region, frame_size)
        x1, y1, x2, y2 = scale_box(box, frame_size[0] / width, frame_size[1] / height)
        if x1 == x2:  # The box keeps at least one pixel.
            x1, x2 = max(x2 - 1, 0), max(x2, 1)
        if y1 == y2:
            y1, y2 = max(y2 - 1, 0), max(y2, 1)
        return x1, y1, x2, y2

    def resolve_box(self, region: str, frame_size: Size, camera: str) -> Box:
        """Return the box of a region, scaled to a frame.

        Args:
            region: The name of the region.
            frame_size: The (width, height) of the frame.
            camera: The name of the camera, for error messages.

        Raises:
            NotFoundError: The layout has no such region.
            PictureError: The region extends outside the frame.
        """
        if region not in self.regions:
            raise NotFoundError(
                f"Camera {camera!r} has no region {region!r}. Use {format_names(self.regions)}.",
                code="region_not_found",
                camera=camera,
                region=region,
                regions=list(self.regions),
            )
        width, height = frame_size
        box = self.scale_region(region, frame_size) or (0, 0, width, height)
        if box[2] > width or box[3] > height:
            raise PictureError(
                f"Region {region!r} {box} extends outside the {width} x {height} frame of camera {camera!r}. "
                "Give (x1, y1, x2, y2) in pixels of that frame.",
                code="region_outside_frame",
                camera=camera,
                region=region,
                box=list(box),
                width=width,
                height=height,
            )
        return box


def validate_camera_name(name: str) -> str:
    """Return `name`, or raise `DataError` if it does not match `NAME_PATTERN`."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise DataError(
            f"{name!r} cannot name a camera. Use up to 64 of the letters A to Z, digits, - and _.",
            code="identifier_invalid",
            name=name,
            kind="camera",
        )
    return name


def normalize_region_name(name: str) -> str:
    """Return `name` in NFC, or raise `DataError` unless it consists of letters and digits of any script, - and _."""
    name = unicodedata.normalize("NFC", name)
    has_valid_characters = all(character in "-_" or unicodedata.category(character)[0] in "LMN" for character in name)
    if not has_valid_characters or not 0 < len(name) <= _MAX_REGION_NAME_LENGTH:
        raise DataError(
            f"{name!r} cannot name a region. Use up to {_MAX_REGION_NAME_LENGTH} letters, digits, - and _.",
            code="identifier_invalid",
            name=name,
            kind="region",
        )
    return name


def _validate_box(box: Sequence[int]) -> Box:
    is_integral = len(box) == 4 and all(isinstance(value, Integral) for value in box)
    if not (is_integral and 0 <= box[0] < box[2] and 0 <= box[1] < box[3]):
        raise DataError(
            f"A region must be (x1, y1, x2, y2) in whole pixels, with x1 < x2 and y1 < y2, not {tuple(box)}.",
            code="region_invalid",
            box=repr(tuple(box)),
        )
    x1, y1, x2, y2 = map(int, box)
    return x1, y1, x2, y2
