"""Augmentation with video artifacts: motion blur, specular glare, compression and red-outs.

These are common in video, and rare in the still images that are selected for labelling.
"""

import random
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.registry import TRANSFORMS

from mmpolyp.plugin.datasets.polygons import filter_instances

MAX_BLUR_LENGTH = 0.05  # as a fraction of the image width
GLARE_RADIUS_RANGE = (0.005, 0.04)  # as a fraction of the image width
MAX_GLARE_COUNT = 8
JPEG_QUALITY_RANGE = (15, 70)
RED_OUT_BGR_GAINS = (0.45, 0.55, 1.3)


def add_motion_blur(image: np.ndarray) -> np.ndarray:
    """Convolve the image with a line of random length and direction."""
    radius = random.randint(1, max(1, round(MAX_BLUR_LENGTH * image.shape[1] / 2)))
    angle = random.uniform(0, np.pi)
    x, y = round(radius * np.cos(angle)), round(radius * np.sin(angle))
    kernel = np.zeros((2 * radius + 1, 2 * radius + 1), np.float32)
    cv2.line(kernel, (radius - x, radius - y), (radius + x, radius + y), 1)
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def add_glare(image: np.ndarray) -> np.ndarray:
    """Add a cluster of specular highlights, like those of the light source on wet mucosa."""
    height, width = image.shape[:2]
    highlights = np.zeros((height, width), np.uint8)
    cluster_centre = np.random.uniform(0.2, 0.8, 2)
    min_log_radius, max_log_radius = np.log(GLARE_RADIUS_RANGE)
    for _ in range(random.randint(1, MAX_GLARE_COUNT)):
        centre = np.random.normal(cluster_centre, 0.08) * (width, height)
        axes = 2 * width * np.exp(np.random.uniform(min_log_radius, max_log_radius, 2))
        cv2.ellipse(highlights, (centre.tolist(), axes.tolist(), random.uniform(0, 180)), 255, -1)
    highlights = cv2.GaussianBlur(highlights, (0, 0), random.uniform(0.5, 2))
    return cv2.add(image, cv2.cvtColor(highlights, cv2.COLOR_GRAY2BGR))


def add_compression_artifacts(image: np.ndarray) -> np.ndarray:
    """Downscale, JPEG-compress and upscale the image, to simulate a video recorder."""
    scale = random.uniform(0.5, 1)
    downscaled = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    quality = random.randint(*JPEG_QUALITY_RANGE)
    _, encoded = cv2.imencode('.jpg', downscaled, [cv2.IMWRITE_JPEG_QUALITY, quality])
    decoded: Any = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
    return cv2.resize(decoded, image.shape[1::-1])


def simulate_red_out(image: np.ndarray) -> np.ndarray:
    """Return a smooth red image, like the view when the lens touches the mucosa."""
    grid_size = random.randint(2, 4)
    grid = cv2.resize(image, (grid_size, grid_size), interpolation=cv2.INTER_AREA)
    grid = cv2.transform(grid, np.diag(RED_OUT_BGR_GAINS) * random.uniform(0.8, 1.5))
    return cv2.resize(grid, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)


@TRANSFORMS.register_module()
class RandomVideoLook(BaseTransform):
    """Random video artifacts, each applied independently with its own probability.

    A red-out replaces the image, and removes all of its instances.
    """

    def __init__(
        self,
        glare_prob: float = 0.15,
        motion_prob: float = 0.1,
        compression_prob: float = 0.15,
        red_out_prob: float = 0.01,
    ) -> None:
        self.artifacts = (
            (add_glare, glare_prob),
            (add_motion_blur, motion_prob),
            (add_compression_artifacts, compression_prob),
        )
        self.red_out_prob = red_out_prob

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if random.random() < self.red_out_prob:
            results['img'] = simulate_red_out(results['img'])
            filter_instances(results, np.zeros(len(results['gt_bboxes']), bool))
        for add_artifact, prob in self.artifacts:
            if random.random() < prob:
                results['img'] = add_artifact(results['img'])
        return results
