"""Datasets, data augmentation transforms and samplers."""

from mmpolyp.plugin.datasets.augmentation import RandomLook, RandomWarp
from mmpolyp.plugin.datasets.copy_paste import PasteLesions
from mmpolyp.plugin.datasets.frames import FrameDataset
from mmpolyp.plugin.datasets.lesions import LesionDataset
from mmpolyp.plugin.datasets.loading import LoadFrame, LoadShrunkFrame, ResizePicture
from mmpolyp.plugin.datasets.mosaic import RandomMosaic
from mmpolyp.plugin.datasets.polygons import LoadLesions
from mmpolyp.plugin.datasets.sampler import VideoBalancedSampler
from mmpolyp.plugin.datasets.video_artifacts import RandomVideoLook
from mmpolyp.plugin.datasets.views import ManyViews, TwoViews

__all__ = [
    'FrameDataset',
    'LesionDataset',
    'LoadFrame',
    'LoadLesions',
    'LoadShrunkFrame',
    'ManyViews',
    'PasteLesions',
    'RandomLook',
    'RandomMosaic',
    'RandomVideoLook',
    'RandomWarp',
    'ResizePicture',
    'TwoViews',
    'VideoBalancedSampler',
]
