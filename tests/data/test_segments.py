import numpy as np
import pytest

from helpers.recordings import write_test_video
from mmpolyp.data.video import segments


@pytest.fixture(scope='module')
def video(tmp_path_factory):
    """100 frames at 25 frames/s, whose grey level is twice their index."""
    frames = [np.full((32, 32, 3), 2 * index, np.uint8) for index in range(100)]
    return write_test_video(tmp_path_factory.mktemp('video') / 'a.mp4', frames, options={'g': '8'})


def list_segment_indices(start_times, max_frames):
    all_indices = []
    for _, frames in segments.iter_segments(start_times, max_frames):
        all_indices.append([])
        for frame in frames:
            assert frame.to_bgr().mean() == pytest.approx(2 * frame.index, abs=4)
            assert frame.time == pytest.approx(frame.index / 25)
            all_indices[-1].append(frame.index)
    return all_indices


def test_segments_are_spread_over_all_videos_after_start_times(video, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, 'SEGMENT_FRAME_COUNT', 10)
    other_video = tmp_path / 'b.mp4'
    other_video.write_bytes(video.read_bytes())
    indices = list_segment_indices({video: 0, other_video: 2}, 30)
    assert indices == [list(range(start, start + 10)) for start in (20, 70, 70)]


def test_short_video_is_one_segment(video):
    assert list_segment_indices({video: 1}, 75) == [list(range(25, 100))]
