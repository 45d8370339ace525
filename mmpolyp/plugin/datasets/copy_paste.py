"""Copy-paste augmentation of lesions: Ghiasi et al., "Simple Copy-Paste", CVPR 2021."""

import math
import random
from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.structures.bbox import HorizontalBoxes, autocast_box_type
from mmengine.registry import TRANSFORMS

from mmpolyp.data.io.images import read_image
from mmpolyp.plugin.datasets.polygons import (
    compute_bounding_box,
    extract_polygon,
    inscribe_ellipse,
    warp_image,
)
from mmpolyp.utils.resizing import resize_image

MAX_PATCH_SIZE = 128  # longer edge of a cached patch, in pixels
CONTEXT_FRACTION = 0.15  # margin around the lesion in a patch, as a fraction of the lesion's size
MIN_BORDER_DISTANCE = 0.02  # as a fraction of the frame; a lesion nearer to it may be truncated
MIN_PSEUDO_LABEL_SCORE = 0.6  # for a pseudo-label to be copied
MAX_SOURCES_PER_CLASS = 1000
BLACK_THRESHOLD = 25  # a pixel with all channels below this shows no mucosa
MAX_BLACK_FRACTION = 0.05  # of the region that a patch is pasted onto
COLOUR_MATCH_EXPONENT = 0.8  # 0 keeps a patch's mean colour, and 1 matches the destination's
MAX_PLACEMENT_ATTEMPTS = 5


class PasteSource(NamedTuple):
    """A lesion that can be copied: the path of its image, and its polygon in that image."""

    path: str
    polygon: np.ndarray


class PasteSourceMixin:
    """A mixin for mmengine datasets that supplies their lesions to ``PasteLesions``."""

    @cached_property
    def paste_sources(self: Any) -> dict[int, list[PasteSource]]:
        """By label, the confident lesions that do not touch the image border."""
        sources: dict[int, list[PasteSource]] = defaultdict(list)
        for index in np.random.default_rng(0).permutation(len(self)).tolist():
            record = self.get_data_info(index)
            if record.get('is_extra'):  # a pseudo-label's errors would be multiplied
                continue
            image_size = np.array([record['width'], record['height']])
            for instance in record['instances']:
                top_left, bottom_right = np.reshape(instance['bbox'], (2, 2)) / image_size
                class_sources = sources[instance['bbox_label']]
                is_eligible = (
                    top_left.min() > MIN_BORDER_DISTANCE
                    and bottom_right.max() < 1 - MIN_BORDER_DISTANCE
                    and instance.get('score', 1) >= MIN_PSEUDO_LABEL_SCORE
                    and not instance['ignore_flag']
                    and len(class_sources) < MAX_SOURCES_PER_CLASS
                )
                if is_eligible:
                    if (polygon := extract_polygon(instance)) is None:
                        polygon = inscribe_ellipse(instance['bbox'])
                    class_sources.append(PasteSource(record['img_path'], polygon))
        return {label: class_sources for label, class_sources in sources.items() if class_sources}

    def prepare_data(self: Any, index: int) -> Any:
        # Set on the transform, not in the results dict, which mmdet's CachedMosaic deep-copies.
        for transform in self.pipeline.transforms:
            if isinstance(transform, PasteLesions):
                transform.sources = self.paste_sources
        return self.pipeline(self.get_data_info(index))


def read_patch(source: PasteSource) -> tuple[np.ndarray, np.ndarray]:
    """Return a downscaled crop of the lesion with its context, and the polygon in that crop."""
    image = read_image(source.path)
    top_left, bottom_right = compute_bounding_box(source.polygon).reshape(2, 2)
    margin = CONTEXT_FRACTION * (bottom_right - top_left) + 1
    x1, y1 = (top_left - margin).clip(0).astype(int)
    x2, y2 = (bottom_right + margin).astype(int)
    patch = image[y1:y2, x1:x2]
    size = np.array(patch.shape[1::-1])
    width, height = np.ceil(size * min(1, MAX_PATCH_SIZE / size.max())).astype(int).tolist()
    return resize_image(patch, (width, height)), (source.polygon - (x1, y1)) * (
        width,
        height,
    ) / size


def rotate_and_resize_patch(
    patch: np.ndarray, polygon: np.ndarray, lesion_size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Rotate a patch and its polygon by a random angle, and resize both.

    ``lesion_size`` is the longer edge of the rotated polygon's box, in pixels.
    """
    linear = cv2.getRotationMatrix2D((0, 0), random.uniform(0, 360), 1)[:, :2]
    linear *= lesion_size / np.ptp(polygon @ linear.T, axis=0).max()
    rotated = polygon @ linear.T
    margin = CONTEXT_FRACTION * lesion_size + 1
    translation = margin - rotated.min(0)
    width, height = np.ceil(rotated.max(0) + translation + margin).astype(int).tolist()
    matrix = np.column_stack([linear, translation])
    patch = warp_image(patch, matrix, (width, height), borderMode=cv2.BORDER_REFLECT)
    return patch, rotated + translation


def blend_patch(destination: np.ndarray, patch: np.ndarray, polygon: np.ndarray) -> None:
    """Alpha-blend the pixels of ``patch`` inside ``polygon`` into ``destination``, in place.

    Both images have the same shape. The edge is feathered, and the mean colour is matched.
    """
    alpha = np.zeros(patch.shape[:2], np.float32)
    cv2.fillPoly(alpha, [(polygon - 0.5).round().astype(np.int32)], 1)
    alpha = cv2.GaussianBlur(alpha, (0, 0), random.uniform(0.01, 0.03) * max(alpha.shape))
    gain = (np.add(cv2.mean(destination), 1) / np.add(cv2.mean(patch), 1)) ** COLOUR_MATCH_EXPONENT
    matched = cv2.transform(patch, np.diag(gain[:3]))
    destination[:] = cv2.blendLinear(matched, destination, alpha, 1 - alpha)


def sample_free_box(image: np.ndarray, gt_boxes: np.ndarray, size: np.ndarray) -> np.ndarray | None:
    """Sample an (x1, y1, x2, y2) box of ``size`` that avoids ``gt_boxes`` and black pixels.

    Returns None if ``MAX_PLACEMENT_ATTEMPTS`` samples all fail.
    """
    max_offset = image.shape[1::-1] - size
    if max_offset.min() <= 0:
        return None
    for _ in range(MAX_PLACEMENT_ATTEMPTS):
        top_left = np.random.randint(max_offset)
        x1, y1, x2, y2 = box = np.append(top_left, top_left + size)
        if ((gt_boxes[:, :2] < box[2:]) & (gt_boxes[:, 2:] > box[:2])).all(1).any():
            continue
        if (image[y1:y2:4, x1:x2:4].max(2) < BLACK_THRESHOLD).mean() < MAX_BLACK_FRACTION:
            return box
    return None


@TRANSFORMS.register_module()
class PasteLesions(BaseTransform):
    """Copy-paste augmentation: pastes the dataset's lesions, rotated and resized, onto mucosa.

    Requires ``LoadLesions``. Classes are sampled uniformly. A lesion without a mask is cut out as
    the ellipse inside its box.

    Args:
        prob: Probability of pasting into an image.
        most: Maximum number of lesions pasted into one image.
        size: Range of a lesion's longer edge, as a fraction of the image's shorter edge.
    """

    def __init__(
        self, prob: float = 0.4, most: int = 2, size: tuple[float, float] = (0.1, 0.4)
    ) -> None:
        self.prob, self.max_count, self.size_range = prob, most, size
        self.sources: dict[int, list[PasteSource]] = {}  # set by PasteSourceMixin
        self.patch_cache: dict[tuple[str, bytes], tuple[np.ndarray, np.ndarray]] = {}

    def load_patch(self, source: PasteSource) -> tuple[np.ndarray, np.ndarray]:
        """Return ``read_patch(source)``, cached in memory."""
        key = source.path, source.polygon.tobytes()
        if key not in self.patch_cache:
            self.patch_cache[key] = read_patch(source)
        return self.patch_cache[key]

    def paste_lesion(self, results: dict[str, Any], source: PasteSource, label: int) -> None:
        """Add one lesion to the image and annotations in ``results``, if there is room for it."""
        image, gt_boxes = results['img'], results['gt_bboxes'].numpy()
        lesion_size = min(image.shape[:2]) * math.exp(random.uniform(*np.log(self.size_range)))
        patch, polygon = rotate_and_resize_patch(*self.load_patch(source), lesion_size)
        if (box := sample_free_box(image, gt_boxes, np.array(patch.shape[1::-1]))) is None:
            return
        x1, y1, x2, y2 = box
        blend_patch(image[y1:y2, x1:x2], patch, polygon)
        polygons = (polygon + box[:2])[None].astype(np.float32)
        gt_boxes = np.vstack([gt_boxes, compute_bounding_box(polygons)])
        results['gt_bboxes'] = HorizontalBoxes(gt_boxes)
        results['gt_polygons'] = np.vstack([results['gt_polygons'], polygons])
        results['gt_bboxes_labels'] = np.append(results['gt_bboxes_labels'], label)
        results['gt_ignore_flags'] = np.append(results['gt_ignore_flags'], False)

    @autocast_box_type()
    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if self.sources and random.random() < self.prob:
            for label in random.choices(sorted(self.sources), k=random.randint(1, self.max_count)):
                self.paste_lesion(results, random.choice(self.sources[label]), label)
        return results
