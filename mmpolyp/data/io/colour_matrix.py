"""The matrices that convert YUV to BGR."""

from functools import cache

import numpy as np

# The weights of red and blue in luma
BT601_WEIGHTS, BT709_WEIGHTS, BT2020_WEIGHTS = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
_LIMITED_RANGE_SPANS = (219, 224, 224)  # levels of Y, U and V
_LIMITED_RANGE_BLACK_LEVEL = 16
_NEUTRAL_CHROMA_LEVEL = 128


@cache
def build_colour_matrix(
    is_full_range: bool, luma_weights: tuple[float, float] = BT601_WEIGHTS
) -> np.ndarray:
    """Return the ``(3, 4)`` affine matrix from 8-bit YUV to BGR."""
    red, blue = luma_weights
    green = 1 - red - blue
    u_gain, v_gain = 2 - 2 * blue, 2 - 2 * red
    matrix = np.array(
        [[1, u_gain, 0], [1, -u_gain * blue / green, -v_gain * red / green], [1, 0, v_gain]]
    )
    if not is_full_range:
        matrix *= 255 / np.array(_LIMITED_RANGE_SPANS)
    black_level = 0 if is_full_range else _LIMITED_RANGE_BLACK_LEVEL
    black_yuv = [black_level, _NEUTRAL_CHROMA_LEVEL, _NEUTRAL_CHROMA_LEVEL]
    return np.column_stack([matrix, -matrix @ black_yuv])
