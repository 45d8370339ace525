"""Feature distillation from a large detector's neck into a small one's, on every training view."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch import Tensor, nn

from mmpolyp.plugin.engine.precision import select_inference_dtype, unwrap_model
from mmpolyp.plugin.ppg.pipelines import get_inference_pipeline
from mmpolyp.plugin.ppg.teacher import load_detector
from mmpolyp.utils.errors import MMPolypError

STUDENT_STRIDE = 16  # the level with the nearest stride is distilled
RIDGE_PENALTY = 1e-3  # relative to the mean second moment of the student's channels


def compute_projected_cosine_loss(student_map: Tensor, teacher_map: Tensor) -> Tensor:
    """Compute the mean cosine distance to ``teacher_map``, after the best affine projection.

    Both maps are (N, C, H, W), and may differ in C. Ridge regression fits the projection to the
    batch, so the student needs no additional parameters.
    """
    features, targets = (
        feature_map.float().permute(0, 2, 3, 1).flatten(0, 2)
        for feature_map in (student_map, teacher_map)
    )
    features = F.pad(features, (0, 1), value=1.0)  # for the bias
    with torch.no_grad():
        gram = features.mT @ features
        gram.diagonal().add_(RIDGE_PENALTY * gram.diagonal().mean())
        # Unlike linalg.solve, these calls read no status on the host.
        lower = torch.linalg.cholesky_ex(gram).L
        projection = torch.linalg.solve_triangular(lower, features.mT @ targets, upper=False)
        projection = torch.linalg.solve_triangular(lower.mT, projection, upper=True)
    return 1 - F.cosine_similarity(features @ projection, targets).mean()


@HOOKS.register_module()
class DetectorDistillationHook(Hook):
    """A hook that adds ``loss_distill``: the student's neck must predict a frozen teacher's.

    The teacher sees the same augmented images, resized to the input size of its test pipeline.

    Args:
        config: Path of the teacher's config.
        checkpoint: Path of the teacher's checkpoint.
    """

    def __init__(self, config: str, checkpoint: str, loss_weight: float = 4.0) -> None:
        self.config_path, self.checkpoint_path = config, checkpoint
        self.loss_weight = loss_weight
        self.forward_hooks = ExitStack()
        self.student_maps: Any = None

    def before_train(self, runner: Runner) -> None:
        student, cfg = unwrap_model(runner.model), Config.fromfile(self.config_path)
        if not student.with_neck:
            raise MMPolypError('DetectorDistillationHook needs a detector with a neck')
        classes = runner.train_dataloader.dataset.metainfo['classes']
        self.teacher = load_detector(cfg, self.checkpoint_path, classes).requires_grad_(False)
        self.dtype = select_inference_dtype(next(self.teacher.parameters()).device)
        self.teacher.backbone.to(self.dtype)
        self.teacher.neck.to(self.dtype)
        scale = next(step['scale'] for step in get_inference_pipeline(cfg) if 'scale' in step)
        self.teacher_input_shape = tuple(scale[::-1])
        for handle in (
            student.neck.register_forward_hook(self.store_student_maps),
            student.register_forward_hook(self.add_loss, with_kwargs=True),
        ):
            self.forward_hooks.enter_context(handle)

    def after_train(self, runner: Runner) -> None:
        self.forward_hooks.close()

    def store_student_maps(self, neck: nn.Module, inputs: Any, feature_maps: Any) -> None:
        """Keep the neck's output for ``add_loss``, as a forward hook."""
        self.student_maps = feature_maps

    @torch.no_grad()
    def compute_teacher_map(self, images: Tensor, student_preprocessor: Any) -> Tensor:
        """Return the teacher's finest map for ``images``, normalised for the student."""
        preprocessor = self.teacher.data_preprocessor
        pixels = images * student_preprocessor.std + student_preprocessor.mean
        if student_preprocessor._channel_conversion != preprocessor._channel_conversion:
            pixels = pixels.flip(1)
        images = (pixels - preprocessor.mean) / preprocessor.std
        resized = F.interpolate(images, self.teacher_input_shape, mode='bilinear')
        return self.teacher.extract_feat(resized.to(self.dtype))[0].float()

    def add_loss(self, student: Any, args: tuple, kwargs: dict, losses: Any) -> None:
        """Add ``loss_distill`` to ``losses``, as a forward hook of the detector."""
        student_maps, self.student_maps = self.student_maps, None
        if kwargs.get('mode') != 'loss':
            return
        images = args[0] if args else kwargs['inputs']
        student_map = min(
            student_maps, key=lambda level: abs(images.shape[2] / level.shape[2] - STUDENT_STRIDE)
        )
        teacher_map = self.compute_teacher_map(images, student.data_preprocessor)
        teacher_map = F.interpolate(teacher_map, student_map.shape[2:], mode='bilinear')
        loss = compute_projected_cosine_loss(student_map, teacher_map)
        losses['loss_distill'] = self.loss_weight * loss
