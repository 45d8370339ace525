"""FPSiam self-supervised pre-training: the algorithm, its loss and its feature pyramid neck."""

from mmpolyp.plugin.fpsiam.algorithm import AdditiveCosineLoss, FPSiam
from mmpolyp.plugin.fpsiam.neck import FPSiamNeck

__all__ = ['AdditiveCosineLoss', 'FPSiam', 'FPSiamNeck']
