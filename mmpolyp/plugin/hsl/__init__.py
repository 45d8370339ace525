"""HSL self-supervised pre-training: dense contrastive learning with patch reconstruction."""

from mmpolyp.plugin.hsl.algorithm import HSL, HSLReconstructionHead

__all__ = ['HSL', 'HSLReconstructionHead']
