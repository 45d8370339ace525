"""``mmpolyp.calibrate``: copies a model directory with thresholds calibrated on negative video."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mmpolyp.inference.calibration.operating_point import (
    ALARMS_PER_MINUTE,
    FALSE_ALARM_TIME,
    AlarmLimits,
    NegativeSegment,
    OperatingPoint,
    select_operating_point,
)
from mmpolyp.inference.detector import build_network
from mmpolyp.inference.frame_detector import FrameDetector
from mmpolyp.inference.inputs.clips import ClipReader, is_camera
from mmpolyp.inference.model_directory import (
    MODEL_FILES,
    ModelMetadata,
    find_model_directory,
    load_float_graph,
    load_model,
    save_model,
)
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import (
    PathLike,
    Paths,
    lock_output_directory,
    to_path_list,
    write_atomically,
)


def calibrate(
    model: PathLike,
    negatives: Paths,
    out: PathLike,
    *,
    alarms_per_minute: float = ALARMS_PER_MINUTE,
    false_alarm_time: float = FALSE_ALARM_TIME,
    overwrite: bool = False,
) -> OperatingPoint:
    """Copy a model directory, and raise the threshold of each graph to limit the false alarms.

    Args:
        model: The model directory, or the run of ``fit`` that contains it.
        negatives: One or more videos without a lesion, or directories of such videos.
        out: The model directory to write.
        alarms_per_minute: The maximum false alarm rate on ``negatives``.
        false_alarm_time: The maximum fraction of their recorded time with a drawn box.
        overwrite: Replace a previous model in ``out``.
    """
    limits, model = AlarmLimits(alarms_per_minute, false_alarm_time), find_model_directory(model)
    metadata, weights = load_model(model)
    float_graph = load_float_graph(model, metadata)
    file_names = (path.name for path in Path(model).glob('[!.]*') if path.is_file())
    extra_files = sorted(name for name in file_names if name not in MODEL_FILES)
    output_files = [*MODEL_FILES, *extra_files]
    with lock_output_directory(out, 'calibrate', output_files, overwrite) as output_directory:
        point = find_operating_point(load_exported_detectors(model), negatives, limits)
        for name in extra_files:
            with write_atomically(output_directory / name) as temporary_path:
                shutil.copyfile(Path(model, name), temporary_path)
        save_model(output_directory, apply_operating_point(metadata, point), weights, float_graph)
    return point


def load_exported_detectors(model: PathLike) -> list[FrameDetector]:
    """Return the model's detector, then an int8 model's float one, at the exported thresholds."""
    metadata, weights = load_model(model)
    metadata = _restore_exported_thresholds(metadata)
    graphs = [(metadata, weights)]
    if metadata.precision == 'int8' and (float_graph := load_float_graph(model, metadata)):
        graphs.append((metadata.to_float(), float_graph))
    try:
        return [FrameDetector(values, build_network(values, graph)) for values, graph in graphs]
    except MMPolypError as error:
        raise MMPolypError(f'{model}: {error}') from None


def calibrate_detectors(
    detectors: Sequence[FrameDetector], segments: Sequence[NegativeSegment], limits: AlarmLimits
) -> OperatingPoint:
    """Return the first detector's operating point, with the second one's threshold, if any."""
    point, *float_points = (
        select_operating_point(segments, index, detector.threshold, limits)
        for index, detector in enumerate(detectors)
    )
    return replace(point, float_threshold=float_points[0].threshold) if float_points else point


def find_operating_point(
    detectors: Sequence[FrameDetector], negatives: Paths, limits: AlarmLimits
) -> OperatingPoint:
    """Run ``calibrate_detectors`` on all frames of negative videos, or of directories of them."""
    paths = to_path_list(negatives)
    for path in paths:
        if is_camera(path):
            raise MMPolypError(
                f'{path}: no such file or directory; calibration cannot use a camera'
            )
    reader = ClipReader(paths, Path.cwd())
    segments = list(_predict_videos(detectors, reader))
    if not segments:
        errors = reader.read_errors
        cause = errors[0].detail if errors else 'alarms cannot be counted in images'
        raise MMPolypError(f'{reader.name}: contains no readable video: {cause}')
    try:
        point = calibrate_detectors(detectors, segments, limits)
    except MMPolypError as error:
        raise MMPolypError(f'{reader.name}: {error}') from None
    if 0 < (rate := limits.alarms_per_minute) * point.minutes < 1 - 1e-6:
        reader.add_warning(
            'video-too-short',
            f'{60 * point.minutes:.0f} s of video is too short to measure alarms_per_minute = '
            f'{rate:g}, which needs at least {60 / rate:.0f} s; other videos may give many more '
            'alarms',
        )
    return replace(point, warnings=reader.format_warnings())


def apply_operating_point(metadata: ModelMetadata, point: OperatingPoint) -> ModelMetadata:
    """Return a copy of ``metadata`` with the thresholds of ``point`` and the reason for them."""
    exported = _restore_exported_thresholds(metadata)
    checks = {
        'threshold': f'The threshold gives {point.alarms} alarms in {point.minutes:.1f} minutes of '
        f'lesion-free video, with a box drawn for {point.false_alarm_time:.1%} of that time.',
        'exported_threshold': exported.threshold,
        'exported_float_threshold': exported.float_threshold,
    }
    return replace(
        metadata,
        threshold=point.threshold,
        float_threshold=point.float_threshold,
        checks=metadata.checks | checks,
    )


def _restore_exported_thresholds(metadata: ModelMetadata) -> ModelMetadata:
    """Return ``metadata`` before any calibration, from which each recalibration starts."""
    return replace(
        metadata,
        threshold=metadata.checks.get('exported_threshold', metadata.threshold),
        float_threshold=metadata.checks.get('exported_float_threshold', metadata.float_threshold),
    )


def _predict_videos(
    detectors: Sequence[FrameDetector], reader: ClipReader
) -> Iterator[NegativeSegment]:
    for clip in reader.read_clips():
        # A pool or a COCO file has only some frames of a video, and would undercount its alarms.
        if clip.video_file is None or clip.is_from_coco:
            message = f'skipped {clip.frame_count:,} images that are not a complete video'
            reader.add_warning('incomplete-video', message)
            continue
        frames = ((frame.time, frame.image) for frame in clip.frames)
        yield NegativeSegment.from_frames(detectors, frames, clip.video_file.fps, clip.frame_count)
