"""Multi-view augmentation for self-supervised pre-training."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmengine.registry import TRANSFORMS
from mmpretrain.structures import DataSample

from mmpolyp.data.fov.network_input import find_input_region
from mmpolyp.plugin.datasets import colour_jitter
from mmpolyp.utils.resizing import resize_image

MAX_ASPECT_RATIO = 4 / 3
META_KEYS = ('img_path', 'sample_idx', 'video', 'time', 'pool_size')


def crop_side_panel(frame: np.ndarray) -> np.ndarray:
    """Crop ``frame`` to the region that a detector receives."""
    x1, y1, x2, y2 = find_input_region(frame)
    return frame[y1:y2, x1:x2]


def sample_crop(height: int, width: int, scale: tuple[float, float]) -> tuple[slice, slice]:
    """Sample the row and column slices of torchvision's ``RandomResizedCrop``.

    ``scale`` is the range of the crop's area, as a fraction of the image's.
    """
    for _ in range(10):
        area = height * width * random.uniform(*scale)
        ratio = MAX_ASPECT_RATIO ** random.uniform(-1, 1)
        crop_height, crop_width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < crop_height <= height and 0 < crop_width <= width:
            top = random.randint(0, height - crop_height)
            left = random.randint(0, width - crop_width)
            break
    else:  # fall back to a centre crop
        crop_height = min(height, round(width * MAX_ASPECT_RATIO))
        crop_width = min(width, round(height * MAX_ASPECT_RATIO))
        top, left = (height - crop_height) // 2, (width - crop_width) // 2
    return slice(top, top + crop_height), slice(left, left + crop_width)


@dataclass
class RandomView:
    """One view: random resized crop, colour jitter, greyscale, blur, solarisation and flip.

    It maps a uint8 (H, W, 3) array to a uint8 (3, size, size) tensor. The defaults are SimSiam's.
    The field names are the config keys of ``TwoViews`` and ``ManyViews``.

    Attributes:
        scale: Range of the crop's area, as a fraction of the image's.
        jitter: Maximum change of brightness, contrast, saturation and hue.
        sigma: Range of the blur's standard deviation, in pixels.
    """

    size: int = 224
    scale: tuple[float, float] = (0.2, 1.0)
    jitter: tuple[float, float, float, float] = (0.4, 0.4, 0.4, 0.1)
    jitter_prob: float = 0.8
    grey_prob: float = 0.2
    blur_prob: float = 0.5
    sigma: tuple[float, float] = (0.1, 2.0)
    solarize_prob: float = 0.0

    def __call__(self, image: np.ndarray) -> torch.Tensor:
        crop = sample_crop(image.shape[0], image.shape[1], self.scale)
        view = resize_image(image[crop], (self.size, self.size))
        if random.random() < self.jitter_prob:
            view = colour_jitter.apply_colour_jitter(view, self.jitter)
        if random.random() < self.grey_prob:
            view = cv2.cvtColor(view, cv2.COLOR_BGR2GRAY)
        if random.random() < self.blur_prob:
            view = colour_jitter.apply_gaussian_blur(view, random.uniform(*self.sigma))
        if random.random() < self.solarize_prob:
            view = np.minimum(view, 255 - view)
        if random.random() < 0.5:
            view = cv2.flip(view, 1)
        return torch.from_numpy(np.atleast_3d(view)).permute(2, 0, 1).expand(3, -1, -1)


@TRANSFORMS.register_module()
class ManyViews(BaseTransform):
    """A replacement for mmpretrain's ``MultiView`` followed by ``PackInputs``.

    The second view is taken from the ``neighbour`` frame if the dataset supplies one.

    Args:
        views: The keyword arguments of ``RandomView`` for each view.
    """

    def __init__(self, views: Sequence[dict[str, Any]]) -> None:
        self.views = [RandomView(**kwargs) for kwargs in views]

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        images = [crop_side_panel(results['img'])] * len(self.views)
        if 'neighbour' in results:
            images[1] = crop_side_panel(results['neighbour'])
        views = [view(image) for view, image in zip(self.views, images, strict=True)]
        sample = DataSample(metainfo={key: results[key] for key in META_KEYS if key in results})
        return {'inputs': views, 'data_samples': sample}


@TRANSFORMS.register_module()
class TwoViews(ManyViews):
    """``ManyViews`` with two views, both with the given ``RandomView`` arguments."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__([kwargs, kwargs])
