"""Streaming key frame selection: drops near-duplicate, blurred, blank and out-of-body frames."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mmpolyp.data.curation.source_frame import SourceFrame
from mmpolyp.data.fov.frame_quality import THUMBNAIL_SIZE, FrameQuality, measure_frame_quality
from mmpolyp.data.video.frame import Frame

# These three are fractions of ``gap_seconds``.
_MIN_INTERVAL = 0.75  # from a kept frame to the start of the next selection window
_WINDOW_LENGTH = 0.49
_ASSESSMENT_INTERVAL = 0.12  # assessing every video frame in a window is not worth the time

_SKIPPED_FRAME_COUNT = 3  # the same, between windows: video frames skipped after a near-duplicate
_NOISE_THRESHOLD = 14  # a local change up to this is noise
_SCENE_CHANGE_THRESHOLD = 32  # a global change above this is typical of unrelated stills


class FrameDecision(NamedTuple):
    """Whether a frame is kept. A frame that was not assessed has no thumbnail and no quality."""

    frame: SourceFrame
    drop_reason: str | None  # None if the frame is kept
    thumbnail: np.ndarray | None = None
    quality: FrameQuality | None = None


class _Candidate(NamedTuple):
    decision: FrameDecision
    quality: FrameQuality
    time: float


def select_frames(
    frames: Iterable[SourceFrame],
    gap_seconds: float = 0.4,
    disabled_reasons: Collection[str] = (),
    is_in_body: bool = False,
    is_dyed: Callable[[], bool] = lambda: False,
) -> Iterator[FrameDecision]:
    """Yield a decision for each frame. Only the decisions of kept frames are in frame order.

    While the view changes, the next kept frame is the sharpest one from 0.75 to 1.25 times
    ``gap_seconds`` after the previous one. After a scene change, a frame is kept immediately. While
    the view is static, no frame is kept.

    Args:
        disabled_reasons: Reasons for which no frame is dropped.
        is_in_body: Whether the frames before ``frames`` showed mucosa. Blue is dye after
            mucosa, and else a drape.
        is_dyed: Returns whether the source is stained, so that blue is dye in any frame.
    """
    last_kept: _Candidate | None = None
    sharpest: _Candidate | None = None
    window_end = math.inf
    skip_count, next_assessment_time = 0, -math.inf
    for frame in frames:
        is_still = math.isnan(frame.time)
        is_before_window = last_kept and frame.time - last_kept.time <= _MIN_INTERVAL * gap_seconds
        if (skip_count and is_before_window) or frame.time < next_assessment_time:
            skip_count = max(0, skip_count - 1)
            yield FrameDecision(frame, 'near-copy')
            continue
        skip_count = 0
        decision = _assess_frame(frame)
        if (quality := decision.quality) and quality.is_in_body and quality.is_blue:
            if not (is_in_body or is_still or is_dyed()):
                decision = decision._replace(drop_reason='outside')
        elif quality and quality.fault in (None, 'outside'):
            is_in_body = quality.fault is None
        if quality and decision.drop_reason in disabled_reasons:
            decision = decision._replace(drop_reason=None)
        if decision.drop_reason or quality is None or 'near-copy' in disabled_reasons:
            yield decision
            continue

        candidate = _Candidate(decision, quality, frame.time)
        if isinstance(frame.image, Frame):
            next_assessment_time = frame.time + _ASSESSMENT_INTERVAL * gap_seconds
        if sharpest:
            has_window_ended = is_still or frame.time > window_end
            if (
                has_window_ended
                or quality.compute_mean_difference(sharpest.quality) > _SCENE_CHANGE_THRESHOLD
            ):
                yield sharpest.decision
                last_kept, sharpest = sharpest, None
        if last_kept is None or _has_view_changed(candidate, last_kept, gap_seconds):
            if sharpest is None:
                sharpest, window_end = candidate, frame.time + _WINDOW_LENGTH * gap_seconds
                continue
            if quality.sharpness > sharpest.quality.sharpness:
                sharpest, candidate = candidate, sharpest
        skip_count = _SKIPPED_FRAME_COUNT if isinstance(frame.image, Frame) else 0
        yield candidate.decision._replace(drop_reason='near-copy')
    if sharpest:
        yield sharpest.decision


def _has_view_changed(candidate: _Candidate, last_kept: _Candidate, gap_seconds: float) -> bool:
    if math.isnan(candidate.time) or candidate.time - last_kept.time > _MIN_INTERVAL * gap_seconds:
        return candidate.quality.compute_max_difference(last_kept.quality) > _NOISE_THRESHOLD
    return candidate.quality.compute_mean_difference(last_kept.quality) > _SCENE_CHANGE_THRESHOLD


def _assess_frame(frame: SourceFrame) -> FrameDecision:
    if frame.image is None:
        return FrameDecision(frame, 'unreadable')
    if not frame.fov.is_detected:
        return FrameDecision(frame, 'blank')
    thumbnail = frame.fov.crop(frame.image, THUMBNAIL_SIZE)
    quality = measure_frame_quality(thumbnail, frame.fov.get_mask(THUMBNAIL_SIZE))
    return FrameDecision(frame, quality.fault, thumbnail, quality)
