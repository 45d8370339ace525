"""Progressive resizing, as in EfficientNetV2 (Tan and Le, 2021)."""

from typing import Any

import numpy as np
import torch.nn.functional as F
from mmdet.structures.bbox import scale_boxes
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner


@HOOKS.register_module()
class GrowingInputHook(Hook):
    """A hook that downscales early batches, which makes their steps faster and lesions smaller.

    Args:
        start: Scale factor of the first batch. It increases linearly to 1.
        until: Fraction of training at which the scale factor reaches 1.
        multiple: Height and width are rounded down to a multiple of this.
    """

    priority = 'LOW'  # runs after PPGHook has extended the batch

    def __init__(self, start: float = 0.5, until: float = 0.7, multiple: int = 32) -> None:
        self.initial_scale, self.end_fraction, self.size_divisor = start, until, multiple

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        progress = runner.iter / runner.max_iters
        scale = np.interp(progress, (0, self.end_fraction), (self.initial_scale, 1))
        if scale == 1:
            return
        for index, sample in enumerate(data_batch['data_samples']):
            image = data_batch['inputs'][index]
            shape = np.array(image.shape[1:])
            grid_shape = (scale * shape // self.size_divisor).astype(int).clip(1)
            height, width = (self.size_divisor * grid_shape).tolist()
            resized = F.interpolate(image[None], (height, width), mode='bilinear', antialias=True)
            data_batch['inputs'][index] = resized[0]
            scale_factor = (width / shape[1], height / shape[0])
            sample.gt_instances.bboxes = scale_boxes(sample.gt_instances.bboxes, scale_factor)
            sample.set_metainfo({'img_shape': (height, width)})
