"""Training with teachers: ViT backbones, distillation, and pseudo-labels from other detectors."""

from mmpolyp.plugin.distillation.feature_distillation import FeatureDistillation
from mmpolyp.plugin.distillation.teacher_labels import TeacherLabelHook
from mmpolyp.plugin.distillation.vit import TimmViT, ViTPyramid

__all__ = ['FeatureDistillation', 'TeacherLabelHook', 'TimmViT', 'ViTPyramid']
