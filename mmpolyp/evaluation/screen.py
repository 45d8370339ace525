"""Reconstructing what ``detect`` draws on video, from its ``detections.json``."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from mmpolyp.data.video.frame import DEFAULT_FPS
from mmpolyp.evaluation.results import ResultTable
from mmpolyp.evaluation.videos import MAX_FRAME_INTERVAL_SECONDS
from mmpolyp.postprocessing.replay import VideoPredictions
from mmpolyp.structures.coco import Coco
from mmpolyp.utils.errors import MMPolypError

UNTRACKED = -1  # in place of an event number


@dataclass(frozen=True)
class TrackedVideo:
    """Every processed frame of one video, whether it is labelled or not.

    Attributes:
        detection_indices: For each box, its index in the ``RankedDetections``, or -1 if its frame
            is not evaluated.
    """

    predictions: VideoPredictions
    detection_indices: np.ndarray


@dataclass(frozen=True)
class Screen:
    """The videos on which the tracker decides what is drawn. Elsewhere the threshold does."""

    videos: list[TrackedVideo] = field(default_factory=list)

    @classmethod
    def from_detections(
        cls, results: Coco, table: ResultTable, ranked_rows: np.ndarray, source: object
    ) -> 'Screen':
        """Collect the videos of a ``detections.json``, except those with only sampled frames.

        Args:
            table: The annotations of ``results``.
            ranked_rows: The row of ``table`` of each of the ``RankedDetections``.
            source: The file to name in errors.
        """
        videos = _list_dense_videos(results, source)
        # Numbered so that the frames of a video are consecutive. Other images come last.
        positions = {image['id']: len(results['images']) for image in results['images']}
        frame_image_ids = (image_id for image_ids, _ in videos for image_id in image_ids)
        positions.update((image_id, index) for index, image_id in enumerate(frame_image_ids))
        row_positions = table.image_ids.map_ids(positions)
        rows = np.lexsort((-table.scores, row_positions))
        offsets = np.searchsorted(row_positions[rows], np.arange(len(positions) + 1))
        labels = table.category_ids.map_ids(
            {category['id']: label for label, category in enumerate(results['categories'])}
        )
        detection_indices = np.full(len(rows), -1, np.int32)
        detection_indices[ranked_rows] = np.arange(len(ranked_rows))

        tracked_videos, start = [], 0
        for _, timestamps in videos:
            video_offsets = offsets[start : start + len(timestamps) + 1]
            video_rows = rows[video_offsets[0] : video_offsets[-1]]
            boxes = table.xywh[video_rows].astype(np.float32)
            boxes[:, 2:] += boxes[:, :2]
            predictions = VideoPredictions(
                timestamps,
                video_offsets - video_offsets[0],
                boxes,
                table.scores[video_rows],
                labels[video_rows],
            )
            tracked_videos.append(TrackedVideo(predictions, detection_indices[video_rows]))
            start += len(timestamps)
        return cls(tracked_videos)

    def select_detections(self, is_selected: np.ndarray) -> 'Screen':
        """Return the screen for the subset of the ranked detections where ``is_selected``."""
        new_indices = np.append(np.where(is_selected, is_selected.cumsum() - 1, -1), -1)
        return Screen(
            [
                replace(video, detection_indices=new_indices[video.detection_indices])
                for video in self.videos
            ]
        )

    def assign_events(self, detection_count: int, threshold: float) -> np.ndarray:
        """Return each detection's event number in its video: 0 if not drawn, or ``UNTRACKED``."""
        event_numbers = np.full(detection_count, UNTRACKED, np.int32)
        for video in self.videos:
            if (is_evaluated := video.detection_indices >= 0).any():
                video_numbers = video.predictions.replay_tracker(threshold)
                event_numbers[video.detection_indices[is_evaluated]] = video_numbers[is_evaluated]
        return event_numbers


def _list_dense_videos(results: Coco, source: object) -> list[tuple[list, np.ndarray]]:
    """Return the image ids and timestamps of each video, in the order of processing.

    Frames that were sampled far apart do not show what is drawn on the whole video, so they are
    scored as stills.
    """
    frames_by_video, videos = defaultdict(list), []
    try:
        for image in results['images']:
            if image.get('video_id') is not None:
                frames_by_video[image['video_id']].append(image)
        frame_rates = {video['id']: video.get('fps') for video in results.get('videos', [])}
        for video_id, frames in frames_by_video.items():
            fps = float(frame_rates.get(video_id) or DEFAULT_FPS)
            frame_ids = np.array([frame['frame_id'] for frame in frames], np.int64)
            timestamps = np.array([f.get('time', f['frame_id'] / fps) for f in frames], float)
            if len(frames) > 1 and (
                np.median(np.diff(frame_ids)) == 1
                or np.median(np.diff(timestamps)) <= MAX_FRAME_INTERVAL_SECONDS + 1e-6
            ):
                videos.append(([frame['id'] for frame in frames], timestamps))
    except (KeyError, TypeError, ValueError, OverflowError):
        raise MMPolypError(
            f'{source}: each video frame needs an integer "frame_id"; "time" and "fps" must be '
            'numbers'
        ) from None
    return videos
