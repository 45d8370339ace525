"""The ground truth over time: each video's labelled frames, and each lesion's track."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from mmpolyp.evaluation.ground_truth import GroundTruth
from mmpolyp.postprocessing.replay import compute_frame_durations
from mmpolyp.utils.errors import MMPolypError

MAX_FRAME_INTERVAL_SECONDS = 0.25  # sparser labels cannot measure the duration of an alarm
MAX_LINK_GAP_FRAMES = 30


@dataclass(frozen=True)
class LabelledVideo:
    """A video's labelled frames, in order. A "position" is an index into these arrays."""

    name: str
    image_indices: np.ndarray  # into GroundTruth.images
    frame_ids: np.ndarray
    timestamps: np.ndarray  # seconds, or NaN

    @cached_property
    def frame_stride(self) -> float:
        """The median difference between consecutive ``frame_ids``."""
        return float(np.median(np.diff(self.frame_ids))) if len(self.frame_ids) > 1 else 1

    @cached_property
    def is_contiguous(self) -> np.ndarray:
        """For each frame but the last, whether the next one follows without an unlabelled gap."""
        return np.diff(self.frame_ids) <= 1.5 * self.frame_stride

    @cached_property
    def frame_durations(self) -> np.ndarray | None:
        """The recorded seconds of each frame. None if unknown, or if the labels are too sparse."""
        intervals = np.diff(self.timestamps)
        median = np.median(intervals) if len(intervals) else np.nan
        if not 0 < median <= MAX_FRAME_INTERVAL_SECONDS + 1e-6:
            return None
        durations = compute_frame_durations(self.timestamps)
        return np.where(np.append(self.is_contiguous, False), durations, median)

    @cached_property
    def labelled_minutes(self) -> float:
        """The labelled duration over which false alarms can be counted."""
        durations = self.frame_durations
        return 0 if durations is None else float(durations.sum()) / 60

    def find_runs(self, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and last position of each contiguous run of frames in ``mask``."""
        continues = mask[:-1] & mask[1:] & self.is_contiguous
        is_first, is_last = mask & ~np.append(False, continues), mask & ~np.append(continues, False)
        return np.flatnonzero(is_first), np.flatnonzero(is_last)


def list_videos(
    ground_truth: GroundTruth, timestamps: Mapping[int, float], default_fps: float | None
) -> list[LabelledVideo]:
    """Group the ground truth's images by video.

    A frame's timestamp is its ``time``, else its entry in ``timestamps`` (by image index), else
    derived from its video's ``fps``, else from ``default_fps``.
    """
    images, indices_by_video = ground_truth.images, defaultdict(list)
    for index, image in enumerate(images):
        if image.get('video_id') is not None:
            indices_by_video[image['video_id']].append(index)
    videos = []
    for video_id, indices in indices_by_video.items():
        entry = ground_truth.videos.get(video_id, {})
        name = str(entry.get('name') or entry.get('file_name') or f'video {video_id}')
        try:
            frame_ids = np.array([images[i]['frame_id'] for i in indices], np.int64)
            seconds = np.array([images[i].get('time', timestamps.get(i)) for i in indices], float)
            fps = float(entry.get('fps') or default_fps or 'nan')
        except (KeyError, TypeError, ValueError, OverflowError):
            raise MMPolypError(
                f'{name}: each frame needs an integer "frame_id"; "time" and "fps" must be numbers'
            ) from None
        order = np.argsort(frame_ids)
        frame_ids, seconds = frame_ids[order], seconds[order]
        if (np.diff(frame_ids) == 0).any():
            raise MMPolypError(f'{name}: the ground truth lists one of its frames twice')
        if not (np.isfinite(seconds).all() and (np.diff(seconds) >= 0).all()):
            seconds = frame_ids / (fps if 0 < fps < math.inf else math.nan)
        videos.append(LabelledVideo(name, np.array(indices)[order], frame_ids, seconds))
    return videos


@dataclass(frozen=True)
class LesionTrack:
    """One lesion's ground-truth boxes in temporal order, and their positions in ``video``."""

    video: LabelledVideo
    gt_indices: np.ndarray
    positions: np.ndarray
    is_inferred: bool  # the boxes have no instance_id, so a lesion may have several such tracks


def list_lesion_tracks(ground_truth: GroundTruth, videos: list[LabelledVideo]) -> list[LesionTrack]:
    """Group each video's boxes by ``instance_id``, and those without one by distance."""
    image_count = len(ground_truth.images)
    video_indices, positions = np.full(image_count, -1), np.zeros(image_count, int)
    for video_index, video in enumerate(videos):
        video_indices[video.image_indices] = video_index
        positions[video.image_indices] = np.arange(len(video.image_indices))
    # From here on, both are indexed by box.
    video_indices = video_indices[ground_truth.image_indices]
    positions = positions[ground_truth.image_indices]
    order = np.lexsort((positions, video_indices))
    order = order[(video_indices[order] >= 0) & ~ground_truth.is_crowd[order]]
    tracks = []
    for video_index, gt_indices in groupby(order.tolist(), video_indices.item):
        video, instances = videos[video_index], defaultdict(list)
        for gt_index in gt_indices:
            instances[str(ground_truth.annotations[gt_index].get('instance_id'))].append(gt_index)
        without_id = instances.pop('None', [])
        frame_ids = video.frame_ids[positions[without_id]].tolist()
        max_gap = max(MAX_LINK_GAP_FRAMES, 1.5 * video.frame_stride)
        for group in instances.values():
            tracks.append(LesionTrack(video, np.array(group), positions[group], is_inferred=False))
        for group in _link_boxes(ground_truth, without_id, frame_ids, max_gap):
            tracks.append(LesionTrack(video, np.array(group), positions[group], is_inferred=True))
    return tracks


def _link_boxes(
    ground_truth: GroundTruth, gt_indices: list[int], frame_ids: list[int], max_gap: float
) -> list[list[int]]:
    """Append each box to the nearest track of its class that ended within ``max_gap`` frames.

    There is no maximum distance: the endoscope can move a lesion across the field of view in one
    frame. Returns each track's ground-truth indices.
    """
    xywh, labels = ground_truth.xywh[gt_indices], ground_truth.labels[gt_indices].tolist()
    centres = (xywh[:, :2] + xywh[:, 2:] / 2).tolist()
    tracks: list[list[int]] = []
    active: list[list[int]] = []
    for frame_id, boxes in groupby(range(len(gt_indices)), frame_ids.__getitem__):
        unmatched = dict.fromkeys(boxes)
        active = [track for track in active if frame_id - frame_ids[track[-1]] <= max_gap]
        candidates = sorted(
            (math.dist(centres[box], centres[track[-1]]), box, track_index)
            for box in unmatched
            for track_index, track in enumerate(active)
            if labels[box] == labels[track[-1]]
        )
        for _, box, track_index in candidates:
            if box in unmatched and frame_ids[active[track_index][-1]] != frame_id:
                active[track_index].append(box)
                del unmatched[box]
        new_tracks = [[box] for box in unmatched]
        tracks += new_tracks
        active += new_tracks
    return [[gt_indices[box] for box in track] for track in tracks]
