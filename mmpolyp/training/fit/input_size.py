"""Choosing the student's input size from the sizes of the labelled lesions."""

import math
from itertools import compress

import numpy as np

from mmpolyp.data.fov.network_input import find_input_region
from mmpolyp.data.io.images import read_image
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.coco_sets import select_coco_subset
from mmpolyp.training.fit.previous_run import PreviousRun

SIZE_STEP = 32  # the largest stride of a backbone
MIN_LESION_PIXELS = 32  # the edge length in the input of the lesion at the tenth percentile
MAX_SIZE_INCREASE = 64  # in pixels, with --from: a short run can adapt to this much
FOV_SAMPLE_COUNT = 16  # the images on which the field of view is measured


def choose_input_size(train_set: Coco, min_size: int, max_size: int) -> int:
    """Return the input size at which small lesions span a few cells of the finest feature map."""
    images = [image for image in train_set['images'] if image.get('width')]  # a pool's have none
    image_areas = {image['id']: image['width'] * image['height'] for image in images}
    area_fractions = [
        box['bbox'][2] * box['bbox'][3] / image_areas[box['image_id']]
        for box in train_set['annotations']
    ]
    small_fraction = np.percentile(area_fractions, 10) / _measure_fov_fraction(images)
    ideal_size = MIN_LESION_PIXELS / math.sqrt(small_fraction)
    sizes = range(min_size, max(min_size, max_size) + 1, SIZE_STEP)
    return min(sizes, key=lambda size: abs(size - ideal_size))


def choose_continued_input_size(
    train_set: Coco, previous_run: PreviousRun, min_size: int, max_size: int
) -> int:
    """Return the previous model's size, or a larger one for small lesions in the new images."""
    size, is_new = max(previous_run.metadata.size), previous_run.get_new_image_mask(train_set)
    new_set = select_coco_subset(train_set, compress(train_set['images'], is_new))
    if not new_set['annotations']:
        return size
    new_size = choose_input_size(new_set, min_size, max_size)
    return size if new_size == min_size else min(max(size, new_size), size + MAX_SIZE_INCREASE)


def _measure_fov_fraction(images: list[dict]) -> float:
    """Return the median fraction of an image's area that is cropped as the network's input."""
    fractions = []
    for image in images[:: math.ceil(len(images) / FOV_SAMPLE_COUNT)]:
        frame = read_image(image['file_name'])
        x1, y1, x2, y2 = find_input_region(frame)
        fractions.append((x2 - x1) * (y2 - y1) / (frame.shape[0] * frame.shape[1]))
    return float(np.median(fractions))
