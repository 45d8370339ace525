"""Sampling runs of consecutive frames evenly from whole recordings."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

import numpy as np

from mmpolyp.data.video.frame import Frame
from mmpolyp.data.video.reader import Video

SEGMENT_FRAME_COUNT = 250  # 10 s at 25 frames/s: long against the onset of an alarm


def iter_segments(
    start_times: Mapping[Path, float], max_frames: int
) -> Iterator[tuple[Video, Iterator[Frame]]]:
    """Yield evenly spaced segments of the videos, or each whole video if ``max_frames`` allows.

    Args:
        start_times: For each video, the time in seconds from which it is used.
        max_frames: The approximate limit of the frames in all segments.
    """
    videos = {Video(path): start_time for path, start_time in start_times.items()}
    ranges = [_estimate_frame_range(video, start_time) for video, start_time in videos.items()]
    total_count = sum(map(len, ranges))
    if total_count <= max_frames:
        for video, start_time in videos.items():
            yield video, _skip_frames_before(start_time, iter(video))
        return
    segment_count = max(max_frames // SEGMENT_FRAME_COUNT, 1)
    # The segments' centres, as indices into the concatenated ranges.
    centres = ((np.arange(segment_count) + 0.5) * total_count / segment_count).astype(int)
    for (video, start_time), frame_range in zip(videos.items(), ranges, strict=True):
        video_centres = centres[(centres >= 0) & (centres < len(frame_range))].tolist()
        centres -= len(frame_range)
        seek_points = video.list_seek_points() if video_centres else []
        for centre in video_centres:
            index = frame_range[max(centre - SEGMENT_FRAME_COUNT // 2, 0)]
            position = bisect_right(seek_points, index, key=lambda point: point.frame_index)
            frames = video.iter_frames_from(index, seek_points[position - 1])
            yield video, _skip_frames_before(start_time, islice(frames, SEGMENT_FRAME_COUNT))


def _estimate_frame_range(video: Video, start_time: float) -> range:
    frame_count = video.frame_count or sum(1 for _ in video)
    fps = frame_count / video.duration if video.duration else video.fps
    return range(round(start_time * fps), frame_count)


def _skip_frames_before(start_time: float, frames: Iterator[Frame]) -> Iterator[Frame]:
    return (frame for frame in frames if frame.time >= start_time)
