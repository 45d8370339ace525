"""Removing held-out patients, videos and duplicates from a pool."""

import itertools
import shutil
from types import SimpleNamespace

import pytest

from helpers.label_sets import make_random_image
from mmpolyp.data.curation import pool_builder
from mmpolyp.data.curation.pool_builder import make_pool
from mmpolyp.data.io.images import write_image
from mmpolyp.data.sources.frame_list import list_frames
from mmpolyp.data.splits import held_out
from mmpolyp.data.splits.held_out import HeldOut, add_patient_ids, drop_held_out
from mmpolyp.data.synthetic.clip_writer import write_clips
from mmpolyp.data.video.reader import Video
from mmpolyp.utils.errors import MMPolypError

EMPTY_HELD_OUT = HeldOut()


def get_paths(diagnostics, kind):
    return [item.path for item in diagnostics if item.code == kind.code]


@pytest.fixture(scope='module')
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp('clips'), 2, 40, (320, 240), panel=True).parent


@pytest.mark.parametrize('crop', [(slice(None), slice(None)), (slice(12, -12), slice(92, -12))])
def test_still_from_any_frame_excludes_its_recording(clips, tmp_path, crop):
    make_pool(clips, tmp_path / 'pool')
    pool = list_frames(tmp_path / 'pool')
    assert len(pool['videos']) == 2 and len(pool['images']) < 20
    for frame in Video(min(clips.glob('*.mp4'))):
        write_image(tmp_path / 'still/0.jpg', frame.to_bgr()[crop])
        remaining, diagnostics = drop_held_out(
            pool, HeldOut.from_coco(list_frames(tmp_path / 'still'))
        )
        assert {image['video_id'] for image in remaining['images']} == {2}
        assert set(get_paths(diagnostics, held_out.HELD_OUT_DUPLICATE)) == {
            f'{clips.name}/synthetic-0-001.mp4'
        }


def test_unfinished_recording_is_excluded(clips, tmp_path, monkeypatch):
    clock = itertools.count()  # advances by one second for each frame
    monkeypatch.setattr(pool_builder, 'time', SimpleNamespace(monotonic=lambda: next(clock)))
    videos = make_pool(clips, tmp_path, seconds=70, workers=1, share_time=False)['videos']
    [finished_id] = [video['video'] for video in videos if video['finished']]
    remaining, diagnostics = drop_held_out(list_frames(tmp_path), EMPTY_HELD_OUT)
    assert {image['video_id'] for image in remaining['images']} == {finished_id}
    assert get_paths(diagnostics, held_out.UNFINISHED_RECORDING)


@pytest.mark.parametrize(
    ('held_out_fields', 'matching_name', 'other_name'),
    [
        ({'patient': 'P07'}, 'patient_7_withdrawal.mp4', 'P17_withdrawal.mp4'),
        ({'patient': 7}, '07/a.mp4', 'room_7.mp4'),
        ({'patient': '4471903'}, 'colon_4471903.mp4', 'colon_44719031.mp4'),
        ({'patient': 4}, 'pt4.mp4', '4472011_pt4.mp4'),
        ({'patient': 4}, '4_colon.mp4', '04-03-2031 colon.mp4'),
        ({'patient': 'patient1'}, 'P01.mp4', 'patient101_001_cecum.mp4'),
        ({'patient': 'P04'}, 'case 4.mp4', '2031/04/25/a.mp4'),
        ({'patient': 'Birch'}, '2031 birch.mp4', 'birchwood.mp4'),
        ({'patient': 'Birch'}, 'birch/case2.mp4', 'cedar/case3.mp4'),
        ({'patient': 'oslo', 'source': 'oslo/case7/1.jpg'}, 'case7.mp4', 'case8.mp4'),
        ({'patient': 'birch', 'source': 'birch/case1/1.jpg'}, 'birch/case1.mp4', 'cedar/case1.mp4'),
        ({'patient': 'p02', 'source': 'P02/case1/1.jpg'}, 'P02/case9.mp4', 'P01/case8.mp4'),
        ({'patient': '#001'}, '001-2/a.mp4', '002-1/a.mp4'),
        ({'patient': '#001'}, '001b.mp4', '002b.mp4'),
        ({'patient': '4471903'}, '20260310_4471903.mp4', '20260310_4471904.mp4'),
        ({'video_id': 1}, 'raw/Clip_03_full.mp4', 'raw/clip30.mp4'),
    ],
)
def test_recording_is_matched_by_name(clips, tmp_path, held_out_fields, matching_name, other_name):
    write_image(tmp_path / 'test/a.jpg', make_random_image(0))
    test_set = list_frames(tmp_path / 'test') | {'videos': [{'id': 1, 'name': 'set/clip3'}]}
    test_set['images'][0].update(held_out_fields)
    for clip, name in zip(clips.glob('*.mp4'), (matching_name, other_name), strict=True):
        (tmp_path / 'src' / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(clip, tmp_path / 'src' / name)
    make_pool(tmp_path / 'src', tmp_path / 'pool')
    remaining, _ = drop_held_out(
        add_patient_ids(list_frames(tmp_path / 'pool'), None), HeldOut.from_coco(test_set)
    )
    assert {image['source'] for image in remaining['images']} == {f'src/{other_name}'}


@pytest.mark.parametrize('template', ['{}', 'cecum_{}', 'birch-{}', '0007_{}', '{}b', '{} (2)'])
@pytest.mark.parametrize(
    ('patient', 'other_patient'), [('P02', 'P03'), ('pat12', 'pat13'), ('4471903', '4471904')]
)
def test_still_is_matched_by_id_in_its_name(tmp_path, template, patient, other_patient):
    for seed, name in enumerate([patient, other_patient]):
        write_image(tmp_path / f'pool/{template.format(name)}.jpg', make_random_image(seed))
    write_image(tmp_path / 'test/a.jpg', make_random_image(2))
    test_set = list_frames(tmp_path / 'test')
    test_set['images'][0]['patient'] = patient
    pool = add_patient_ids(list_frames(tmp_path / 'pool'), None)
    [image] = drop_held_out(pool, HeldOut.from_coco(test_set))[0]['images']
    assert image['file_name'].endswith(f'/{template.format(other_patient)}.jpg')


@pytest.mark.parametrize(
    'random_id', ['0a91ab0c-d103-46c6-8d28-03a266859a79', '0a91ab0cd10346c68d2803a266859a79']
)
def test_random_id_matches_patient_only_as_a_whole(tmp_path, random_id):
    for seed, name in enumerate([f'{random_id}-mucosa', 'c6-mucosa']):
        write_image(tmp_path / f'pool/{name}.jpg', make_random_image(seed))
    write_image(tmp_path / 'test/a.jpg', make_random_image(2))
    frames, test_set = list_frames(tmp_path / 'pool'), list_frames(tmp_path / 'test')
    for patient, expected_name in ('c6', random_id), (random_id, 'c6'):
        test_set['images'][0]['patient'] = patient
        [image] = drop_held_out(frames, HeldOut.from_coco(test_set))[0]['images']
        assert image['file_name'].endswith(f'{expected_name}-mucosa.jpg')


def test_same_video_name_of_other_patient_is_kept(clips, tmp_path):
    write_image(tmp_path / 'test/a.jpg', make_random_image(0))
    test_set = list_frames(tmp_path / 'test') | {'videos': [{'id': 1, 'name': 'patient4/video1'}]}
    test_set['images'][0].update(patient='patient4', video_id=1)
    for clip, directory in zip(clips.glob('*.mp4'), ('patient04', 'patient05'), strict=True):
        (tmp_path / directory).mkdir()
        shutil.copy(clip, tmp_path / directory / 'video1.mp4')
        make_pool(tmp_path / directory, tmp_path / 'pool')  # one patient at a time
    remaining, _ = drop_held_out(
        add_patient_ids(list_frames(tmp_path / 'pool'), None), HeldOut.from_coco(test_set)
    )
    assert {image['source'] for image in remaining['images']} == {'patient05/video1.mp4'}


def test_duplicate_excludes_all_stills_of_its_patient(tmp_path):
    for seed, name in enumerate(['case1_a', 'case1_b', 'case2_a']):
        write_image(tmp_path / f'pool/{name}.jpg', make_random_image(seed))
    write_image(tmp_path / 'test/anonymous.jpg', make_random_image(0))
    frames = add_patient_ids(list_frames(tmp_path / 'pool'), None)
    remaining, _ = drop_held_out(frames, HeldOut.from_coco(list_frames(tmp_path / 'test')))
    assert [image['patient'] for image in remaining['images']] == ['case2']


def test_unreadable_images_are_skipped_unless_majority(tmp_path):
    write_clips(tmp_path, 1, 3, (96, 80), jpeg=True)
    first, second, _ = sorted(tmp_path.rglob('*.jpg'))
    first.write_text('cut off')
    remaining, diagnostics = drop_held_out(list_frames(tmp_path), EMPTY_HELD_OUT)
    assert (
        len(remaining['images']) == 2
        and first.name in get_paths(diagnostics, held_out.UNREADABLE_IMAGE)[0]
    )
    second.write_text('cut off')
    with pytest.raises(MMPolypError, match='2 of 3 images cannot be read'):
        drop_held_out(list_frames(tmp_path), EMPTY_HELD_OUT)
