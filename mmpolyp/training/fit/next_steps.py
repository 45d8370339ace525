"""Recommendations for the report of ``fit``, each derived from the figures of the run.

The rules read validation metrics only, so that following them does not tune on the test split.
"""

import math
import shlex
import string
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmpolyp.evaluation.metrics import Evaluation
from mmpolyp.evaluation.report.training_summary import NextStep, TrainingCurve
from mmpolyp.evaluation.report.writer import format_percentage
from mmpolyp.training.fit.inputs import VALID_INPUT_SIZES, FitInputs
from mmpolyp.utils.files import get_relative_path

MAX_STEP_COUNT = 5
MAX_FALSE_POSITIVE_RATE = 0.05
MIN_AP_RISE = 0.02  # between the last two validations
# The --minutes of a command, as multiples of the run's training time, which excludes the export.
SIMILAR_TIME_FACTOR, LONGER_TIME_FACTOR = 1.5, 4
TEACHER_RECIPE = 'standard'
MIN_LABELLED_IMAGES = 500
MIN_TEST_UNITS = 100  # still images or videos, which the bootstrap resamples
MIN_GROUP_SIZE = 5  # lesions, from which a group's sensitivity is compared with another's
WEAK_CLASS_AP_RATIO = 0.5
SMALL_LESION_PIXELS = 32  # the edge length of a square of equal area, in the network's input
MIN_SENSITIVITY_GAP = 0.15
INPUT_SIZE_FACTOR = 1.5


@dataclass(frozen=True, kw_only=True)
class RunFigures:
    """The figures of a finished run from which recommendations are derived.

    Attributes:
        input_size: The longer edge of the model's input, in pixels.
        train_image_count: The number of training images that show a lesion.
        training_minutes: The duration of all stages.
        test: The evaluation on the test split, of which only the size is used.
    """

    run_directory: Path
    inputs: FitInputs
    used_pool: bool
    input_size: int
    train_image_count: int
    training_minutes: float
    curves: list[TrainingCurve]
    validation: Evaluation
    test: Evaluation


def recommend_next_steps(run: RunFigures) -> list[NextStep]:
    """Return at most ``MAX_STEP_COUNT`` recommendations by priority. The last always applies."""
    rules = (
        _recommend_negatives,
        _recommend_longer_training,
        _recommend_labels,
        _recommend_larger_input,
        _recommend_pool,
        _recommend_larger_test_split,
    )
    steps = [step for rule in rules if (step := rule(run))]
    return [*steps[: MAX_STEP_COUNT - 1], _recommend_video_check(run)]


def _recommend_negatives(run: RunFigures) -> NextStep | None:
    metrics, has_clean = run.validation.metrics, bool(run.inputs.clean)
    counts = metrics['counts']
    marked = (
        f'{counts["clean_frames_marked"]:,} of {counts["clean_frames"]:,} negative validation '
        'frames got a detection.'
    )
    if (metrics['frame_false_positive_rate'] or 0) > MAX_FALSE_POSITIVE_RATE:
        reason = marked
    elif not has_clean and counts['clean_frames'] * MAX_FALSE_POSITIVE_RATE < 1:
        reason = (
            f'The run had no --clean source, and validation has {counts["clean_frames"]} negative '
            'frames, so false alarms on normal mucosa were not measured.'
        )
    else:
        return None
    return NextStep(
        f'Train with {"more " * has_clean}lesion-free recordings',
        f'{reason} Add whole procedures without a lesion, with their stool, bubbles and folds.',
        [_format_fit_command(run, '--clean', 'NORMAL_RECORDINGS')],
    )


def _recommend_longer_training(run: RunFigures) -> NextStep | None:
    ap = next((curve.ap for curve in reversed(run.curves) if curve.ap), [])
    if len(ap) < 2 or ap[-1][1] - ap[-2][1] < MIN_AP_RISE:
        return None
    (previous_step, previous_ap), (last_step, last_ap) = ap[-2:]
    return NextStep(
        'Train for longer',
        f'Validation AP still rose from {100 * previous_ap:.1f} to {100 * last_ap:.1f} in the '
        f'last {last_step - previous_step:,} steps.',
        [_format_fit_command(run, time_factor=LONGER_TIME_FACTOR)],
    )


def _recommend_labels(run: RunFigures) -> NextStep | None:
    classes = [record for record in run.validation.metrics['classes'] if record['AP'] is not None]
    classes.sort(key=lambda record: record['AP'])
    if classes and classes[0]['AP'] < WEAK_CLASS_AP_RATIO * classes[-1]['AP']:
        weakest, strongest = classes[0], classes[-1]
        title = f'Label more examples of "{weakest["name"]}"'
        reason = (
            f'Its validation AP is {100 * weakest["AP"]:.1f} (labelled boxes: '
            f'{weakest["boxes"]:,}), against {100 * strongest["AP"]:.1f} for "{strongest["name"]}".'
        )
    elif run.train_image_count < MIN_LABELLED_IMAGES:
        title = 'Label more frames'
        reason = f'Only {run.train_image_count:,} of the training images show a lesion.'
    else:
        return None
    pools = [*map(_format_path, run.inputs.get_sources('unlabelled').values()), 'RECORDINGS']
    suggest_command = ['suggest', _format_path(run.run_directory), pools[0]]
    return NextStep(
        title,
        f'{reason} Have the suggested frames checked, then train with the exported labels.',
        [
            _format_command(*suggest_command, '--out', _format_sibling(run, 'suggestions')),
            _format_fit_command(run, '--labelled', 'CHECKED_LABELS'),
        ],
    )


def _recommend_larger_input(run: RunFigures) -> NextStep | None:
    matches = run.validation.matches
    ground_truth, indices = matches.ground_truth, matches.lesion_indices
    images = [ground_truth.images[index] for index in ground_truth.image_indices[indices]]
    image_sizes = np.array([(image.get('width'), image.get('height')) for image in images], float)
    area_fractions = ground_truth.xywh[indices, 2:].prod(1) / image_sizes.reshape(-1, 2).prod(1)
    is_small = np.sqrt(area_fractions) * run.input_size < SMALL_LESION_PIXELS
    is_detected = run.validation.drawn.is_detected[indices]
    small, others = is_detected[is_small], is_detected[~is_small]
    step = VALID_INPUT_SIZES.step
    size = step * math.ceil(INPUT_SIZE_FACTOR * run.input_size / step)
    if len(small) < MIN_GROUP_SIZE or size not in VALID_INPUT_SIZES:
        return None
    has_reference = len(others) >= MIN_GROUP_SIZE
    if (others.mean() if has_reference else 1) - small.mean() < MIN_SENSITIVITY_GAP:
        return None
    comparison = ''
    if has_reference:
        comparison = f', against {format_percentage(others.mean())} of the others'
    return NextStep(
        'Enlarge the input, for small lesions',
        f'The model found {small.sum():,} of the {len(small):,} validation lesions that span under '
        f'{SMALL_LESION_PIXELS} of its {run.input_size} px{comparison}. At {size} px, the network '
        f'does {(size / run.input_size) ** 2:.1f} times the work.',
        [_format_fit_command(run, '--size', str(size))],
    )


def _recommend_pool(run: RunFigures) -> NextStep | None:
    if not run.inputs.unlabelled:
        return NextStep(
            'Add unlabelled recordings',
            'The run had no --unlabelled source. A teacher can label recordings from the '
            'endoscopes on which the model will run.',
            [_format_fit_command(run, '--unlabelled', 'RECORDINGS', recipe=TEACHER_RECIPE)],
        )
    if run.used_pool or any(curve.stage == 'teacher' for curve in run.curves):
        return None  # a teacher that was too weak needs more labels or steps instead
    return NextStep(
        'Use the unlabelled frames',
        'The run had no teacher to label them. This recipe has one, and takes longer.',
        [_format_fit_command(run, recipe=TEACHER_RECIPE)],
    )


def _recommend_larger_test_split(run: RunFigures) -> NextStep | None:
    resampling, interval = run.test.metrics['resampling'], run.test.metrics['intervals']['AP']
    if resampling['count'] >= MIN_TEST_UNITS:
        return None
    reason = f'Test {resampling["unit"]}: {resampling["count"]}.'
    if interval:
        reason += f' The 95% CI of AP is {100 * (interval[1] - interval[0]):.1f} points wide.'
    return NextStep(
        'Test on more patients',
        f'{reason} Label images of other patients, and if possible of another hospital.',
        _format_evaluation_commands(run, 'TEST_COCO_FILE', 'test'),
    )


def _recommend_video_check(run: RunFigures) -> NextStep:
    return NextStep(
        'Watch it on a whole procedure',
        'Take a recording without a lesion that the run has not seen. The second command reports '
        'how often, and for how long, a box is on the screen.',
        _format_evaluation_commands(run, 'NORMAL_RECORDING', 'video'),
    )


def _format_evaluation_commands(run: RunFigures, source: str, suffix: str) -> list[str]:
    model, results = _format_path(run.run_directory / 'model'), _format_sibling(run, suffix)
    return [
        _format_command('detect', model, source, '--out', results),
        _format_command('evaluate', source, f'{results}/detections.json', '--out', results),
    ]


def _format_fit_command(
    run: RunFigures,
    *new_arguments: str,
    time_factor: float = SIMILAR_TIME_FACTOR,
    recipe: str | None = None,
) -> str:
    """Format the command that continues ``run`` on the same data, with ``new_arguments``.

    It runs ``recipe`` in full if given, or else for ``time_factor`` times the training time.
    """
    inputs, arguments = run.inputs, ['fit', '--from', _format_path(run.run_directory)]
    for name, path in inputs.get_sources().items():
        arguments += [f'--{name.rstrip(string.digits)}', _format_path(path)]
    if inputs.class_changes:
        changes = inputs.class_changes.items()
        arguments += ['--classes', *(f'{old}={new or ""}' for old, new in changes)]
    if inputs.detector:
        is_file = Path(inputs.detector).is_file()
        detector = _format_path(Path(inputs.detector)) if is_file else str(inputs.detector)
        arguments += ['--detector', detector]
    options = inputs.cfg_options.items()
    if model_options := [f'{key}={value}' for key, value in options if key.startswith('model')]:
        arguments += ['--cfg-options', *model_options]
    minutes = 5 * math.ceil(time_factor * max(run.training_minutes, 1) / 5)
    arguments += [
        *new_arguments,
        *(['--recipe', recipe] if recipe else ['--minutes', str(minutes)]),
    ]
    return _format_command(*arguments, '--out', _format_sibling(run, 'next'))


def _format_command(*arguments: str) -> str:
    return shlex.join(['mmpolyp', *arguments])


def _format_sibling(run: RunFigures, suffix: str) -> str:
    return _format_path(run.run_directory.with_name(f'{run.run_directory.name}_{suffix}'))


def _format_path(path: Path) -> str:
    """Format ``path`` relative to the working directory, never with a leading hyphen."""
    text = get_relative_path(path, Path.cwd())
    return f'./{text}' if text.startswith('-') else text
