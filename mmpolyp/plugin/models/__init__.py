"""Model components that several methods share: backbones and the collapse monitor."""

from mmpolyp.plugin.models.backbones import TimmBackbone

__all__ = ['TimmBackbone']
