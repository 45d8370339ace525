"""Choosing a recipe, and adapting it to the inputs and the time limit of a run."""

from pathlib import Path

from mmengine.config import Config
from mmengine.runner import CheckpointLoader
from msgspec.structs import replace

from mmpolyp.plugin.compat import cuda_devices
from mmpolyp.training import jobs
from mmpolyp.training.fit.context import RunContext
from mmpolyp.training.fit.deadline import Deadline
from mmpolyp.training.fit.detector_configs import (
    MAX_EPOCHS_KEY,
    load_detector_config,
    validate_data_sources,
)
from mmpolyp.training.fit.detector_options import apply_detector_options
from mmpolyp.training.fit.durations import DurationEstimator, Durations
from mmpolyp.training.fit.input_size import SIZE_STEP
from mmpolyp.training.fit.recipe import (
    DEFAULT_RECIPE,
    TIMED_RECIPES,
    PretrainStage,
    Recipe,
    Settings,
    load_recipe,
)
from mmpolyp.training.fit.stage_configs import count_steps_per_pass, find_previous_teacher
from mmpolyp.utils.errors import MMPolypError

MIN_ESTIMATED_STEPS = 100  # measuring a shorter run would take about as long as training it
MAX_LABELLING_FRACTION = 0.25  # of a time limit
MIN_TRAINING_FRACTION = 0.5  # of a time limit, however long validation and export take


class Plan(Settings, frozen=True, kw_only=True):
    """A recipe as it will run. A resumed run reuses it.

    Attributes:
        recipe: It has only the stages and the sources that this run uses, with their final steps.
        durations: Empty if they were not estimated.
        notes: They say what had to be omitted.
    """

    recipe_name: str
    recipe: Recipe
    durations: Durations = Durations()
    notes: list[str] = []


def make_plan(context: RunContext, deadline: Deadline) -> Plan:
    """Plan a run. Without a time limit, its stages and steps do not depend on the machine.

    A time limit picks and scales a recipe, unless ``--recipe`` or ``train_cfg.max_epochs`` fixes
    the length. Then it can only shorten the run.
    """
    inputs, estimator = context.inputs, DurationEstimator(context)
    is_timed = deadline.get_remaining_seconds() is not None
    if is_timed and not (inputs.recipe or MAX_EPOCHS_KEY in inputs.cfg_options):
        return _choose_timed_plan(context, estimator, deadline)
    plan = _adapt_recipe(str(inputs.recipe or DEFAULT_RECIPE), context)
    if plan.recipe.student.steps < MIN_ESTIMATED_STEPS:
        return plan
    if is_timed:
        return _scale_to_deadline(plan, estimator, deadline, max_factor=1)[0]
    return replace(plan, durations=estimator.estimate_durations(plan.recipe))


def _choose_timed_plan(
    context: RunContext, estimator: DurationEstimator, deadline: Deadline
) -> Plan:
    """Return the first of ``TIMED_RECIPES`` that fits at its minimum length, or else the last."""
    shortest = _adapt_recipe(TIMED_RECIPES[-1], context)
    min_step_seconds = estimator.measure_step_seconds(shortest.recipe, 'student')
    for name in TIMED_RECIPES[:-1]:
        recipe = load_recipe(name)
        scaling, steps = recipe.time_scaling, recipe.student.steps
        min_steps = scaling.min_factor * _compute_step_factor(recipe, context) * steps
        # This lower bound saves a short run the download and the measurement of a teacher.
        if min_steps * min_step_seconds <= (deadline.get_remaining_seconds() or 0):
            plan = _adapt_recipe(name, context)
            plan, factor = _scale_to_deadline(plan, estimator, deadline, scaling.max_factor)
            if factor >= scaling.min_factor:
                return plan
    max_factor = shortest.recipe.time_scaling.max_factor
    return _scale_to_deadline(shortest, estimator, deadline, max_factor)[0]


def _scale_to_deadline(
    plan: Plan, estimator: DurationEstimator, deadline: Deadline, max_factor: float
) -> tuple[Plan, float]:
    """Scale the steps to fill the remaining time. Returns the plan and the factor of the steps."""
    recipe, durations = plan.recipe, estimator.estimate_durations(plan.recipe)
    seconds = deadline.get_remaining_seconds() or 0
    if (labelling_seconds := durations.other['labelling']) > MAX_LABELLING_FRACTION * seconds:
        settings = recipe.pool_labels
        frame_count = min(settings.max_frames, estimator.context.image_counts['unlabelled'])
        frame_count = int(frame_count * MAX_LABELLING_FRACTION * seconds / labelling_seconds)
        recipe = replace(recipe, pool_labels=replace(settings, max_frames=max(frame_count, 1)))
        durations = estimator.estimate_durations(recipe)
    seconds = max(seconds - sum(durations.other.values()), MIN_TRAINING_FRACTION * seconds)
    factor = seconds / sum(durations.training.values())

    # More steps gain more than a larger input. On a GPU, the size hardly affects the speed.
    student, min_factor = recipe.student, min(recipe.time_scaling.min_factor, max_factor)
    size, min_size = (
        student.size,
        not cuda_devices.count_usable_gpus() and student.min_size or student.size,
    )
    speedup = 1.0
    while factor * speedup < min_factor and size - SIZE_STEP >= min_size:
        size -= SIZE_STEP
        speedup = 1 / (0.2 + 0.8 * (size / student.size) ** 2)  # a fifth of a step is overhead
    training = durations.training | {'student': durations.training['student'] / speedup}
    factor = min(seconds / sum(training.values()), max_factor)

    recipe = replace(recipe, student=replace(student, size=size)).scale_steps(factor)
    training = {name: factor * stage_seconds for name, stage_seconds in training.items()}
    durations = replace(durations, training=training)
    return replace(plan, recipe=recipe, durations=durations), factor


def _compute_step_factor(recipe: Recipe, context: RunContext) -> float:
    factor = recipe.step_scaling.compute_factor(context.image_counts['train'])
    return factor * recipe.continued.step_factor if context.inputs.previous_run else factor


def _adapt_recipe(name: str, context: RunContext) -> Plan:
    """Apply the user's options to a recipe, drop what the run cannot use, and set the steps."""
    recipe, counts, notes = load_recipe(name), context.image_counts, []
    student, teacher = apply_detector_options(recipe.student, context), recipe.teacher
    if not counts['unlabelled']:
        student = replace(student, pseudo_labels_ratio=0, ppg=None)
    is_teacher_used = student.pseudo_labels_ratio or student.distillation is not None
    if teacher and not (is_teacher_used or teacher.export):
        teacher = None
    if teacher:
        teacher_cfg = load_detector_config(teacher.detector, teacher.overrides)
        validate_data_sources(teacher_cfg, f'{name}: the teacher {teacher.detector}')
        if reason := _get_unavailability_reason(teacher_cfg, context):
            teacher, notes = None, [f'Trained without the teacher, since {reason}.']
    if not teacher:
        student = replace(student, pseudo_labels_ratio=0, distillation=None)
    recipe = replace(recipe, teacher=teacher, student=student)
    recipe = replace(recipe, pretrain=_resolve_pretraining(recipe, context))

    factor = _compute_step_factor(recipe, context)
    if pass_count := context.inputs.cfg_options.get(MAX_EPOCHS_KEY):
        pass_steps = count_steps_per_pass(context, student, pseudo_label_count=counts['unlabelled'])
        factor = pass_count * pass_steps / student.steps
    return Plan(recipe_name=Path(name).stem, recipe=recipe.scale_steps(factor), notes=notes)


def _get_unavailability_reason(teacher_cfg: Config, context: RunContext) -> str | None:
    """Download the teacher's initial weights. Returns why that is impossible, or None."""
    checkpoint = str((teacher_cfg.model.backbone.get('init_cfg') or {}).get('checkpoint'))
    if '://' not in checkpoint or find_previous_teacher(context, teacher_cfg):
        return None
    if context.inputs.weights.kind == 'random':
        return '--weights random downloads nothing'
    try:
        with jobs.suppress_console_log():
            CheckpointLoader.load_checkpoint(checkpoint, 'cpu')
    except (MMPolypError, OSError):
        return f'its weights, {checkpoint}, could not be downloaded'
    return None


def _resolve_pretraining(recipe: Recipe, context: RunContext) -> PretrainStage | None:
    """Validate ``--pretrain``, or resolve 'auto' to a method where one is expected to help."""
    inputs, stage = context.inputs, recipe.pretrain
    if inputs.pretrain == 'none':
        return None
    frame_count = context.image_counts['unlabelled']
    has_detector_weights = load_detector_config(recipe.student.detector, inputs.cfg_options).get(
        'load_from'
    )
    if inputs.pretrain == 'auto':
        # No gain was measured after ImageNet initialisation.
        is_from_scratch = inputs.weights.kind == 'random' and not has_detector_weights
        return stage if stage and is_from_scratch and frame_count >= stage.batch_size else None
    if not stage:
        raise MMPolypError(f'--pretrain {inputs.pretrain}: {inputs.recipe} has no pretrain stage')
    if has_detector_weights:
        raise MMPolypError(
            'load_from would replace the pre-trained backbone; omit it or --pretrain'
        )
    if frame_count < stage.batch_size:
        raise MMPolypError(
            f'--pretrain {inputs.pretrain} needs {stage.batch_size} unlabelled frames, '
            f'and only {frame_count} are usable'
        )
    return replace(stage, method=inputs.pretrain)
