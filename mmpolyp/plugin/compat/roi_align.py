"""RoIAlign for mmcv-lite, with a fast CPU implementation.

torchvision's CPU kernel processes one channel at a time on one thread, and dominates the time of a
Faster R-CNN step. Each output bin is a weighted sum of a few pixels, so on a CPU the weights are
computed once, and ``embedding_bag`` sums all channels together.
"""

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torch.nn.modules.utils import _pair

from mmpolyp.utils.errors import MMPolypError


def compute_axis_weights(
    roi_start: Tensor, roi_length: Tensor, bin_count: int, map_size: int, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    """Compute each bin's pixel indices and bilinear weights along one axis.

    Args:
        roi_start, roi_length: Shape (rois,), in pixels of the feature map.
        map_size: The feature map's size along this axis.
        sampling_ratio: Sampling points in each bin, or 0 for one for each pixel of the bin.

    Returns:
        The indices and the weights, each of shape (rois, bins, taps).
    """
    bin_size = (roi_length / bin_count)[:, None, None]
    if sampling_ratio > 0:
        sample_count = torch.full_like(bin_size, sampling_ratio)
    else:
        sample_count = bin_size.ceil().clamp(min=0)
    sample_index = torch.arange(max(int(sample_count.max()), 1))
    offset_in_bin = (sample_index + 0.5) / sample_count.clamp(min=1)
    offset_in_roi = bin_size * (torch.arange(bin_count)[:, None] + offset_in_bin)
    position = roi_start[:, None, None] + offset_in_roi  # (rois, bins, samples)
    is_valid = (sample_index < sample_count) & (position >= -1) & (position <= map_size)
    sample_weight = is_valid / sample_count.clamp(min=1)
    position = position.clamp(0, map_size - 1)
    first_pixel = position.amin(2, keepdim=True).floor()
    tap_count = int(((position - first_pixel) * is_valid).max()) + 2
    pixel_index = first_pixel + torch.arange(tap_count)
    bilinear_weight = (1 - (position[..., None] - pixel_index[:, :, None]).abs()).clamp(min=0)
    return pixel_index.long(), (bilinear_weight * sample_weight[..., None]).sum(2)


def roi_align(
    features: Tensor,
    rois: Tensor,
    output_size: int | tuple[int, int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = 'avg',
    aligned: bool = True,
) -> Tensor:
    """Pool a fixed-size feature map from each RoI, as ``mmcv.ops.roi_align`` does.

    Args:
        features: Shape (N, C, H, W).
        rois: Shape (K, 5), with rows of (batch index, x1, y1, x2, y2).
        pool_mode: Only 'avg' is supported.

    Returns:
        A tensor of shape (K, C, *output_size).
    """
    if pool_mode != 'avg':
        raise MMPolypError("RoIAlign with pool_mode='max' needs a compiled mmcv")
    if features.device.type != 'cpu' or not len(rois):
        return torchvision.ops.roi_align(
            features, rois, output_size, spatial_scale, sampling_ratio, aligned
        )
    _, channel_count, height, width = features.shape
    row_count, column_count = _pair(output_size)
    boxes = rois[:, 1:].detach() * spatial_scale - (0.5 if aligned else 0)
    sizes = boxes[:, 2:] - boxes[:, :2]
    sizes = sizes if aligned else sizes.clamp(min=1)
    y, y_weight = compute_axis_weights(boxes[:, 1], sizes[:, 1], row_count, height, sampling_ratio)
    x, x_weight = compute_axis_weights(
        boxes[:, 0], sizes[:, 0], column_count, width, sampling_ratio
    )
    y = y + rois[:, 0, None, None].long() * height
    # (rois, rows, columns, y taps, x taps)
    pixel_index = (y * width)[:, :, None, :, None] + x[:, None, :, None, :]
    weight = y_weight[:, :, None, :, None] * x_weight[:, None, :, None, :]
    is_nonzero = weight > 0
    bag_sizes = is_nonzero.sum((3, 4)).flatten()
    pooled = F.embedding_bag(
        pixel_index[is_nonzero],
        features.permute(0, 2, 3, 1).reshape(-1, channel_count).contiguous(),
        bag_sizes.cumsum(0) - bag_sizes,
        mode='sum',
        per_sample_weights=weight[is_nonzero].to(features.dtype),
    )
    return pooled.view(-1, row_count, column_count, channel_count).permute(0, 3, 1, 2)
