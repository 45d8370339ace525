"""The effective bit depth of 16-bit samples, in which cameras often store only 10 or 12 bits."""

MAX_BIT_DEPTH = 16
# Frames from which a recording's bit depth is inferred. All of its frames share one depth, so that
# a dark frame is not brightened.
BIT_DEPTH_SAMPLE_COUNT = 8
_COMMON_BIT_DEPTHS = 8, 10, 12, 14, MAX_BIT_DEPTH


def infer_bit_depth(max_value: int) -> int:
    """Return the smallest of 8, 10, 12, 14 and 16 bits that can represent ``max_value``."""
    return min(depth for depth in _COMMON_BIT_DEPTHS if depth >= int(max_value).bit_length())
