"""Transforms that load images, and crop and resize them as the exported model does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil
from mmcv.transforms import BaseTransform
from mmdet.structures.bbox import autocast_box_type
from mmengine.registry import TRANSFORMS

from mmpolyp.data.fov.field_of_view import crop_and_resize
from mmpolyp.data.fov.network_input import NetworkInput, find_input_region
from mmpolyp.data.io.images import read_image
from mmpolyp.plugin.datasets.polygons import filter_instances
from mmpolyp.structures.boxes import Box
from mmpolyp.utils.resizing import Size, limit_size
from mmpolyp.utils.threads import map_in_threads

MAX_CACHE_MEMORY_FRACTION = 0.25  # of the available memory


def set_cropped_image(results: dict[str, Any], image: np.ndarray, region: Box) -> dict[str, Any]:
    """Store ``image``, a resized crop of ``region``, in ``results``, and map the annotations to it.

    Instances entirely outside ``region`` are dropped. Returns ``results``.
    """
    x1, y1, x2, y2 = region
    height, width = image.shape[:2]
    scale_factor = (width / (x2 - x1), height / (y2 - y1))
    results.update(
        img=image, img_shape=(height, width), scale_factor=scale_factor, crop_origin=(x1, y1)
    )
    if (boxes := results.get('gt_bboxes')) is not None:
        boxes.translate_((-x1, -y1))
        boxes.rescale_(scale_factor)
        boxes.clip_((height, width))
        if 'gt_polygons' in results:
            results['gt_polygons'] = (results['gt_polygons'] - (x1, y1)) * scale_factor
        filter_instances(results, (boxes.areas > 0).numpy())
    return results


@TRANSFORMS.register_module()
class LoadFrame(BaseTransform):
    """A replacement for ``LoadImageFromFile`` that decodes with ``read_image``.

    That handles the unusual formats of endoscopy datasets, and its errors name the file.
    """

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if 'img' not in results:  # mmdet's inference API may pass a decoded image
            results['img'] = read_image(results['img_path'])
        results['img_shape'] = results['ori_shape'] = results['img'].shape[:2]
        if 'neighbour_path' in results:
            results['neighbour'] = read_image(results['neighbour_path'])
        return results


@TRANSFORMS.register_module()
class ResizePicture(BaseTransform):
    """A replacement for ``Resize`` that crops off a side panel and resizes as ``Detector`` does.

    Predicted boxes are mapped back to the coordinates of the full frame.

    Args:
        scale: Output (width, height). With ``keep_ratio``, the maximum lengths of the longer and
            the shorter edge, in either order.
        crop: Whether to crop to the field of view. If False, the full frame is resized.
    """

    def __init__(self, scale: Size, keep_ratio: bool = False, crop: bool = True) -> None:
        width, height = scale
        self.network_input = NetworkInput(size=(width, height), keep_ratio=keep_ratio, crop=crop)

    @autocast_box_type()
    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        return set_cropped_image(results, *self.network_input(results['img']))


class DownscaledCrop(NamedTuple):
    """A downscaled crop of ``region``, from a frame whose (height, width) is ``frame_shape``."""

    image: np.ndarray
    region: Box
    frame_shape: tuple[int, ...]


@TRANSFORMS.register_module()
class LoadShrunkFrame(BaseTransform):
    """A caching image loader for light models, whose training is otherwise bound by decoding.

    It must follow ``LoadAnnotations``. It crops as ``ResizePicture`` does, and downscales the
    image and its boxes.

    Args:
        side: Maximum edge length of the output, in pixels.
        cache_mb: Maximum size of the in-memory cache of downscaled images, in MiB. It never
            takes more than a quarter of the available memory.
    """

    def __init__(self, side: int, cache_mb: int = 4096) -> None:
        self.max_size = side
        memory_limit = MAX_CACHE_MEMORY_FRACTION * psutil.virtual_memory().available
        self.free_cache_bytes = min(cache_mb * 2**20, memory_limit)
        self.cache: dict[str, DownscaledCrop] = {}

    def load_crop(self, path: str) -> DownscaledCrop:
        """Read, crop and downscale an image, and cache the result if it fits."""
        if path in self.cache:
            return self.cache[path]
        frame = read_image(path)
        x1, y1, x2, y2 = region = find_input_region(frame)
        image = crop_and_resize(frame, region, limit_size(x2 - x1, y2 - y1, self.max_size))
        crop = DownscaledCrop(image, region, frame.shape[:2])
        if image.nbytes <= self.free_cache_bytes:
            self.free_cache_bytes -= image.nbytes
            self.cache[path] = crop
        return crop

    def fill_cache(self, paths: Sequence[str]) -> None:
        """Load ``paths`` in threads, and stop caching if they do not all fit."""
        for crop in map_in_threads(self.load_crop, paths, 'Loading images'):
            if crop.image.nbytes > self.free_cache_bytes:
                self.free_cache_bytes = 0
                break

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        crop = self.load_crop(results['img_path'])
        results['ori_shape'] = crop.frame_shape
        return set_cropped_image(results, crop.image.copy(), crop.region)
