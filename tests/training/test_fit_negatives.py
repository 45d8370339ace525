import pytest

from helpers.marker_model import draw_marker, generate_negative_frames, write_marker_model
from mmpolyp import Detector, make_pool
from mmpolyp.data.sources.frame_list import list_frames
from mmpolyp.data.video.writer import open_video_writer
from mmpolyp.structures.coco_sets import select_coco_subset
from mmpolyp.training.fit.negatives import (
    calibrate_threshold,
    get_validation_start_times,
    resolve_video_paths,
    split_by_time,
)


def test_single_video_is_split_by_time():
    images = [
        dict(id=index, file_name=f'{index}.jpg', video_id=1, time=float(index))
        for index in range(101)
    ]
    frames = dict(images=images, annotations=[], categories=[], videos=[dict(id=1, name='a.mp4')])
    train, val = split_by_time(frames)
    assert (train['images'][-1]['time'], val['images'][0]['time']) == (64, 70)
    assert get_validation_start_times(train, val) == {'a.mp4': 70}


@pytest.fixture(scope='module')
def negative_video(tmp_path_factory):
    """75 seconds, which allow one false alarm, with false positives at 0 and at 23 seconds."""
    path = tmp_path_factory.mktemp('clean') / 'normal.mp4'
    with open_video_writer(path, 2) as write_frame:
        for index, frame in enumerate(generate_negative_frames(150, (128, 128))[0]):
            write_frame(
                draw_marker(frame, (30, 30, 80, 80)) if index < 10 or 45 < index < 50 else frame
            )
    return path


@pytest.mark.parametrize(('start_time', 'is_raised'), [(0, True), (6, False)])
def test_calibration_limits_alarms_after_start_time(
    negative_video, tmp_path, start_time, is_raised
):
    model_directory = write_marker_model(tmp_path / 'model')
    start_times = {'clean/normal.mp4': start_time, 'clean/deleted.mp4': 0}
    videos = resolve_video_paths(negative_video.parent, start_times)
    assert not calibrate_threshold(model_directory, videos)
    detector = Detector(model_directory)
    assert (detector.threshold > 0.5) == is_raised
    assert 'alarms in 1.' in detector.metadata.checks['threshold']


def test_calibration_skips_short_video(negative_video, tmp_path):
    [note] = calibrate_threshold(write_marker_model(tmp_path / 'model'), {negative_video: 70})
    assert 'Too little validation video' in note


@pytest.mark.parametrize('source', ['clean', 'clean/a', 'clean/a/normal.mp4'])
def test_pool_video_is_resolved_and_its_deletion_is_reported(tmp_path, source):
    path = tmp_path / 'clean/a/normal.mp4'
    with open_video_writer(path) as write_frame:
        for frame in generate_negative_frames(10, (128, 128))[0]:
            write_frame(frame)
    make_pool(tmp_path / source, tmp_path / 'pool')
    frames = list_frames(tmp_path / 'pool')
    start_times = get_validation_start_times(select_coco_subset(frames, []), frames)
    assert resolve_video_paths(tmp_path / source, start_times) == {path: 0}
    path.unlink()
    [note] = calibrate_threshold(write_marker_model(tmp_path / 'model'), {path: 0})
    assert 'normal.mp4: no such file' in note
