"""Data augmentation for detection: a random affine warp, colour jitter and Gaussian blur."""

import math
import random
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.structures.bbox import HorizontalBoxes, autocast_box_type
from mmengine.registry import TRANSFORMS

from mmpolyp.plugin.datasets import colour_jitter
from mmpolyp.plugin.datasets.polygons import (
    compute_visible_box,
    convert_box_to_polygon,
    filter_instances,
    warp_image,
)

# An instance is dropped unless more than this fraction of its area stays inside the image.
MIN_VISIBLE_FRACTION = 0.25


def warp_instances(results: dict[str, Any], matrix: np.ndarray, size: tuple[int, ...]) -> None:
    """Apply a (2, 3) affine ``matrix`` to the boxes and polygons in ``results``, in place.

    Instances that end up mostly outside an image of ``size`` (width, height) are dropped.
    """
    polygons = [convert_box_to_polygon(box) for box in results['gt_bboxes'].numpy()]
    for index, polygon in enumerate(results.get('gt_polygons', ())):
        if not np.isnan(polygon).any():
            polygons[index] = polygon
    boxes, visible_fractions = np.zeros((len(polygons), 4), np.float32), np.zeros(len(polygons))
    for index, polygon in enumerate(polygons):
        warped = polygon @ matrix[:, :2].T + matrix[:, 2]
        boxes[index], visible_fractions[index] = compute_visible_box(warped, size)
    results['gt_bboxes'] = HorizontalBoxes(boxes)
    if 'gt_polygons' in results:
        results['gt_polygons'] = results['gt_polygons'] @ matrix[:, :2].T + matrix[:, 2]
    areas = results['gt_bboxes'].areas.numpy()
    filter_instances(results, (visible_fractions > MIN_VISIBLE_FRACTION) & (areas >= 1))


@TRANSFORMS.register_module()
class RandomWarp(BaseTransform):
    """A random affine transform: resize, scale, translate, flip, transpose and rotate in one warp.

    Endoscopy has no canonical orientation, so all eight flips and transpositions are sampled.

    Args:
        size: Output (width, height). Defaults to the size of the input.
        zoom: Range of the scale factor, sampled log-uniformly.
        stretch: Maximum factor by which the aspect ratio changes.
        shift: Maximum translation beyond the slack that ``zoom`` leaves, as a fraction of the
            edge length.
        rotate_prob: Probability of a rotation by an arbitrary angle. Rotation enlarges a box
            without a mask, so it requires ``LoadLesions`` and applies only to images in which
            every instance has a mask.
    """

    def __init__(
        self,
        size: tuple[int, int] | None = None,
        zoom: tuple[float, float] = (0.6, 1.4),
        stretch: float = 1.25,
        shift: float = 0.1,
        rotate_prob: float = 0.0,
    ) -> None:
        self.size, self.zoom, self.stretch, self.shift = size, zoom, stretch, shift
        self.rotate_prob = rotate_prob

    def sample_matrix(
        self, input_size: np.ndarray, output_size: np.ndarray, angle_degrees: float
    ) -> np.ndarray:
        """Sample a (2, 3) affine matrix from input to output pixels. Sizes are (width, height)."""
        zoom = math.exp(random.uniform(*np.log(self.zoom)))
        axis_zooms = zoom * self.stretch ** (random.uniform(-0.5, 0.5) * np.array([1, -1]))
        flip = np.random.permutation(np.diag(np.random.choice([-1, 1], 2)))
        rotation = cv2.getRotationMatrix2D((0, 0), angle_degrees, 1)[:, :2]
        linear = (output_size * axis_zooms)[:, None] * (rotation @ flip) / input_size
        max_shift = np.abs(axis_zooms - 1) / 2 + self.shift
        centre = output_size * (0.5 + np.random.uniform(-max_shift, max_shift))
        return np.column_stack([linear, centre - linear @ input_size / 2])

    @autocast_box_type()
    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        return self.warp_sample(results, tuple(self.size or results['img'].shape[1::-1]))

    def warp_sample(self, results: dict[str, Any], output_size: tuple[int, ...]) -> dict[str, Any]:
        """Warp a sample to ``output_size`` (width, height), in place, and return it."""
        input_size = results['img'].shape[1::-1]
        has_masks = 'gt_polygons' in results and not np.isnan(results['gt_polygons']).any()
        should_rotate = has_masks and random.random() < self.rotate_prob
        angle_degrees = random.uniform(0, 90) if should_rotate else 0
        matrix = self.sample_matrix(np.array(input_size), np.array(output_size), angle_degrees)
        warp_instances(results, matrix, output_size)
        results['img'] = warp_image(results['img'], matrix, output_size)
        results['img_shape'] = output_size[::-1]
        return results


@TRANSFORMS.register_module()
class RandomLook(BaseTransform):
    """Colour jitter and Gaussian blur, which simulate other endoscopes and light sources.

    Args:
        jitter: Maximum change of brightness, contrast, saturation and hue, as in torchvision's
            ``ColorJitter``.
        blur_prob: Probability of a Gaussian blur.
    """

    def __init__(
        self,
        jitter: tuple[float, float, float, float] = (0.3, 0.3, 0.3, 0.03),
        blur_prob: float = 0.1,
    ) -> None:
        self.jitter, self.blur_prob = jitter, blur_prob

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image = results['img']
        if image.dtype != np.uint8:  # mmdet's PhotoMetricDistortion returns floats
            image = image.clip(0, 255).astype(np.uint8)
        image = colour_jitter.apply_colour_jitter(image, self.jitter)
        if random.random() < self.blur_prob:
            image = colour_jitter.apply_gaussian_blur(image, random.uniform(0.3, 1.5))
        results['img'] = image.astype(results['img'].dtype, copy=False)
        return results
