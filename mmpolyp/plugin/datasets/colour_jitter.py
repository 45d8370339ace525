"""torchvision's ``ColorJitter`` and a Gaussian blur, in OpenCV, for uint8 BGR images."""

import random
from collections.abc import Sequence

import cv2
import numpy as np

BGR_LUMA_WEIGHTS = np.array([0.114, 0.587, 0.299], np.float32)


def adjust_brightness(image: np.ndarray, delta: float) -> np.ndarray:
    """Scale every value by ``1 + delta``."""
    return cv2.convertScaleAbs(image, alpha=1 + delta)


def adjust_contrast(image: np.ndarray, delta: float) -> np.ndarray:
    """Scale each value's distance from the image's mean luma by ``1 + delta``."""
    mean_luma = float(BGR_LUMA_WEIGHTS @ cv2.mean(image)[:3])
    return cv2.addWeighted(image, 1 + delta, image, 0, -delta * mean_luma)


def adjust_saturation(image: np.ndarray, delta: float) -> np.ndarray:
    """Scale each value's distance from its pixel's luma by ``1 + delta``."""
    matrix = (1 + delta) * np.eye(3, dtype=np.float32) - delta * BGR_LUMA_WEIGHTS
    return cv2.transform(image, matrix)


def adjust_hue(image: np.ndarray, delta: float) -> np.ndarray:
    """Rotate the hue by ``delta``, a fraction of the full circle."""
    hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV_FULL)
    hsv[..., 0] += np.uint8(int(delta * 255) % 256)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR_FULL, dst=hsv)


def apply_colour_jitter(image: np.ndarray, max_deltas: Sequence[float]) -> np.ndarray:
    """Adjust brightness, contrast, saturation and hue in random order.

    ``max_deltas`` holds the maximum absolute ``delta`` of each, which is sampled uniformly.
    """
    functions = adjust_brightness, adjust_contrast, adjust_saturation, adjust_hue
    adjustments = list(zip(functions, max_deltas, strict=True))
    random.shuffle(adjustments)
    for adjust, max_delta in adjustments:
        if max_delta:
            image = adjust(image, random.uniform(-max_delta, max_delta))
    return image


def apply_gaussian_blur(image: np.ndarray, sigma: float) -> np.ndarray:
    """Blur with a Gaussian kernel whose standard deviation is ``sigma`` pixels."""
    kernel_size = (2 * round(2.5 * sigma) + 1,) * 2
    return cv2.GaussianBlur(image, kernel_size, sigma, borderType=cv2.BORDER_REPLICATE)
