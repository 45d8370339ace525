"""The schema of the recipes in ``configs/recipes/``, and loading one by its name or path."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from mmengine.config import Config

from mmpolyp.plugin.compat.config_files import get_config_directory
from mmpolyp.training.fit.detector_configs import (
    BATCH_SIZE_KEY,
    MAX_EPOCHS_KEY,
    validate_cfg_options,
)
from mmpolyp.utils.errors import MMPolypError, summarise_exception
from mmpolyp.utils.files import PathLike

DEFAULT_RECIPE = 'long'  # without --minutes
TIMED_RECIPES = ('long', 'standard', 'medium', 'short')  # --minutes takes the first that fits

Count = Annotated[int, msgspec.Meta(gt=0)]
Factor = Annotated[float, msgspec.Meta(gt=0)]
Ratio = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A part of a recipe or a plan. Runs store them, so the field names are a stored format."""


class TrainingStage(Settings, frozen=True, kw_only=True):
    """One training run.

    Attributes:
        batch_size: The total over all GPUs and all sources of images.
        overrides: Settings for the stage's config, with dotted keys as in ``--cfg-options``.
    """

    steps: Count
    batch_size: Count
    overrides: dict[str, Any] = {}


class PretrainStage(TrainingStage, frozen=True, kw_only=True):
    """Self-supervised pre-training of the student's backbone on the pool."""

    method: Literal['fpsiam', 'hsl']


class DetectorStage(TrainingStage, frozen=True, kw_only=True):
    """The training of a detector.

    Attributes:
        detector: The name of a shipped config, or a path.
        size: The edge length of the input, in pixels.
        negatives_ratio: The samples of negative frames for each labelled sample.
    """

    detector: str
    size: Count
    negatives_ratio: Ratio = 0


class TeacherStage(DetectorStage, frozen=True, kw_only=True):
    """A large detector. With ``export``, it is also written to ``large_model/``."""

    export: bool = False


class StudentStage(DetectorStage, frozen=True, kw_only=True):
    """The detector that is written to ``model/``.

    Attributes:
        min_size: The lower limit of ``size`` under a short time limit. None keeps ``size``.
        max_size: The upper limit of ``size`` for small lesions. None keeps ``size``.
        backbone: Replaces the detector's backbone.
        pseudo_labels_ratio: The samples that the teacher has labelled for each labelled sample.
        distillation: The arguments of a ``DetectorDistillationHook`` on the teacher.
        ppg: The arguments of a ``PPGHook`` on the pool.
    """

    min_size: Count | None = None
    max_size: Count | None = None
    backbone: dict[str, Any] | None = None
    pseudo_labels_ratio: Ratio = 0
    distillation: dict[str, Any] | None = None
    ppg: dict[str, Any] | None = None


class StepScaling(Settings, frozen=True, kw_only=True):
    """The power law by which the steps follow the number of training images."""

    reference_images: Count
    exponent: float
    min_factor: Factor
    max_factor: Factor

    def compute_factor(self, image_count: int) -> float:
        """Return the multiplier of the steps for ``image_count`` training images."""
        factor = (image_count / self.reference_images) ** self.exponent
        return min(max(factor, self.min_factor), self.max_factor)


class TimeScaling(Settings, frozen=True, kw_only=True):
    """The range of the multiplier of the steps within which ``--minutes`` picks a recipe."""

    min_factor: Ratio = 0
    max_factor: Factor = 1


class Continuation(Settings, frozen=True, kw_only=True):
    """The multipliers for ``--from``."""

    step_factor: Factor
    lr_factor: Factor


class PoolLabelSettings(Settings, frozen=True, kw_only=True):
    """How the teacher labels the pool. ``configs/recipes/_common.py`` documents the fields."""

    min_teacher_ap50: float
    max_frames: Count
    flips: Literal[1, 2, 4]
    score_thr: Fraction
    ambiguous_thr: Fraction
    negative_thr: Fraction
    strict_thr: Fraction
    max_negatives_per_positive: Ratio
    min_sensitivity: Fraction
    max_missed_fraction: Fraction
    class_balance: Ratio


class Recipe(Settings, frozen=True, kw_only=True):
    """The stages of a run of ``fit``, and the rules that adapt them to its inputs."""

    pretrain: PretrainStage | None = None
    teacher: TeacherStage | None = None
    student: StudentStage
    pool_labels: PoolLabelSettings
    step_scaling: StepScaling
    time_scaling: TimeScaling = TimeScaling()
    continued: Continuation

    @property
    def stages(self) -> dict[str, TrainingStage]:
        """The stages by name, in the order in which they run."""
        stages = {'pretrain': self.pretrain, 'teacher': self.teacher, 'student': self.student}
        return {name: stage for name, stage in stages.items() if stage}

    def scale_steps(self, factor: float) -> 'Recipe':
        """Return the recipe with the steps of each stage multiplied by ``factor``."""
        stages = {
            name: msgspec.structs.replace(stage, steps=max(round(factor * stage.steps), 1))
            for name, stage in self.stages.items()
        }
        return msgspec.structs.replace(self, **stages)


def list_shipped_recipes() -> dict[str, Path]:
    """Return the path of each shipped recipe, by name."""
    return {path.stem: path for path in sorted(get_config_directory().glob('recipes/[!_]*.py'))}


def load_recipe(name: PathLike) -> Recipe:
    """Load a shipped recipe by its name, or a file.

    Raises:
        MMPolypError: If there is no such recipe, or a setting is missing, unknown or invalid.
    """
    shipped_paths = list_shipped_recipes()
    path = shipped_paths.get(str(name), Path(name))
    if not path.is_file():
        raise MMPolypError(
            f'{name}: no such recipe; --recipe takes a file, or one of {", ".join(shipped_paths)}'
        )
    try:
        recipe = msgspec.convert(Config.fromfile(path).to_dict(), Recipe)
    except MMPolypError:
        raise
    except Exception as error:  # a config file can raise any exception
        raise MMPolypError(f'{name}: invalid recipe: {summarise_exception(error, 200)}') from None
    for stage_name, stage in recipe.stages.items():
        source = f'{name}: {stage_name}.overrides'
        validate_cfg_options(stage.overrides, source)
        if keys := sorted(stage.overrides.keys() & {MAX_EPOCHS_KEY, BATCH_SIZE_KEY}):
            raise MMPolypError(f'{source} {", ".join(keys)}: set steps and batch_size instead')
    return recipe
