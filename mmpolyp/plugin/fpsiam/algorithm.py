"""FPSiam: Gan et al., "Self-supervised representation learning using feature pyramid siamese
networks for colorectal polyp detection", Scientific Reports, 2023.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from mmengine.registry import MODELS
from mmpretrain.models.selfsup import BaseSelfSupervisor
from mmpretrain.registry import MODELS as SCOPED_MODELS
from torch import Tensor, nn

from mmpolyp.plugin.fpsiam.neck import FPSiamNeck
from mmpolyp.plugin.models.backbones import infer_feature_shapes, is_feature_pyramid
from mmpolyp.plugin.models.collapse import compute_spread
from mmpolyp.plugin.models.view_pair import collate_views, unpack_view_pair
from mmpolyp.utils.errors import MMPolypError


@MODELS.register_module()
class AdditiveCosineLoss(nn.Module):
    """``lambda * D(local) + (1 - lambda) * D(global)``, with D the negative cosine (eq. 3 and 8).

    The predictions and the targets are each a (local, global) pair of (N, D) tensors. The targets
    are detached (stop-gradient).

    Args:
        local_weight: The paper's lambda, from 0 to 1.
    """

    def __init__(self, local_weight: float = 0.5) -> None:
        super().__init__()
        if not 0 <= local_weight <= 1:
            raise MMPolypError(f'local_weight is {local_weight}, but must be between 0 and 1')
        self.local_weight = local_weight

    def forward(self, predictions: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
        local_loss, global_loss = (
            -F.cosine_similarity(p, z.detach()).mean()
            for p, z in zip(predictions, targets, strict=True)
        )
        return self.local_weight * local_loss + (1 - self.local_weight) * global_loss


@MODELS.register_module()
class FPSiam(BaseSelfSupervisor):
    """SimSiam on two levels of a feature pyramid.

    ``head`` is SimSiam's ``LatentPredictHead`` with an ``AdditiveCosineLoss``. The logged
    ``spread`` of the embeddings is about 1, and falls to 0 if training collapses.
    """

    collate_batch, is_capturable = staticmethod(collate_views), True  # for FastTrainLoop

    def __init__(self, backbone: dict, neck: dict, head: dict, **kwargs: Any) -> None:
        super().__init__(backbone, head=head, **kwargs)
        shapes = infer_feature_shapes(self.backbone)
        if not is_feature_pyramid(shapes):
            raise MMPolypError(
                'FPSiam needs a feature pyramid, but the backbone returns '
                f'{[tuple(shape) for shape in shapes]}. Set its out_indices to all four stages '
                "((0, 1, 2, 3); (1, 2, 3, 4) in mmselfsup's ResNet), or use a hierarchical backbone"
            )
        self.neck = SCOPED_MODELS.build({**neck, 'in_channels': [shape[0] for shape in shapes]})
        # mmpretrain's and mmselfsup's heads store the loss under different attribute names.
        losses = [child for child in self.head.children() if isinstance(child, AdditiveCosineLoss)]
        if not losses or not isinstance(self.neck, FPSiamNeck):
            raise MMPolypError('FPSiam needs an FPSiamNeck, and an AdditiveCosineLoss in its head')
        self.criterion = losses[0].forward  # a method, so that it is not registered twice

    def predict_levels(self, embeddings: Sequence[Tensor]) -> list[Tensor]:
        """Apply the shared predictor to the embedding of each pyramid level."""
        return [self.head.predictor([z])[0] for z in embeddings]

    def loss(self, inputs: list[Tensor], data_samples: Any = None) -> dict[str, Tensor]:
        """Compute the symmetric loss of a batch of view pairs, and the spread of its embeddings."""
        x1, x2 = unpack_view_pair(inputs)  # (N, 3, H, W)
        z1, z2 = self.neck(self.backbone(x1)), self.neck(self.backbone(x2))  # (local, global)
        p1, p2 = self.predict_levels(z1), self.predict_levels(z2)  # each (N, 2048)
        loss = (self.criterion(p1, z2) + self.criterion(p2, z1)) / 2  # z is detached
        return {'loss': loss, 'spread': compute_spread(*z1)}
