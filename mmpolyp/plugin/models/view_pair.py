"""Collation and input validation for Siamese methods, which compare two views of each image."""

from collections.abc import Sequence
from typing import Any

from mmengine.dataset import default_collate
from torch import Tensor

from mmpolyp.utils.errors import MMPolypError


def collate_views(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Collate one batch for each view into ``inputs``, with no ``targets``."""
    return {'inputs': default_collate([sample['inputs'] for sample in samples]), 'targets': ()}


def unpack_view_pair(inputs: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """Return the two (N, C, H, W) batches of views.

    Raises:
        MMPolypError: If the data pipeline does not produce exactly two views.
    """
    # A single-view pipeline produces one batch, which the preprocessor may split into images.
    view_count = len(inputs) if inputs[0].ndim == 4 else 1
    if view_count != 2:
        raise MMPolypError(
            f'this method needs two views of each image, but the pipeline produces {view_count}; '
            "end it with dict(type='TwoViews'), or use MultiView with num_views=2"
        )
    return inputs[0], inputs[1]
