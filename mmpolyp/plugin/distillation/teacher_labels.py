"""Training on a pool that other detectors label."""

from collections.abc import Sequence

from mmengine.registry import HOOKS, MODELS
from mmengine.runner import Runner

from mmpolyp.plugin.ppg.extensions import Extensions
from mmpolyp.plugin.ppg.labeller import PseudoLabeller
from mmpolyp.plugin.ppg.rounds import PseudoLabelHook
from mmpolyp.utils.errors import MMPolypError


@HOOKS.register_module()
class TeacherLabelHook(PseudoLabelHook):
    """A hook that trains on the fused detections of frozen teachers.

    Args:
        unlabelled, warmup, rounds, ratio, withheld: As in ``PseudoLabelHook``. Further rounds
            differ from the first only if the pool exceeds ``images_per_round``.
        teachers: ``DetectorTeacher`` configs, each with at least ``config`` and ``checkpoint``.
        score_thr: A fused detection with a higher score becomes a pseudo-label.
        extensions: Fields of ``Extensions``.
    """

    def __init__(
        self,
        unlabelled: str,
        teachers: Sequence[dict],
        score_thr: float = 0.5,
        warmup: float = 0.0,
        rounds: int = 1,
        ratio: float = 1.0,
        withheld: str | None = None,
        extensions: dict | None = None,
    ) -> None:
        if not teachers:
            raise MMPolypError('TeacherLabelHook needs at least one entry in teachers')
        settings = Extensions.from_config(extensions or {})
        super().__init__(unlabelled, warmup, rounds, ratio, withheld, settings)
        self.teacher_configs, self.score_thr = teachers, score_thr

    def build_labeller(self, runner: Runner) -> PseudoLabeller:
        worker_count = runner.train_dataloader.num_workers
        defaults = dict(type='DetectorTeacher', classes=self.classes, workers=worker_count)
        return PseudoLabeller(
            classes=self.classes,
            predictors=[MODELS.build({**defaults, **config}) for config in self.teacher_configs],
            selector=self.extensions.build_selector(self.score_thr, None),
            negative_ratio=self.extensions.clean_ratio,
        )
