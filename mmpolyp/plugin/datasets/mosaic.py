"""Mosaic augmentation (Bochkovskiy et al., 2020), which makes lesions smaller."""

import random
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from mmdet.structures.bbox import HorizontalBoxes, autocast_box_type
from mmengine.registry import TRANSFORMS

from mmpolyp.plugin.datasets.augmentation import RandomWarp
from mmpolyp.plugin.datasets.loading import set_cropped_image
from mmpolyp.plugin.datasets.polygons import INSTANCE_KEYS

CENTRE_RANGE = (0.3, 0.7)  # of the point where the tiles meet, as a fraction of the edge length
MIN_WARP_SCALE = 0.55  # an image that shrinks more is first halved, to avoid aliasing


@TRANSFORMS.register_module()
class RandomMosaic(RandomWarp):
    """A ``RandomWarp`` that sometimes tiles the output with four images, each warped separately.

    ``LesionDataset`` supplies the other three. With another dataset this is ``RandomWarp``.

    Args:
        mosaic_prob: Probability of a mosaic.
        kwargs: Those of ``RandomWarp``.
    """

    def __init__(self, mosaic_prob: float = 0.3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mosaic_prob = mosaic_prob
        self.load_random_sample: Callable[[], dict[str, Any]] | None = None

    def warp_tile(self, results: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
        """Warp a sample to ``size`` (width, height), in place, and return it."""
        height, width = results['img'].shape[:2]
        if max(size) < MIN_WARP_SCALE * max(height, width):
            halved = cv2.resize(results['img'], (-(-width // 2), -(-height // 2)))
            set_cropped_image(results, halved, (0, 0, width, height))
        return self.warp_sample(results, size)

    @autocast_box_type()
    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if not (self.load_random_sample and random.random() < self.mosaic_prob):
            return super().transform(results)
        width, height = self.size or results['img'].shape[1::-1]
        x, y = (int(length * random.uniform(*CENTRE_RANGE)) for length in (width, height))
        regions = (0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)
        tiles = [results, *(self.load_random_sample() for _ in regions[1:])]
        image = np.empty((height, width, 3), results['img'].dtype)
        for tile, (x1, y1, x2, y2) in zip(tiles, regions, strict=True):
            image[y1:y2, x1:x2] = self.warp_tile(tile, (x2 - x1, y2 - y1))['img']
            tile['gt_bboxes'] = tile['gt_bboxes'].numpy() + np.array([x1, y1, x1, y1], np.float32)
            if 'gt_polygons' in tile:
                tile['gt_polygons'] = tile['gt_polygons'] + (x1, y1)
        for key in results.keys() & INSTANCE_KEYS:
            results[key] = np.concatenate([tile[key] for tile in tiles])
        boxes = HorizontalBoxes(results['gt_bboxes'])
        results.update(img=image, img_shape=(height, width), gt_bboxes=boxes)
        return results
