"""Estimating the duration of a recipe, from a few real training steps on this device."""

from dataclasses import dataclass, field

from mmengine.config import Config
from msgspec.structs import replace

from mmpolyp.training import jobs
from mmpolyp.training.fit import stage_configs
from mmpolyp.training.fit.context import RunContext
from mmpolyp.training.fit.recipe import Recipe, Settings

FORWARD_FRACTION = 0.3  # the time of inference on an image, relative to that of training on it
IMAGE_OVERHEAD_SECONDS = 0.004  # for decoding an image and post-processing its boxes
MIN_LARGE_MODEL_IMAGE_SECONDS = 0.01  # an exported model takes one image at a time
EXPORT_SECONDS = 5
EXPORT_PASS_COUNT, MAX_EXPORT_IMAGES = 3, 1000  # over the validation split


class Durations(Settings, frozen=True, kw_only=True):
    """The expected seconds of the parts of a run.

    Attributes:
        training: Those of the steps of each stage, by its name.
        other: Those that do not depend on the steps, for 'validation', 'labelling' and 'export'.
    """

    training: dict[str, float] = {}
    other: dict[str, float] = {}

    @property
    def total_seconds(self) -> float:
        """The duration of the whole run."""
        return sum(self.training.values()) + sum(self.other.values())


@dataclass
class DurationEstimator:
    """Estimates durations. A stage that several recipes share is measured once."""

    context: RunContext
    _step_seconds: dict[str, float] = field(default_factory=dict)

    def measure_step_seconds(self, recipe: Recipe, stage_name: str) -> float:
        """Return the time of one step of a stage, without its hooks on the teacher or the pool."""
        stage = recipe.stages[stage_name]
        key = repr([getattr(stage, name, None) for name in ('detector', 'size', 'batch_size')])
        if key not in self._step_seconds:
            self._step_seconds[key] = jobs.measure_step_seconds(self._build(recipe, stage_name))
        return self._step_seconds[key]

    def _build(self, recipe: Recipe, stage_name: str) -> Config:
        if stage_name == 'pretrain':
            return stage_configs.build_pretrain_config(self.context, recipe)
        if stage_name == 'teacher':
            return stage_configs.build_teacher_config(self.context, recipe)
        recipe = replace(recipe, student=replace(recipe.student, ppg=None))
        return stage_configs.build_student_config(self.context, recipe, checkpoints={})

    def estimate_durations(self, recipe: Recipe) -> Durations:
        """Estimate the duration of each part of a run of ``recipe``."""
        counts, student = self.context.image_counts, recipe.student
        training, forward_seconds = {}, {}
        for name, stage in recipe.stages.items():
            step_seconds = self.measure_step_seconds(recipe, name)
            training[name] = stage.steps * step_seconds
            forward_seconds[name] = FORWARD_FRACTION * step_seconds / stage.batch_size
        if student.distillation is not None:
            training['student'] += student.steps * student.batch_size * forward_seconds['teacher']
        if student.ppg is not None:
            training['student'] *= 1 + student.ppg.get('ratio', 1)

        image_seconds = {
            name: seconds + IMAGE_OVERHEAD_SECONDS
            for name, seconds in forward_seconds.items()
            if name != 'pretrain'
        }
        validated_count = (stage_configs.VALIDATION_COUNT + 1) * counts['val']
        other = {
            'validation': validated_count * sum(image_seconds.values()),
            'labelling': 0.0,
            'export': self._estimate_export_seconds(image_seconds['student'] / 2),
        }
        if student.pseudo_labels_ratio:
            frame_count = min(counts['unlabelled'], recipe.pool_labels.max_frames)
            other['labelling'] = frame_count * recipe.pool_labels.flips * image_seconds['teacher']
        if recipe.teacher and recipe.teacher.export:
            seconds = max(image_seconds['teacher'], MIN_LARGE_MODEL_IMAGE_SECONDS)
            other['export'] += self._estimate_export_seconds(seconds)
        return Durations(training=training, other=other)

    def _estimate_export_seconds(self, seconds_per_image: float) -> float:
        """Estimate the export of a model, its calibration and its test."""
        counts = self.context.image_counts
        image_count = EXPORT_PASS_COUNT * min(counts['val'], MAX_EXPORT_IMAGES) + counts['test']
        image_count += self.context.calibration_frame_count
        return EXPORT_SECONDS + image_count * seconds_per_image
