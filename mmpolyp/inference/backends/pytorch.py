"""The PyTorch backend: runs any mmdet detector, built from a sanitised config."""

import copy
import logging
from typing import Any

import mmpolyp.plugin  # noqa: F401  before mmdet, which needs its patches

# isort: split
import numpy as np
import safetensors.torch
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import ConfigDict, DefaultScope, MMLogger

from mmpolyp.inference.backends.interfaces import MAX_DETECTIONS, Predictions
from mmpolyp.inference.backends.onnxruntime import Device
from mmpolyp.inference.backends.untrusted_config import sanitise_model_config
from mmpolyp.plugin.compat.entry_points import suppress_meshgrid_warning
from mmpolyp.plugin.compat.weights import describe_weight_mismatch
from mmpolyp.utils.errors import MMPolypError


class TorchNetwork:
    """A ``Network`` that wraps an mmdet detector, with mmdet's own box decoding and NMS.

    Args:
        config: The ``model`` part of an mmdet config. It may be untrusted.
        state_dict: The detector's weights.

    Raises:
        MMPolypError: If the config cannot be built, or the weights do not match it or are not
            finite.
    """

    def __init__(self, config: dict[str, Any], state_dict: dict[str, torch.Tensor]) -> None:
        self.config = sanitise_model_config(config)
        suppress_meshgrid_warning()
        logger = MMLogger.get_current_instance()
        logger.addFilter(_is_warning_or_error)
        try:
            with DefaultScope.overwrite_default_scope('mmdet'):
                self.model = MODELS.build(ConfigDict(copy.deepcopy(self.config), train_cfg=None))
        except Exception as error:
            raise MMPolypError(f'cannot build the detector ({error!s:.150})') from None
        finally:
            logger.removeFilter(_is_warning_or_error)
        self.model.eval()  # not chained: some of mmdet's detectors return None here
        if mismatch := describe_weight_mismatch(self.model, state_dict):
            raise MMPolypError(f'the weights do not match the model config: {mismatch}')
        self.model.load_state_dict(state_dict, strict=False)
        if not all(tensor.isfinite().all() for tensor in self.model.state_dict().values()):
            raise MMPolypError('the weights contain NaN or infinity; the training diverged')
        self.model.requires_grad_(False)
        self.head: Any = getattr(self.model, 'roi_head', getattr(self.model, 'bbox_head', None))
        if getattr(self.head, 'test_cfg', None) is None:
            raise MMPolypError('the model is not a one-stage or two-stage detector with a test_cfg')

    @classmethod
    def from_safetensors(
        cls, config: dict[str, Any], weights: bytes, device: Device | None = None
    ) -> 'TorchNetwork':
        """Load serialised ``weights`` onto ``device``, which defaults to a GPU if there is one."""
        torch_device = _resolve_torch_device(device)
        try:
            network = cls(config, safetensors.torch.load(weights))
        except safetensors.SafetensorError as error:
            raise MMPolypError(f'cannot read the weights ({error})') from None
        network.model.to(torch_device).to(memory_format=torch.channels_last)
        return network

    def serialise_weights(self) -> bytes:
        """Return the state dict in the safetensors format."""
        # Cloned because safetensors rejects the tensors that a head shares between levels.
        tensors = self.model.state_dict().items()
        return safetensors.torch.save({key: value.contiguous().clone() for key, value in tensors})

    @torch.no_grad()
    def __call__(self, image: np.ndarray, min_score: float) -> Predictions:
        self.head.test_cfg['score_thr'] = min_score
        shape = image.shape[:2]
        metainfo = {'img_shape': shape, 'ori_shape': shape, 'scale_factor': (1.0, 1.0)}
        batch = {
            'inputs': [torch.from_numpy(image).permute(2, 0, 1)],
            'data_samples': [DetDataSample(metainfo=metainfo)],
        }
        instances = self.model.test_step(batch)[0].pred_instances.cpu().numpy()
        kept = np.argsort(-instances.scores, kind='stable')[:MAX_DETECTIONS]
        kept = kept[instances.scores[kept] >= min_score]
        return instances.bboxes[kept], instances.scores[kept], instances.labels[kept]


def _is_warning_or_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


def _resolve_torch_device(device: Device | None) -> str:
    if device is None:
        return 'cuda' if torch.cuda.is_available() else 'cpu'
    if device.kind == 'cpu':
        return 'cpu'
    if device.kind == 'tensorrt':
        raise MMPolypError('device tensorrt requires ONNX, but the runtime is torch; use cuda')
    if not (torch.cuda.is_available() and device.number < torch.cuda.device_count()):
        raise MMPolypError(f'PyTorch finds no GPU with index {device.number}')
    return f'cuda:{device.number}'
