"""HSL, hybrid self-supervised learning: Zhang et al., "Self- and Semi-supervised Learning for
Gastroscopic Lesion Detection", MICCAI 2023.
"""

import os
import zlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmengine.model import BaseModule
from mmengine.registry import MODELS
from mmpretrain.models.selfsup import BaseSelfSupervisor
from torch import Tensor, nn

from mmpolyp.plugin.hsl.info_nce import compute_info_nce
from mmpolyp.plugin.hsl.key_queue import KeyQueue
from mmpolyp.plugin.hsl.momentum_encoder import MomentumEncoder
from mmpolyp.plugin.models.collapse import compute_spread
from mmpolyp.plugin.models.view_pair import collate_views, unpack_view_pair
from mmpolyp.utils.errors import MMPolypError

MIN_TEMPERATURE = 0.02  # exp(logit) can overflow at lower values


@MODELS.register_module()
class HSLReconstructionHead(BaseModule):
    """Two 1x1 convolutions that reconstruct each patch of the input from its feature vector."""

    def __init__(
        self,
        in_channels: int,
        hid_channels: int = 512,
        patch_size: int = 32,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.patch_size = patch_size
        self.layers = nn.Sequential(
            nn.Conv2d(in_channels, hid_channels, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(hid_channels, 3 * patch_size**2, 1),
        )

    def forward(self, features: Tensor) -> Tensor:
        return F.pixel_shuffle(self.layers(features), self.patch_size)

    def loss(self, features: Tensor, images: Tensor) -> Tensor:
        """Compute L_R, the mean squared error between the images and their reconstruction."""
        reconstruction = self(features)
        if reconstruction.shape != images.shape:
            raise MMPolypError(
                f'HSL: a feature map of {tuple(features.shape[2:])} with '
                f'patch_size={self.patch_size} does not tile a view of {tuple(images.shape[2:])}; '
                "use a view size that is a multiple of the backbone's stride"
            )
        return F.mse_loss(reconstruction, images)


def get_sample_origin(sample: Any) -> tuple[float, float]:
    """Return a sample's video id and timestamp. In upstream datasets, each file is one video."""
    if 'video' in sample:
        return sample.video, sample.time
    return zlib.crc32(os.fsencode(sample.img_path)), 0.0


class SampleOrigins(NamedTuple):
    """What HSL needs to know of a batch's samples, to choose their negatives."""

    origins: Tensor  # (N, 2): the video id and the timestamp
    pool_size: int | None

    @classmethod
    def from_samples(cls, samples: list) -> 'SampleOrigins':
        """Read the metainfo of a list of data samples."""
        origins = torch.tensor(list(map(get_sample_origin, samples)), dtype=torch.float64)
        return cls(origins, samples[0].get('pool_size'))


def make_head_cfg(head: dict, neck: dict) -> dict:
    """Return the reconstruction head's config. It replaces DenseCL's head, which is only a loss."""
    head = {key: value for key, value in head.items() if key not in ('loss', 'temperature')}
    if str(head['type']).endswith('ContrastiveHead'):
        head['type'] = 'HSLReconstructionHead'
    return {'in_channels': neck['in_channels'], **head}


@MODELS.register_module()
class HSL(BaseSelfSupervisor):
    """DenseCL with patch reconstruction: ``L = L_G + lambda_D * L_D + lambda_R * L_R``.

    In mmselfsup's or mmpretrain's DenseCL config, only ``type`` needs to change.

    Args:
        neck: A ``DenseCLNeck``.
        head: An ``HSLReconstructionHead``, or DenseCL's head, which sets only the temperature.
        queue_len: The maximum number of negative keys. It is also limited to the pool's size.
        momentum: Of the key encoder. mmpretrain's 0.001 and mmselfsup's 0.999 are equivalent.
        temperature: Defaults to that of DenseCL's head, or 0.2.
        dense_weight: lambda_D. Defaults to DenseCL's ``loss_lambda / (1 - loss_lambda)``.
        reconstruction_weight: lambda_R.
        stretch_seconds: Keys from the same image, or from the same video within this time, are
            not used as negatives.
        feat_dim: The key dimension. If it is given, it must equal the neck's ``out_channels``.
    """

    is_capturable = True

    def __init__(
        self,
        backbone: dict,
        neck: dict,
        head: dict,
        queue_len: int = 65536,
        momentum: float = 0.001,
        temperature: float | None = None,
        dense_weight: float | None = None,
        reconstruction_weight: float = 2.0,
        stretch_seconds: float = 10.0,
        feat_dim: int | None = None,
        loss_lambda: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, neck, make_head_cfg(head, neck), **kwargs)
        if feat_dim not in (None, neck['out_channels']):
            raise MMPolypError(
                f'HSL: feat_dim is {feat_dim}, but neck.out_channels is {neck["out_channels"]}'
            )
        if not 0 <= loss_lambda < 1:
            raise MMPolypError(f'HSL: loss_lambda is {loss_lambda}, but must be in [0, 1)')
        if dense_weight is None:
            dense_weight = loss_lambda / (1 - loss_lambda)
        if temperature is None:
            temperature = head.get('temperature', 0.2)
        if temperature < MIN_TEMPERATURE:
            raise MMPolypError(
                f'HSL: temperature={temperature} overflows; use at least {MIN_TEMPERATURE}'
            )
        encoder = nn.Sequential(self.backbone, self.neck)
        self.encoder_k = MomentumEncoder(encoder, min(momentum, 1 - momentum))
        self.queue = KeyQueue(queue_len, neck['out_channels'])
        self.queue_len, self.temperature = queue_len, temperature
        self.dense_weight, self.reconstruction_weight = dense_weight, reconstruction_weight
        self.stretch_seconds = stretch_seconds

    @staticmethod
    def collate_batch(samples: list[dict[str, Any]]) -> dict[str, Any]:
        """Collate the views, and their origins as ``targets``, for ``FastTrainLoop``."""
        targets = SampleOrigins.from_samples([sample['data_samples'] for sample in samples])
        return collate_views(samples) | {'targets': targets}

    def loss(self, inputs: list[Tensor], data_samples: list | SampleOrigins) -> dict[str, Tensor]:
        """Compute the three weighted losses of a batch of view pairs, and enqueue its keys."""
        x1, x2 = unpack_view_pair(inputs)
        self.encoder_k.update_parameters(nn.Sequential(self.backbone, self.neck))
        f1, f2 = self.backbone(x1)[-1], self.encoder_k.extract_features(x2)  # (N, C, S, S)
        # The products with the queue use bf16 if the backbone does. They would overflow in fp16.
        queue_dtype = torch.float32 if f1.dtype == torch.float16 else f1.dtype
        q, r, _ = (F.normalize(v) for v in self.neck([f1]))  # (N, D), (N, D, S * S)
        with torch.no_grad():
            k, t, t_mean = (F.normalize(v) for v in self.encoder_k.module[1]([f2]))
            cells1, cells2 = (F.normalize(f.flatten(2).to(q.dtype)) for f in (f1, f2))
            match_indices = (cells1.mT @ cells2).argmax(2)
            t_positive = t.mT.take_along_dim(match_indices[..., None], 1)

        if not isinstance(data_samples, SampleOrigins):
            data_samples = SampleOrigins.from_samples(data_samples)
        origins = data_samples.origins.to(q.device)
        max_length = data_samples.pool_size or self.queue_len
        keys, negative_mask = self.queue.get_negatives(origins, self.stretch_seconds, max_length)
        keys = keys.to(queue_dtype)
        global_loss = compute_info_nce(
            q[:, None], k[:, None], keys[0], negative_mask, self.temperature
        )
        dense_loss = compute_info_nce(r.mT, t_positive, keys[1], negative_mask, self.temperature)
        reconstruction_loss = (
            sum(self.head.loss(f.to(x.dtype), x) for f, x in ((f1, x1), (f2, x2))) / 2
        )
        self.queue.push(torch.stack([k, t_mean]), origins, max_length)
        return {
            'loss_global': global_loss,
            'loss_dense': self.dense_weight * dense_loss,
            'loss_reconstruction': self.reconstruction_weight * reconstruction_loss,
            'spread': compute_spread(q),
        }
