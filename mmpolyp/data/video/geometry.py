"""The display geometry of a video: its pixel aspect ratio, rotation and flips."""

import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np

from mmpolyp.structures.boxes import Box
from mmpolyp.utils.resizing import Size

if TYPE_CHECKING:
    from av import VideoFrame


@dataclass(frozen=True, kw_only=True)
class DisplayGeometry:
    """The transform from stored to display pixels. The default is the identity.

    Its steps apply in the order of the fields.
    """

    pixel_aspect_ratio: float = 1  # a stored pixel's width over its height
    transpose: bool = False
    flip_horizontal: bool = False
    flip_vertical: bool = False

    @classmethod
    def from_frame(cls, frame: 'VideoFrame', pixel_aspect_ratio: float) -> 'DisplayGeometry':
        """Read the frame's display matrix, rounded to a multiple of 90 degrees."""
        matrix = frame.side_data.get('DISPLAYMATRIX')
        if matrix is None:
            return cls(pixel_aspect_ratio=pixel_aspect_ratio)
        # The matrix maps (x, y) to (a x + c y, b x + d y).
        a, b, _, c, d = struct.unpack_from('5i', bytes(matrix))
        transpose = abs(b) > abs(a)
        return cls(
            pixel_aspect_ratio=pixel_aspect_ratio,
            transpose=transpose,
            flip_horizontal=(c if transpose else a) < 0,
            flip_vertical=(b if transpose else d) < 0,
        )

    def get_display_size(self, stored_width: int, stored_height: int) -> Size:
        """Return the width and height at which a frame of the stored size is displayed."""
        stretched_width = max(1, round(stored_width * self.pixel_aspect_ratio))
        return self.transpose_size((stretched_width, stored_height))

    def transpose_size(self, size: Size) -> Size:
        """Swap width and height if the geometry transposes. This is its own inverse."""
        return size[::-1] if self.transpose else size

    def map_box_to_stored(self, box: Box, display_size: Size) -> Box:
        """Map ``(x1, y1, x2, y2)`` from display to stored pixels. It stays at least 1 wide."""
        x1, y1, x2, y2 = box
        width, height = display_size
        if self.flip_horizontal:
            x1, x2 = width - x2, width - x1
        if self.flip_vertical:
            y1, y2 = height - y2, height - y1
        if self.transpose:
            x1, y1, x2, y2 = y1, x1, y2, x2
        left = int(x1 / self.pixel_aspect_ratio)
        return left, y1, max(round(x2 / self.pixel_aspect_ratio), left + 1), y2

    def orient_image(self, image: np.ndarray) -> np.ndarray:
        """Transpose and flip an image from the stored to the display orientation."""
        if self.transpose:
            image = cv2.transpose(image)
        if self.flip_horizontal:
            image = cv2.flip(image, 1)
        if self.flip_vertical:
            image = cv2.flip(image, 0)
        return image
