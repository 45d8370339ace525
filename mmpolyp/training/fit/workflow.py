"""The entry point of ``fit``: data preparation, planning, training, export and the report."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from mmpolyp.data.labels.transforms.class_mapping import ClassMapping
from mmpolyp.data.video.reader import Video
from mmpolyp.export.exporter import export_model
from mmpolyp.plugin.compat import cuda_devices
from mmpolyp.structures.coco import load_coco
from mmpolyp.structures.diagnostics import print_notes
from mmpolyp.training.fit.context import RunContext
from mmpolyp.training.fit.data_preparation import prepare_data
from mmpolyp.training.fit.deadline import Deadline
from mmpolyp.training.fit.directory_setup import (
    prepare_run_directory,
    restore_archived_splits,
    validate_output_directory,
)
from mmpolyp.training.fit.inputs import FitInputs, InitialWeights
from mmpolyp.training.fit.negatives import (
    MAX_CALIBRATION_FRAMES,
    calibrate_threshold,
    resolve_video_paths,
)
from mmpolyp.training.fit.planning import Plan, make_plan
from mmpolyp.training.fit.previous_run import PreviousRun, save_image_checksums
from mmpolyp.training.fit.recipe import DetectorStage, PretrainStage
from mmpolyp.training.fit.reporting import write_fit_report
from mmpolyp.training.fit.stage_configs import divide_into_epochs
from mmpolyp.training.fit.stage_runner import StageRunner
from mmpolyp.training.result_cache import run_cached
from mmpolyp.training.run_directory import LARGE_MODEL_DIRECTORY, RUN_RECORD_FILE
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike, Paths, lock_output_directory, read_json

DECODING_FRACTION = 0.15  # of the time limit, for decoding videos
LONG_RUN_SECONDS = 2 * 3600  # from which a run on a CPU names the options that shorten it


def fit(
    labelled: Paths,
    out: PathLike,
    *,
    unlabelled: Paths | None = None,
    clean: Paths | None = None,
    test: Paths | None = None,
    minutes: float | None = None,
    recipe: PathLike | None = None,
    patient: str | None = None,
    classes: ClassMapping | None = None,
    weights: PathLike = 'imagenet',
    pretrain: str = 'auto',
    from_run: PathLike | None = None,
    detector: PathLike | None = None,
    size: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    started: float | None = None,
) -> dict[str, Any]:
    """Train a detector, and write ``model/``, ``report.html`` and ``metrics.json`` into ``out``.

    An interrupted run with the same inputs resumes, and a finished one is returned unchanged. Each
    source is a path, or a list of paths.

    Args:
        labelled: Labelled images, in any format that ``import_labels`` reads.
        out: The run directory.
        unlabelled: Videos, images or a pool, for pre-training and pseudo-labels.
        clean: Videos or images that are known to show no lesion (negative frames).
        test: Labelled images for the report. By default a fraction of ``labelled`` is held out.
        minutes: The time limit of this call. It picks a recipe, and scales its steps.
        recipe: The name of a shipped recipe, or the path of a file.
        patient: A regular expression that finds the patient id in a file's or video's name.
        classes: Maps class names to new names; None drops a class.
        weights: The backbone's initial weights: 'imagenet', 'random', or a path.
        pretrain: 'fpsiam', 'hsl', 'none', or 'auto' to pre-train where a gain was measured.
        from_run: A run or model directory, whose detector and splits this run continues.
        detector: The path of a config, or the name of a shipped one.
        size: The input's edge length, in pixels.
        cfg_options: Overrides for the student's config, with dotted keys.
        started: The ``time.monotonic()`` value from which ``minutes`` counts; by default, now.

    Returns:
        The content of ``metrics.json``.
    """
    if minutes is not None and not 0 < minutes < math.inf:
        raise MMPolypError(f'minutes is {minutes}; it must be positive and finite')
    deadline = Deadline((started or time.monotonic()) + 60 * (minutes or math.inf))
    previous_run = PreviousRun.from_path(from_run) if from_run else None
    inputs = FitInputs(
        labelled=labelled,
        unlabelled=unlabelled,
        clean=clean,
        test=test,
        patient=patient
        or (previous_run.read_value(RUN_RECORD_FILE, 'patient') if previous_run else None),
        weights=InitialWeights.from_argument(weights),
        pretrain=pretrain,
        class_changes=classes or {},
        previous_run=previous_run,
        recipe=recipe,
        detector=detector,
        size=size,
        cfg_options=cfg_options or {},
    )
    run_directory = Path(out).resolve()
    validate_output_directory(run_directory, inputs)
    with lock_output_directory(run_directory, 'fit'):
        planned_minutes = prepare_run_directory(
            run_directory, inputs, minutes, deadline.log_progress
        )
        if not (run_directory / 'metrics.json').exists():
            _run_pipeline(run_directory, inputs, deadline, planned_minutes)
        return read_json(run_directory / 'metrics.json')


def _run_pipeline(
    run_directory: Path, inputs: FitInputs, deadline: Deadline, planned_minutes: float | None
) -> None:
    data_directory = run_directory / 'data'

    def make_data_record() -> dict[str, Any]:
        restore_archived_splits(run_directory)
        decoding_seconds = planned_minutes and DECODING_FRACTION * 60 * planned_minutes
        return prepare_data(inputs, data_directory, decoding_seconds)

    deadline.log_progress('Reading the data')
    data_record = run_cached(data_directory, make_data_record)
    image_counts, notes = data_record['images'], data_record['notes']
    print_notes(notes)
    counts_text = ', '.join(
        f'{count:,} {"negative" if name == "clean" else name}'
        for name, count in image_counts.items()
    )
    deadline.log_progress(f'Images: {counts_text}.')

    calibration_videos: dict[Path, float] = {}  # with their start times
    for name, start_times in data_record.get('clean_video', {}).items():
        calibration_videos |= resolve_video_paths(inputs.get_sources()[name], start_times)
    context = RunContext(
        run_directory, inputs, image_counts, _count_calibration_frames(calibration_videos)
    )
    deadline.log_progress('Planning')
    plan = _load_or_make_plan(context, deadline)
    plan_text = _describe_plan(plan, inputs)
    deadline.log_progress(f'Plan: {plan_text}')
    print_notes(plan.notes)
    if planned_minutes is None and plan.durations.training:
        deadline.log_progress(_describe_duration(plan.durations.total_seconds))

    runner = StageRunner(context, plan, deadline)
    runner.run_stages()
    deadline.log_progress('Exporting, and writing the report')
    notes = [f'Trained with {plan_text} Images: {counts_text}.', *notes, *plan.notes, *runner.notes]
    notes += _export(context, runner.checkpoints['student'], 'model', calibration_videos)
    if plan.recipe.teacher and plan.recipe.teacher.export:
        # It is meant for a GPU, which PyTorch uses without a further package.
        options = dict(runtime='torch', int8=False)
        checkpoint = runner.checkpoints['teacher']
        notes += _export(context, checkpoint, LARGE_MODEL_DIRECTORY, calibration_videos, **options)
    caveats = inputs.previous_run.get_leakage_notes() if inputs.previous_run else []
    caveats += get_missing_class_notes(data_directory / 'val.json')
    write_fit_report(
        run_directory,
        inputs,
        runner.report_rows,
        list(dict.fromkeys(notes)),  # both models may give the same note
        used_pool=runner.used_pool,
        caveats=caveats,
    )


def _count_calibration_frames(start_times: dict[Path, float]) -> int:
    """Count the frames after each video's start time, up to ``MAX_CALIBRATION_FRAMES`` in all."""
    frame_count = 0.0
    for path, start_time in start_times.items():
        with suppress(MMPolypError):  # calibration reports an unreadable video
            video = Video(path)
            frame_count += max((video.duration or math.inf) - start_time, 0) * video.fps
    return round(min(frame_count, MAX_CALIBRATION_FRAMES))


def _load_or_make_plan(context: RunContext, deadline: Deadline) -> Plan:
    def make_record() -> dict[str, Any]:
        # Converted through JSON, so that a new and a resumed run get identical values.
        return msgspec.json.decode(msgspec.json.encode(make_plan(context, deadline)))

    return msgspec.convert(run_cached(context.get_stage_directory('plan'), make_record), Plan)


def _export(
    context: RunContext,
    checkpoint: Path,
    directory_name: str,
    calibration_videos: dict[Path, float],
    **options: Any,
) -> list[str]:
    """Write a model directory with a calibrated threshold, and return the notes on that."""
    directory, data_directory = context.run_directory / directory_name, context.data_directory
    export_model(checkpoint, directory, val=data_directory / 'val.json', overwrite=True, **options)
    save_image_checksums(directory, data_directory, context.inputs.previous_run)
    return calibrate_threshold(directory, calibration_videos) if calibration_videos else []


def _describe_plan(plan: Plan, inputs: FitInputs) -> str:
    descriptions = []
    for name, stage in plan.recipe.stages.items():
        if isinstance(stage, DetectorStage):
            name += f' {Path(stage.detector).stem} at {stage.size} px'
        elif isinstance(stage, PretrainStage):
            name += f' with {stage.method}'
        steps = math.prod(divide_into_epochs(stage.steps))
        descriptions.append(f'{name}, {steps:,} steps of {stage.batch_size} images')
    initial_weights = 'the previous model' if inputs.previous_run else str(inputs.weights)
    if backbone := plan.recipe.student.backbone:
        parts = (backbone.get(key) for key in ('type', 'depth', 'model_name'))
        initial_weights += f', on {" ".join(str(part) for part in parts if part)}'
    device = 'GPU' if cuda_devices.count_usable_gpus() else 'CPU'
    return (
        f'the recipe {plan.recipe_name}, on the {device}: {"; ".join(descriptions)}, '
        f'from {initial_weights}.'
    )


def _describe_duration(seconds: float) -> str:
    duration = f'{seconds / 3600:.1f} h' if seconds > 3600 else f'{math.ceil(seconds / 60)} min'
    if cuda_devices.count_usable_gpus() or seconds < LONG_RUN_SECONDS:
        return f'Expected duration: about {duration}.'
    return f'Expected duration: about {duration} on this CPU. For a shorter run, pass --minutes N.'


def get_missing_class_notes(val_path: Path) -> list[str]:
    """Return a note that lists the classes with no box in the validation split, if any."""
    val = load_coco(val_path)
    present_ids = {box['category_id'] for box in val['annotations']}
    missing = [entry['name'] for entry in val['categories'] if entry['id'] not in present_ids]
    if not missing:
        return []
    return [
        f'The validation split has no box of {", ".join(missing)}. So the threshold was selected '
        'on the other classes.'
    ]
