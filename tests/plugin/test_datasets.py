"""FrameDataset, LesionDataset and VideoBalancedSampler."""

import json
from collections import Counter

import cv2
import numpy as np
import pytest

from mmpolyp.data.pool.index import write_pool_index
from mmpolyp.plugin.datasets import FrameDataset, LesionDataset, VideoBalancedSampler
from mmpolyp.utils.errors import MMPolypError


def test_frame_dataset_reads_directory_tree_and_skips_unreadable_file(tmp_path):
    _, encoded = cv2.imencode('.png', np.full((120, 160, 3), 99, np.uint8))
    for name in ('a/b/é.JPG', 'c.png', '__MACOSX/x.jpg', '.hidden.jpg'):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        encoded.tofile(tmp_path / name)
    (tmp_path / 'broken.jpg').write_text('no image')
    dataset = FrameDataset(str(tmp_path), [dict(type='LoadFrame')])
    assert len(dataset) == 3
    assert {dataset[index]['img'].shape for index in range(3)} == {(120, 160, 3)}


def test_frame_dataset_rejects_missing_empty_or_unreadable_directory(tmp_path):
    with pytest.raises(MMPolypError, match='missing: no such directory'):
        FrameDataset(str(tmp_path / 'missing'))
    with pytest.raises(MMPolypError, match='contains no images'):
        FrameDataset(str(tmp_path))
    (tmp_path / 'broken.jpg').write_text('no image')
    with pytest.raises(MMPolypError, match='most images are unreadable.*broken.jpg'):
        FrameDataset(str(tmp_path), [dict(type='LoadFrame')])[0]


def test_neighbour_is_nearby_frame_of_same_video(tmp_path):
    rows = [(1, 0, 0.0), (1, 10, 0.4), (1, 90, 3.6), (2, 0, 0.0), (3, 0, np.nan), (3, 1, np.nan)]
    write_pool_index(tmp_path, rows)
    dataset = FrameDataset(str(tmp_path), neighbour_seconds=1)
    assert [dataset[index]['video'] for index in range(6)] == [0, 0, 0, 1, 2, 3]
    paths = [dataset[index]['img_path'] for index in range(6)]
    neighbours = [
        {paths.index(dataset[index].get('neighbour_path', path)) for _ in range(60)}
        for index, path in enumerate(paths)
    ]
    assert neighbours == [{0, 1}, {0, 1}, {2}, {3}, {4}, {5}]


@pytest.mark.parametrize(('balance', 'expected_count'), [(0, 900), (0.5, 750), (1, 500)])
def test_sampler_balances_videos(tmp_path, balance, expected_count):
    write_pool_index(tmp_path, [(1 + (index >= 900), index, index / 25) for index in range(1000)])
    dataset = FrameDataset(str(tmp_path))
    sampler = VideoBalancedSampler(dataset, balance, seed=0)
    indices = list(sampler)
    counts = Counter(dataset[index]['video'] for index in indices)
    assert counts[0] == pytest.approx(expected_count, abs=35)
    assert balance or sorted(indices) == list(range(1000))
    sampler.set_epoch(1)
    assert list(sampler) != indices


def test_sampler_partitions_epoch_across_ranks(monkeypatch):
    indices = []
    for rank in range(2):
        monkeypatch.setattr('mmengine.dataset.sampler.get_dist_info', lambda rank=rank: (rank, 2))
        indices += VideoBalancedSampler(range(10), seed=0)
    assert sorted(indices) == list(range(10))


def test_lesion_dataset_keeps_negative_frames_and_reads_classes_from_file(tmp_path):
    coco = {
        'images': [{'id': 7, 'file_name': 'x/a.jpg'}, {'id': 8, 'file_name': 'b.jpg'}],
        'annotations': [{'image_id': 7, 'category_id': 9, 'bbox': [1, 2, 3, 4]}],
        'categories': [{'id': 9, 'name': 'Ulcer'}, {'id': 0, 'name': 'polyp'}],
    }
    (tmp_path / 'labels.json').write_text(json.dumps(coco))
    dataset = LesionDataset(ann_file=str(tmp_path / 'labels.json'))
    assert dataset.metainfo['classes'] == ('polyp', 'Ulcer')
    assert dataset[0]['img_path'] == str(tmp_path / 'x/a.jpg')
    assert dataset[0]['instances'] == [{'ignore_flag': 0, 'bbox': [1, 2, 4, 6], 'bbox_label': 1}]
    assert dataset[1]['instances'] == []
