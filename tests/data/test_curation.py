"""``mmpolyp frames``: building, extending and resuming a pool."""

import csv
import errno
import itertools
import json
import math
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from helpers.recordings import truncate_file, write_test_video
from mmpolyp.cli import main
from mmpolyp.data.curation import extraction, pool_builder
from mmpolyp.data.curation.extraction import ExtractionSettings
from mmpolyp.data.curation.pool_builder import make_pool
from mmpolyp.data.io.images import read_image, write_image
from mmpolyp.data.pool.index import Pool, is_pool
from mmpolyp.data.pool.source_records import load_records
from mmpolyp.data.synthetic.clip_writer import write_clips
from mmpolyp.data.synthetic.scene import SyntheticClip
from mmpolyp.data.video.reader import read_frames
from mmpolyp.utils.errors import MMPolypError

FRAME_SIZE = (256, 144)
FOV_LEFT = SyntheticClip(size=FRAME_SIZE, panel=True).fov_box[0]


def make_images(seed, count=40):
    return [frame.image for frame in SyntheticClip(count, FRAME_SIZE, seed, panel=True)]


def read_pool_files(pool):
    files = [*pool.glob('frames/*/*'), pool / 'index.npy', pool / 'manifest.csv']
    return {str(path.relative_to(pool)): path.read_bytes() for path in files}


def read_manifest(pool):
    return list(csv.DictReader((pool / 'manifest.csv').read_text('utf-8-sig').splitlines()))


@pytest.fixture(scope='module')
def reference(tmp_path_factory):
    """Three recordings, and the pool that one uninterrupted run extracts from them."""
    directory = tmp_path_factory.mktemp('reference')
    write_clips(directory / 'src', 3, 64, FRAME_SIZE, panel=True, faults=True)
    summary = make_pool(directory / 'src', directory / 'pool')
    return SimpleNamespace(src=directory / 'src', pool=directory / 'pool', summary=summary)


def test_pool_contains_cropped_frames_of_manifest(reference):
    pool, rows = Pool.open(reference.pool), read_manifest(reference.pool)
    assert (
        len(pool)
        == len(rows)
        == reference.summary['kept']
        == len(read_pool_files(reference.pool)) - 2
    )
    assert reference.summary['kept'] + sum(reference.summary['dropped'].values()) == 3 * 64
    assert pool.video[pool.starts[:-1]].tolist() == [1, 2, 3] and pool.starts[-1] == len(pool)
    for index, row in enumerate(rows):
        assert pool.path(index) == reference.pool / row['file']
        assert pool.time[index] == float(row['time']) == pytest.approx(int(row['frame']) / 25)
        [(_, source)] = read_frames(reference.src / row['video'], [int(row['frame'])])
        stored = read_image(pool.path(index))
        assert stored.shape[1] == pytest.approx(FRAME_SIZE[0] - FOV_LEFT, abs=3)
        assert cv2.absdiff(stored, source[:, -stored.shape[1] :]).mean() < 4
    assert read_image(reference.pool / 'sheet.jpg').shape[0] > 6 * 128


def test_second_run_adds_only_new_sources(reference, tmp_path):
    src = shutil.copytree(reference.src, tmp_path / 'moved')
    pool = shutil.copytree(reference.pool, src / 'pool')  # inside the source, but not an input
    (src / 'synthetic-0-001.mp4').rename(src / 'renamed.mp4')
    write_test_video(src / '=new é.mp4', make_images(9))
    shutil.copy(src / '=new é.mp4', src / 'copy.mp4')
    before = {path: path.stat().st_mtime_ns for path in pool.glob('frames/*/*')}
    summary = make_pool(src, pool)
    assert (summary['skipped'], len(summary['videos'])) == (4, 4)
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert read_manifest(pool)[-1]['video'] == "'=new é.mp4"


def test_truncated_file_is_completed_and_replaced_file_is_added(tmp_path):
    path = write_test_video(tmp_path / 'a.avi', make_images(1, 60), 'rawvideo', 'bgr24')
    data = truncate_file(path)
    [first] = make_pool(path, tmp_path / 'pool')['videos']
    assert 'truncated' in first['problem'] and first['kept']
    path.write_bytes(data)
    [second] = make_pool(path, tmp_path / 'pool')['videos']
    assert (second['problem'], second['read']) == (None, 60)
    write_test_video(path, make_images(2), 'rawvideo', 'bgr24')
    assert [video['read'] for video in make_pool(path, tmp_path / 'pool')['videos']] == [60, 40]


def test_time_limit_is_divided_and_later_runs_resume(reference, tmp_path, monkeypatch):
    clock = itertools.count()  # advances by one second for each frame
    monkeypatch.setattr(pool_builder, 'time', SimpleNamespace(monotonic=lambda: next(clock)))
    for run_count in 1, 2:
        videos = make_pool(reference.src, tmp_path, seconds=90, workers=1)['videos']
        assert all(
            20 < video['read'] / run_count < 32 and not video['finished'] for video in videos
        )
    assert set(Pool.open(tmp_path).video) == {1, 2, 3}
    videos = make_pool(reference.src, tmp_path, seconds=90, workers=1)['videos']
    for video, uninterrupted in zip(videos, reference.summary['videos'], strict=True):
        assert video['finished'] and video['read'] == 64
        assert (
            0 <= video['kept'] - uninterrupted['kept'] <= 2
        )  # each run keeps its first usable frame
        name = f'records/{video["video"]:05}.prints'
        assert (tmp_path / name).stat().st_size == (reference.pool / name).stat().st_size
    resumed, expected = read_pool_files(tmp_path), read_pool_files(reference.pool)
    common = {name for name in resumed if name.endswith('.jpg')} & expected.keys()
    assert len(common) > 6 and all(resumed[name] == expected[name] for name in common)


def test_full_disk_leaves_resumable_pool(reference, tmp_path, monkeypatch):
    write_counter = itertools.count()

    def write_until_disk_is_full(*args):
        if next(write_counter) >= 7:
            raise OSError(errno.ENOSPC, 'No space left on device')
        write_image(*args)

    with monkeypatch.context() as patch, pytest.raises(OSError, match='No space'):
        patch.setattr(extraction, 'write_image', write_until_disk_is_full)
        make_pool(reference.src, tmp_path, workers=1)
    pool = Pool.open(tmp_path)
    assert len(pool) and all(pool.path(index).exists() for index in range(len(pool)))
    make_pool(reference.src, tmp_path)
    assert read_pool_files(tmp_path) == read_pool_files(reference.pool)


def test_killed_run_resumes_without_torch(reference, tmp_path):
    code = 'import sys; sys.modules["torch"] = None; from mmpolyp.cli import main; main()'
    command = [
        sys.executable,
        '-c',
        code,
        'frames',
        reference.src,
        '--out',
        tmp_path,
        '--workers',
        '1',
    ]
    with subprocess.Popen(command) as process:
        while len(list(tmp_path.glob('frames/*'))) < 2 and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert is_pool(tmp_path)
    assert make_pool(reference.src, tmp_path)['skipped'] >= 1
    assert read_pool_files(tmp_path) == read_pool_files(reference.pool)


@pytest.mark.parametrize('kind', ['recording', 'stills'])
def test_killed_run_resumes_at_its_last_checkpoint(tmp_path, monkeypatch, kind):
    source = tmp_path / 'src'
    if kind == 'recording':
        source = write_test_video(tmp_path / 'a.mp4', make_images(1, 100), options={'g': '10'})
    else:
        for seed in range(10):
            write_image(source / f'{seed}.png', make_images(seed, 1)[0][seed:])
    monkeypatch.setattr(extraction, '_MIN_CHECKPOINT_INTERVAL_SECONDS', 0)
    monkeypatch.setattr(extraction, '_MAX_CHECKPOINT_TIME_FRACTION', math.inf)
    write_counter, killed = itertools.count(), tmp_path / 'killed'

    def write_and_copy_pool(*args):
        write_image(*args)
        if next(write_counter) == 5:  # the copy has the files that a kill would leave
            shutil.copytree(tmp_path / 'pool', killed)

    monkeypatch.setattr(extraction, 'write_image', write_and_copy_pool)
    [expected] = make_pool(source, tmp_path / 'pool')['videos']
    [record] = load_records(killed)
    assert len(record.frame_indices) >= 4 and not record.finished
    first_path = min(killed.glob('frames/*/*'))
    modification_time = first_path.stat().st_mtime_ns
    [resumed] = make_pool(source, killed)['videos']
    assert first_path.stat().st_mtime_ns == modification_time
    assert resumed['read'] == expected['read'] and abs(resumed['kept'] - expected['kept']) <= 1
    assert len(list(killed.glob('frames/*/*'))) == len(set(Pool.open(killed).frame))
    name = 'records/00001.prints'
    assert (killed / name).stat().st_size == (tmp_path / 'pool' / name).stat().st_size


@pytest.mark.parametrize('channels', [(1, 1, 1), (2, 1, 0), (2, 1, 2)])
@pytest.mark.parametrize('stained_count', [15, 60])
def test_greyscale_or_dyed_recording_is_kept(tmp_path, channels, stained_count):
    images = make_images(1, 60)
    images[:stained_count] = [image[..., channels].copy() for image in images[:stained_count]]
    path = write_test_video(tmp_path / 'a.mp4', images, options={'g': '5', 'preset': 'ultrafast'})
    [video] = make_pool(path, tmp_path / 'pool')['videos']
    assert video['kept'] >= 4 and set(video['dropped']) == {'near-copy'}


def test_frame_directories_and_stills(tmp_path):
    for index, image in enumerate(make_images(1)):
        write_image(tmp_path / f'src/frames/{index}.JPG', image)
    (tmp_path / 'src/frames/20.JPG').write_bytes(b'broken')
    for seed in range(4):
        write_image(tmp_path / f'src/stills/{seed}.png', make_images(seed, 1)[0][seed:])
    shutil.copy(tmp_path / 'src/stills/3.png', tmp_path / 'src/stills/4.png')
    frames, stills = make_pool(tmp_path / 'src', tmp_path / 'pool')['videos']
    assert frames['problem'] == 'cannot read 20.JPG' and 3 <= frames['kept'] <= 6
    assert (stills['kept'], stills['dropped']) == (4, {'near-copy': 1})
    pool = Pool.open(tmp_path / 'pool')
    assert (np.isnan(pool.time) == (pool.video == 2)).all()
    assert all(
        row['source_file'].split('.')[0] == row['frame'] for row in read_manifest(tmp_path / 'pool')
    )
    write_image(tmp_path / 'src/stills/00.png', make_images(7, 1)[0])
    assert make_pool(tmp_path / 'src', tmp_path / 'pool')['kept'] == len(pool) + 1


def test_panel_is_excluded_after_layout_change(tmp_path):
    def shrink_fov(image):
        frame = np.zeros_like(image)
        frame[8:136, 126:] = cv2.resize(image[:, FOV_LEFT:], (130, 128))
        return cv2.putText(frame, 'NAME', (FOV_LEFT + 1, 76), 0, 0.3, (255, 255, 0))

    frames = make_images(1, 80)
    write_test_video(tmp_path / 'a.mp4', frames[:60] + [shrink_fov(image) for image in frames[60:]])
    make_pool(tmp_path / 'a.mp4', tmp_path / 'pool')
    pool = Pool.open(tmp_path / 'pool')
    assert pool.frame.max() >= 60
    for index in range(len(pool)):
        image = read_image(pool.path(index)).astype(int)
        assert (image[..., 0] - image[..., 2]).max() < 60


def test_crop_follows_moving_fov(tmp_path):
    wide_images = [frame.image for frame in SyntheticClip(20, FRAME_SIZE, 2)]
    mirrored_images = [image[:, ::-1].copy() for image in make_images(3, 20)]
    write_test_video(tmp_path / 'a.mp4', make_images(1, 100) + mirrored_images + wide_images)
    make_pool(tmp_path / 'a.mp4', tmp_path / 'pool')
    pool = Pool.open(tmp_path / 'pool')
    assert set(np.digitize(pool.frame, [100, 120])) == {0, 1, 2}
    for index, frame in enumerate(pool.frame):
        expected = FRAME_SIZE[0] if frame >= 120 else FRAME_SIZE[0] - FOV_LEFT
        assert read_image(pool.path(index)).shape[1] == pytest.approx(expected, abs=6)


def test_make_pool_protects_existing_files(reference, tmp_path):
    pool = shutil.copytree(reference.pool, tmp_path / 'pool')
    with pytest.raises(MMPolypError, match='other settings'):
        make_pool(reference.src, pool, ExtractionSettings(size=64))
    assert read_pool_files(pool) == read_pool_files(reference.pool)
    make_pool(
        reference.src / 'synthetic-0-002.mp4', pool, ExtractionSettings(size=64), overwrite=True
    )
    assert {read_image(path).shape[1] for path in pool.glob('frames/*/*')} == {64}
    (tmp_path / 'other/frames').mkdir(parents=True)
    with pytest.raises(MMPolypError, match='frames exists'):
        make_pool(reference.src, tmp_path / 'other')
    with pytest.raises(MMPolypError, match='overlaps its input'):
        make_pool(reference.src, reference.src)


def test_multiple_sources_get_unique_names_and_are_read_once(reference, tmp_path, capsys):
    for number, directory in enumerate(('jan/room', 'feb/room', '.'), 1):
        (tmp_path / directory).mkdir(parents=True, exist_ok=True)
        shutil.copy(reference.src / f'synthetic-0-00{number}.mp4', tmp_path / directory / 'M1.mp4')
    sources = [str(tmp_path / name) for name in ('jan/room', 'feb/room', 'M1.mp4')]
    pool = tmp_path / 'pool'
    main(['frames', *sources, '--out', str(pool)])
    names = list(dict.fromkeys(row['video'] for row in read_manifest(pool)))
    assert names == ['jan/room/M1.mp4', 'feb/room/M1.mp4', 'M1.mp4']
    assert (pool / 'index.npy').read_bytes() == (reference.pool / 'index.npy').read_bytes()
    main(['frames', *sources, str(pool), '--out', str(pool)])  # as a wildcard now expands
    assert '3 source(s) were already in the pool' in capsys.readouterr().out


def test_open_rejects_newer_or_damaged_pool(reference, tmp_path):
    pool = shutil.copytree(reference.pool, tmp_path / 'pool')
    truncate_file(pool / 'index.npy')
    with pytest.raises(MMPolypError, match='index.npy: damaged'):
        Pool.open(pool)
    (pool / 'pool.json').write_text(json.dumps({'version': 2}))
    with pytest.raises(MMPolypError, match='upgrade'):
        Pool.open(pool)


def test_cli_reports_unreadable_files_and_fails_without_frames(tmp_path, capsys):
    (tmp_path / 'src').mkdir()
    (tmp_path / 'src/bad.mp4').write_text('not a video')
    command = ['frames', str(tmp_path / 'src'), '--out', str(tmp_path / 'pool')]
    with pytest.raises(SystemExit, match='no frame was kept'):
        main(command)
    assert len(Pool.open(tmp_path / 'pool')) == 0
    write_test_video(tmp_path / 'src/good.mp4', make_images(1))
    main(command)
    output = capsys.readouterr().out
    assert 'of 40 frames from 2 source(s)' in output and 'bad.mp4: not a readable video' in output


def test_empty_files_and_broken_links_are_not_duplicates(tmp_path):
    (src := tmp_path / 'src').mkdir()
    (src / 'a.mp4').touch()
    (src / 'b.mp4').symlink_to(tmp_path / 'unplugged.mp4')
    summary = make_pool(src, tmp_path / 'pool')
    assert len(summary['videos']) == 2 and not summary['skipped']
