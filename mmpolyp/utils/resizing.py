"""Anti-aliased image resizing."""

import cv2
import numpy as np

Size = tuple[int, int]  # width, height


def limit_size(width: int, height: int, max_size: int) -> Size:
    """Return the (width, height) with the same aspect ratio and no edge over ``max_size``."""
    scale = min(1, max_size / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize to (width, height) without aliasing. Repeated halving is faster than INTER_AREA."""
    while True:
        height, width = image.shape[:2]
        x_divisor, y_divisor = 1 + (width >= 2 * size[0]), 1 + (height >= 2 * size[1])
        if x_divisor == y_divisor == 1:
            return cv2.resize(image, size)
        image = cv2.resize(image, (width // x_divisor, height // y_divisor))


def downscale_image(image: np.ndarray, max_size: int) -> np.ndarray:
    """Return ``image`` with no edge longer than ``max_size`` pixels."""
    return resize_image(image, limit_size(image.shape[1], image.shape[0], max_size))
