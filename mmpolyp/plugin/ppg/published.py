"""PPG with the settings of its paper."""

import sys
from typing import Any

from mmengine.registry import HOOKS

from mmpolyp.plugin.ppg.hook import PPGHook

DISABLED_EXTENSIONS: dict[str, Any] = dict(
    flips=False,
    refill=False,
    doubt_thr=1.0,  # no frame with a pseudo-label is excluded as ambiguous
    clean_ratio=0.0,
    images_per_round=sys.maxsize,
    strong_augmentation=False,
)
# Of the paper's two detectors: Faster R-CNN and CenterNet.
PUBLISHED_CLASSIFIERS = ('roi_head.bbox_head.fc_cls', 'bbox_head.heatmap_head.2')


@HOOKS.register_module()
class PublishedPPGHook(PPGHook):
    """``PPGHook`` with all extensions off, and the paper's features on the paper's detectors."""

    def __init__(self, unlabelled: str, extensions: dict | None = None, **kwargs: Any) -> None:
        super().__init__(unlabelled, extensions=DISABLED_EXTENSIONS | (extensions or {}), **kwargs)

    def attach_memory(self, detector: Any) -> None:
        names = (name for name, _ in detector.named_modules() if name in PUBLISHED_CLASSIFIERS)
        self.classifier_name = self.classifier_name or next(names, None)
        super().attach_memory(detector)
