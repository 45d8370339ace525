"""A teacher model: a trained detector that pseudo-labels the pool for a student."""

from collections.abc import Sequence

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.registry import MODELS
from torch import nn

from mmpolyp.checkpoints.contents import describe_normalisation_mismatch, extract_state_dict
from mmpolyp.checkpoints.reader import read_checkpoint
from mmpolyp.plugin.compat.timm_normalisation import apply_timm_normalisation
from mmpolyp.plugin.compat.weights import describe_weight_mismatch
from mmpolyp.plugin.engine.config_completion import set_num_classes
from mmpolyp.plugin.ppg.batch_inference import BatchPredictor
from mmpolyp.plugin.ppg.pipelines import get_inference_pipeline
from mmpolyp.utils.errors import MMPolypError


def load_detector(cfg: Config, checkpoint_path: str, classes: Sequence[str]) -> nn.Module:
    """Build ``cfg.model`` in evaluation mode, and load a checkpoint into it.

    Raises:
        MMPolypError: If the checkpoint's classes differ from ``classes``, or if its weights or
            input normalisation do not match ``cfg``.
    """
    checkpoint = read_checkpoint(checkpoint_path)
    teacher_classes = checkpoint.get('meta', {}).get('dataset_meta', {}).get('classes', classes)
    if list(teacher_classes) != list(classes):
        raise MMPolypError(
            f'{checkpoint_path}: the teacher has the classes {list(teacher_classes)}, but the '
            f'training set has {list(classes)}'
        )
    set_num_classes(cfg, len(classes))
    apply_timm_normalisation(cfg)
    detector, weights = MODELS.build(cfg.model), extract_state_dict(checkpoint)
    if mismatch := describe_weight_mismatch(detector, weights) or describe_normalisation_mismatch(
        checkpoint, cfg
    ):
        raise MMPolypError(f'{checkpoint_path} does not match {cfg.filename}: {mismatch}')
    detector.load_state_dict(weights, strict=False)
    detector.to(get_device())
    detector.eval()  # not chained: some of mmdet's detectors return None here
    return detector


@MODELS.register_module()
class DetectorTeacher(BatchPredictor):
    """A teacher for ``TeacherLabelHook``, built from any detector's config and checkpoint.

    The hook sets ``classes`` and ``workers``.

    Args:
        config: Path of the config file.
        checkpoint: Path of the checkpoint.
        classes: The student's class names, which must equal the teacher's.
        flips: Number of flip TTA views whose detections are fused: 1, 2 or 4.
        workers: Number of data loader workers.
    """

    def __init__(
        self, config: str, checkpoint: str, classes: Sequence[str], flips: int = 4, workers: int = 0
    ) -> None:
        cfg = Config.fromfile(config)
        super().__init__(
            detector=load_detector(cfg, checkpoint, classes),
            pipeline=get_inference_pipeline(cfg),
            flip_count=flips,
            worker_count=workers,
        )
