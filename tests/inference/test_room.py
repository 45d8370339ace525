"""Recording, results and summary of live procedures, from a scripted camera without real time."""

import csv
import errno
import html
import json
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import cv2
import pytest

from helpers.browsers import wait_until
from helpers.marker_model import draw_marker, generate_negative_frames, write_marker_model
from mmpolyp import Detector, Video
from mmpolyp.cli import main
from mmpolyp.data.splits.explicit_ids import ImageName, find_explicit_patient_ids
from mmpolyp.inference.room import recorder as recorder_module
from mmpolyp.inference.room import service
from mmpolyp.inference.room.procedure import (
    ProcedureModel,
    ProcedureRecord,
    list_procedures,
    read_record,
    write_record,
)
from mmpolyp.inference.room.results import write_procedure_results
from mmpolyp.inference.room.session import Session
from mmpolyp.structures.coco import load_coco
from mmpolyp.utils.errors import MMPolypError

FPS, MARKER_BOX = 10, (140, 40, 190, 90)
BACKGROUNDS = generate_negative_frames(7, (240, 136), panel=True)[0]


def get_frame(index, has_marker):
    frame = BACKGROUNDS[index % len(BACKGROUNDS)]
    return draw_marker(frame, MARKER_BOX) if has_marker else frame


class ScriptedCamera:
    """A camera whose timestamps advance by 1 / FPS with each of ``images``."""

    name, fps, is_simulated, failure_reason = 'camera 0', FPS, False, ''

    def __init__(self, images):
        self.images, self.stop_event = images, threading.Event()
        self.start_time = self.last_frame_time = time.monotonic()

    def __iter__(self):
        for index, image in enumerate(self.images):
            self.last_frame_time = time.monotonic()
            yield index, index / FPS, image


@pytest.fixture(scope='module')
def detector(tmp_path_factory):
    return Detector(write_marker_model(tmp_path_factory.mktemp('room') / 'marker'))


@pytest.fixture(autouse=True)
def keep_all_frames(monkeypatch):
    """Frames arrive faster than in real time, and must not be dropped for that."""
    monkeypatch.setattr(recorder_module, 'MAX_QUEUED_FRAMES', 1000)
    monkeypatch.setattr(recorder_module, 'MIN_FREE_BYTES', 0)


def record_procedure(detector, root, generate_images):
    """Run a procedure on ``generate_images(session)``. Return its directory and the live frames."""
    camera, live_frames = ScriptedCamera([]), []
    session = Session(detector, camera, root, lambda line: None)
    camera.images = generate_images(session)
    session.start_procedure()
    session.run_detection_loop(live_frames.append)
    session.end_procedure()
    [recorder] = session.recorders
    assert recorder.wait_until_saved(60)
    return recorder.directory, live_frames


def read_events(directory):
    with open(directory / 'events.csv', encoding='utf-8-sig') as file:
        return list(csv.DictReader(file))


def test_results_have_the_live_events_and_raw_clips_of_one_patient(detector, tmp_path):
    marker_ranges = range(70, 80), range(95, 100), range(230, 250)
    images = [get_frame(i, any(i in indices for indices in marker_ranges)) for i in range(330)]
    directory, live_frames = record_procedure(detector, tmp_path, lambda session: images)
    recorded_count = sum(Video(path).frame_count for path in directory.glob('.segments/*.mp4'))
    assert recorded_count < 230
    write_procedure_results(directory)

    detections, record = load_coco(directory / 'detections.json'), read_record(directory)
    clip_paths = sorted(directory.glob('clips/*'))
    assert len(clip_paths) == 2 and not (directory / '.segments').exists()
    assert {image['patient'] for image in detections['images']} == {directory.name}
    copies = [ImageName.from_stem('', path.stem) for path in clip_paths]
    assert find_explicit_patient_ids(copies) == [directory.name] * 2
    assert detections['model']['name'] == record.model.name == 'marker'

    events = read_events(directory)
    assert [event['video'] for event in events] == [clip_paths[i].name for i in (0, 0, 1)]
    for number, (event, indices) in enumerate(zip(events, marker_ranges, strict=True), 1):
        live_boxes = [box for i in indices for box in live_frames[i].boxes]
        stored = [box for box in detections['annotations'] if box.get('instance_id') == number]
        assert {box.caption for box in live_boxes} == {f'#{number} polyp 0.90'}
        assert len(stored) == len(live_boxes) == len(indices) - 2
        assert stored[0]['bbox'][:2] == pytest.approx(live_boxes[0].box[:2], abs=0.01)
        frames = list(Video(directory / 'clips' / event['video']))
        first_frame = frames[int(event['start_frame'])]
        assert cv2.absdiff(first_frame.to_bgr(), images[indices[0]]).mean() < 4  # with its panel
        assert first_frame.time >= 1.9 and frames[-1].time - float(event['end']) >= 1.9
    assert record.detection_seconds == pytest.approx(32.9)
    assert record.box_seconds == pytest.approx(2.9)
    assert record.event_seconds == [([1], 0.8), ([2], 0.3), ([3], 1.8)]


def test_pause_and_frozen_image_suspend_boxes_and_detection_time(detector, tmp_path):
    suspensions = []

    def generate_images(session):
        for index in range(60):
            session.set_paused(10 <= index < 20)
            yield get_frame(30 if 30 <= index < 50 else index, has_marker=True)
            suspensions.append(session.get_status().suspension)

    directory, live_frames = record_procedure(detector, tmp_path, generate_images)
    without_boxes = [index for index, frame in enumerate(live_frames) if not frame.boxes]
    assert set(without_boxes) - {35} == {0, 1, *range(10, 20), *range(36, 50)}  # 35 is at 0.5 s
    assert suspensions[15] == 'Paused' and 'frozen' in suspensions[45] and not suspensions[55]
    assert read_record(directory).detection_seconds == pytest.approx(3.3, abs=0.11)


def test_procedure_that_was_paused_continues_paused(detector, tmp_path):
    def generate_images(session):
        yield get_frame(0, has_marker=False)
        session.set_paused(True)

    directory, _ = record_procedure(detector, tmp_path, generate_images)
    record = read_record(directory)
    record.state = 'recording'  # as after a kill
    session = Session(detector, ScriptedCamera([]), tmp_path, lambda line: None)
    session.start_procedure(record)
    assert session.get_status().suspension == 'Paused'
    session.end_procedure()
    assert session.recorders[0].wait_until_saved(60)


def test_procedure_without_alarms_keeps_no_video(detector, tmp_path):
    images = [get_frame(index, has_marker=False) for index in range(30)]
    directory, _ = record_procedure(detector, tmp_path, lambda session: images)
    write_procedure_results(directory)
    assert [path.name for path in directory.iterdir()] == ['procedure.json']


def test_concurrent_workers_write_one_complete_result(detector, tmp_path):
    images = [get_frame(index, has_marker=True) for index in range(30)]
    directory, _ = record_procedure(detector, tmp_path, lambda session: images)
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(write_procedure_results, [directory] * 2))
    assert [Video(path).frame_count for path in directory.glob('clips/*')] == [30]
    assert read_record(directory).event_count == 1


def test_truncated_segment_and_new_frame_size_split_a_clip(detector, tmp_path):
    images = [get_frame(index, has_marker=True) for index in range(70)]
    images[60:] = [cv2.resize(image, (320, 180)) for image in images[60:]]
    directory, _ = record_procedure(detector, tmp_path, lambda session: images)
    sorted(directory.glob('.segments/*.mp4'))[1].write_bytes(b'')
    write_procedure_results(directory)
    assert [Video(path).width for path in sorted(directory.glob('clips/*'))] == [240, 240, 320]


@pytest.mark.parametrize('failure', ['low space', 'write error', 'blocked write'])
def test_disk_failure_keeps_the_view_and_saving_resumes(detector, tmp_path, monkeypatch, failure):
    is_repaired, write_segment = threading.Event(), recorder_module.write_segment

    def fail_write(*arguments):
        if failure == 'write error' and not is_repaired.is_set():
            raise OSError(errno.ENOSPC, 'No space left on device')
        is_repaired.wait(60)
        write_segment(*arguments)

    monkeypatch.setattr(recorder_module, 'write_segment', fail_write)
    monkeypatch.setattr(recorder_module, 'MAX_QUEUED_FRAMES', 16)
    monkeypatch.setattr(recorder_module, 'SEGMENT_SECONDS', 0.3)
    monkeypatch.setattr(recorder_module, 'ENQUEUE_TIMEOUT_SECONDS', 0.01)
    if failure == 'low space':
        monkeypatch.setattr(recorder_module, 'MIN_FREE_BYTES', 10**18)
    elif failure == 'blocked write':
        monkeypatch.setattr(recorder_module, 'WRITE_TIMEOUT_SECONDS', 0)

    def generate_images(session):
        yield from (get_frame(index, has_marker=True) for index in range(40))
        wait_until(lambda: (session.get_status().warning or '').startswith('Not saving'), 'error')
        monkeypatch.setattr(recorder_module, 'MIN_FREE_BYTES', 0)
        is_repaired.set()
        wait_until(lambda: not session.get_status().warning, 'recovery')
        yield from (get_frame(index, has_marker=True) for index in range(40, 50))

    directory, live_frames = record_procedure(detector, tmp_path, generate_images)
    assert all(frame.boxes for frame in live_frames[2:])
    write_procedure_results(directory)
    saved_count = len(load_coco(directory / 'detections.json')['images'])
    assert (
        0 < saved_count < 50 and saved_count + read_record(directory).unrecorded_frame_count == 50
    )


@pytest.mark.parametrize('failure', ['failed: ValueError: no device', 'gave no result'])
def test_failed_or_hung_detector_ends_the_process(detector, tmp_path, monkeypatch, failure):
    is_finished = threading.Event()

    def predict(*_):
        if failure == 'gave no result':
            is_finished.wait(60)
        raise ValueError('no device')

    monkeypatch.setattr(detector, 'predict_video_frame', predict)
    monkeypatch.setattr(service, 'MAX_STALL_SECONDS', 0.2 if failure == 'gave no result' else 60)
    camera, options = ScriptedCamera(BACKGROUNDS), {'log': print, 'on_ready': print}
    with pytest.raises(MMPolypError, match=failure):
        service.run_room(detector, camera, tmp_path, port=0, view_size=64, **options)
    is_finished.set()


def write_procedure(root, name, decisions=None, alarm_count=3, **fields):
    """Write a procedure of 100 s, whose three events were on the screen for 2, 4 and 8 s."""
    record = ProcedureRecord(
        name=name,
        started=datetime(2027, 1, 10, 9).astimezone(),
        camera='<b>camera',
        is_simulated=False,
        classes=['polyp'],
        model=fields.pop('model', ProcedureModel('run1/model', 'ab' * 32, 0.5, 'int8')),
        state='complete',
        detection_seconds=100,
        box_seconds=13,
        alarms=[(0, 1)] * alarm_count,
        event_count=3,
        event_seconds=[([1], 1), ([1, 2], 1), ([2], 3), ([3], 8)],
    )
    write_record(root / name, record)
    if decisions:
        content = {'mmpolyp_version': 1, 'decisions': decisions, 'videos': [{'name': name}]}
        (root / name / 'decisions.json').write_text(json.dumps(content))


def read_page_text(path):
    return ' '.join(html.unescape(re.sub(r'<[^>]+>', ' ', path.read_text())).split())


def test_summary_counts_rejected_events_and_bounds_undecided_ones(tmp_path, capsys):
    write_procedure(tmp_path, 'case-1', {1: 'rejected', 2: 'rejected', 3: 'accepted'})
    write_procedure(tmp_path, 'case-2', {1: 'rejected', 3: 'accepted'})
    write_procedure(tmp_path, 'case-3')
    shutil.copy(tmp_path / 'case-1/decisions.json', tmp_path / 'case-3')
    write_procedure(tmp_path, 'case-4', None, 4, model=ProcedureModel('v2', 'cd', 0.5, 'fp32'))
    write_procedure(tmp_path, 'case-5')
    (tmp_path / 'case-5/procedure.json').write_text('{"mmpolyp_version": 2}')
    for name in 'a-copy', 'copy':  # before and after the reviewed directory
        shutil.copytree(tmp_path / 'case-1', tmp_path / name, ignore=lambda *_: ['decisions.json'])
    main(['procedures', str(tmp_path)])
    text = read_page_text(tmp_path / 'procedures.html')
    for expected in (
        '13 alarms in 4 procedures',
        '3 procedures are not fully reviewed',
        'False alarms per procedure 1.0 to 2.3',
        'False-alarm time 2.3 to 7.7%',
        '<b>camera 0:00.0 1:40.0 3 2 5.0% Reviewed',
        '3 1 to 2 2.0 to 5.0% 1 undecided',
        '3 0 to 3 0.0 to 13.0% Not reviewed',
        'Model v2',
        'No clip was saved for 1 alarm',
    ):
        assert expected in text
    warnings = capsys.readouterr().err
    assert 'not saved from the review page of case-3' in warnings and 'format 2' in warnings
    assert len(list_procedures(tmp_path)) == 7


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('room model absent.mp4 --out out', 'absent.mp4: no such file'),
        ('room model 0 --out out --view-size 0', '--view-size is 0'),
        ('procedures .', 'contains no procedure'),
    ],
)
def test_invalid_arguments_give_short_errors(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(arguments.split())
    assert not Path('out').exists()
