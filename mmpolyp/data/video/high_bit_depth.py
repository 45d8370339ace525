"""Scaling 16-bit video frames, in which a camera may use only the low 10 or 12 bits."""

from typing import TYPE_CHECKING

import numpy as np

from mmpolyp.data.io.bit_depth import MAX_BIT_DEPTH

if TYPE_CHECKING:
    from av import VideoFormat, VideoFrame


def is_16_bit(pixel_format: 'VideoFormat') -> bool:
    """Return whether every component of ``pixel_format`` has 16 bits."""
    return {component.bits for component in pixel_format.components} == {MAX_BIT_DEPTH}


def find_max_sample(frame: 'VideoFrame') -> int:
    """Return the largest sample in any plane of a 16-bit frame."""
    return max(int(plane.max()) for plane in _get_plane_views(frame))


def scale_to_16_bits(frame: 'VideoFrame', bit_depth: int) -> 'VideoFrame':
    """Scale a 16-bit frame from its effective ``bit_depth`` to the full range.

    If ``bit_depth`` is 16, ``frame`` itself is returned, and may have any pixel format.
    """
    if bit_depth == MAX_BIT_DEPTH:
        return frame
    # A new frame, since the decoder may still use the original as a reference.
    scaled = type(frame)(frame.width, frame.height, frame.format.name)
    scaled.colorspace, scaled.color_range = frame.colorspace, frame.color_range
    for source, target in zip(_get_plane_views(frame), _get_plane_views(scaled), strict=True):
        target[:] = np.minimum(source, 2**bit_depth - 1) << (MAX_BIT_DEPTH - bit_depth)
    return scaled


def _get_plane_views(frame: 'VideoFrame') -> list[np.ndarray]:
    """Return a ``(height, width * components)`` uint16 view of each plane, without row padding."""
    dtype = '>u2' if frame.format.is_big_endian else '<u2'
    component_planes = [component.plane for component in frame.format.components]
    views = []
    for index, plane in enumerate(frame.planes):
        padded = np.frombuffer(plane, dtype).reshape(plane.height, -1)  # type: ignore[call-overload]
        views.append(padded[:, : plane.width * component_planes.count(index)])
    return views
