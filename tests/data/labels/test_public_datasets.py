"""Miniature copies of the public datasets, and of the standard COCO, YOLO and VOC layouts."""

import numpy as np
import pytest

from helpers.label_sets import (
    BOX,
    get_column,
    get_diagnostic_subjects,
    make_box_mask,
    make_random_image,
    make_voc_xml,
    run_import,
)
from mmpolyp.data.io.images import read_image
from mmpolyp.data.labels.importer import import_labels
from mmpolyp.data.video.reader import read_frames
from mmpolyp.data.video.writer import open_video_writer
from mmpolyp.utils.files import read_json


def test_ldpolypvideo(tmp_path):
    files = {}
    for subset, video in [('TrainValid', 1), ('TrainValid', 2), ('TrainValid', 10), ('Test', 101)]:
        for frame, text in [('0001', '0\n'), ('0002', '1\n10 20 40 50\n')]:
            files[f'{subset}/Images/{video}/{frame}.jpg'] = None
            files[f'{subset}/Annotations/{video}/{frame}.txt'] = text
    files |= {'Test/Images/101/0003.jpg': None, 'Test/Annotations/102/0003.txt': '0'}
    result, images = run_import(tmp_path, files)
    assert result.images == {'train': 4, 'val': 2, 'test': 2}
    first, second = images['Test/Images/101/0001.jpg'], images['Test/Images/101/0002.jpg']
    assert (first['boxes'], second['boxes'], second['split']) == ([], [BOX], 'test')
    assert (first['frame_id'], second['frame_id']) == (1, 2)
    assert first['video'] == second['video'] == {'id': 1, 'name': 'Test/Images/101'}
    assert get_diagnostic_subjects(result, 'unknown') == ['Test/Images/101/0003.jpg']
    assert get_diagnostic_subjects(result, 'missing') == ['Test/Annotations/102/0003.txt']


@pytest.mark.parametrize(
    'image, label',
    [
        ('{v}/{f}.png', '{v}/{f}_mask.png'),
        ('images/{v:03}-{f}.png', 'masks/{v:03}-{f}_polyp.png'),
    ],
)
def test_cvc_videoclinicdb(tmp_path, image, label):
    files = {}
    for video in range(1, 19):
        for frame in range(1, 11):
            files[image.format(v=video, f=frame)] = None
            files[label.format(v=video, f=frame)] = make_box_mask(*[BOX] * (frame > 1))
    _, images = run_import(tmp_path, files)
    test_videos = {int(x['video']['name']) for x in images.values() if x['split'] == 'test'}
    assert test_videos == {2, 5, 10, 18}
    frames = [x for x in images.values() if int(x['video']['name']) == 2]
    assert [x['frame_id'] for x in frames] == list(range(1, 11))
    assert [x['boxes'] for x in frames] == [[]] + 9 * [[BOX]]


def test_cvc_clinicdb_with_soft_edges_and_speckles(tmp_path):
    gt_mask = np.maximum(
        make_box_mask((9, 19, 41, 51), value=90), make_box_mask(BOX, (70, 5, 73, 8))
    )
    result, images = run_import(tmp_path, {'Original/1.tif': None, 'Ground Truth/1.tif': gt_mask})
    assert get_column(images, 'boxes') == {'Original/1.tif': [BOX]}
    assert get_diagnostic_subjects(result, 'speckles') == ['Ground Truth/1.tif']


def test_kvasir_seg(tmp_path):
    keys = ('xmin', 'ymin', 'xmax', 'ymax')
    boxes = [dict(zip(keys, box, strict=True), label='polyp') for box in (BOX, (0, 0, 61, 1))]
    entries = {'a': {'width': 80, 'height': 60, 'bbox': boxes}}
    files = {'images/a.jpg': None, 'masks/a.jpg': make_box_mask(BOX), 'kavsir_bboxes.json': entries}
    result, images = run_import(tmp_path, files)
    assert get_column(images, 'boxes') == {'images/a.jpg': [BOX]}
    assert get_diagnostic_subjects(result, 'degenerate') == ['images/a.jpg']


def test_polypgen(tmp_path):
    sequence = 'sequenceData/positive/seq1'
    expected = {
        'data_C1/images_C1/a.jpg': [BOX],
        'data_C1/images_C1/mask_only.jpg': [BOX],
        'data_C6/images_C6/negative.jpg': [],
        f'{sequence}/images_seq1/s_9.jpg': [BOX],
        f'{sequence}/images_seq1/s_10.jpg': [],
        'sequenceData/negativeOnly/seq1_neg/n_1.jpg': [],
    }
    labels = {
        'data_C1/bbox_C1/a_mask.txt': 'polyp 10 20 40 50',
        'data_C1/masks_C1/mask_only_mask.jpg': make_box_mask(BOX),
        'data_C6/bbox_C6/negative.txt': '',
        f'{sequence}/bbox_seq1/s_9.txt': 'polyp 10 20 40 50',
        f'{sequence}/bbox_seq1/s_10.txt': '',
        f'{sequence}/masks_seq1/s_9_mask.txt': 'polyp 1 2 9 9',
    }
    ignored_files = dict.fromkeys(['data_C1/bbox_image_C1/a.jpg', 'imagesAll_positive/a.jpg'])
    result, images = run_import(tmp_path, dict.fromkeys(expected) | labels | ignored_files)
    assert get_column(images, 'boxes') == expected and not result.notes
    assert [name for name in images if images[name]['split'] == 'test'] == [list(expected)[2]]
    assert [x['frame_id'] for name, x in images.items() if sequence in name] == [9, 10]
    assert len({x['video_id'] for x in images.values() if x['video']}) == 2


def test_sun_seg_ignores_auxiliary_labels(tmp_path):
    files = {}
    for subset, case in ('TrainDataset', 'case1_1'), ('TestEasyDataset/Unseen', 'case2_3'):
        files[f'{subset}/Frame/{case}/x_image0001.jpg'] = None
        files[f'{subset}/GT/{case}/x_image0001.png'] = make_box_mask(BOX)
        for kind in ('Edge', 'Scribble', 'Polygon'):
            files[f'{subset}/{kind}/{case}/x_image0001.png'] = make_box_mask((1, 1, 20, 20))
        files[f'{subset}/Classification/classification.txt'] = 'x_image0001.jpg\tadenoma'
        boxes = {'images': [{'id': 'x', 'file_name': 'x_image0001'}], 'annotation': [{'id': 'x'}]}
        files[f'{subset}/Detection/bbox_annotation.json'] = boxes
    result, images = run_import(tmp_path, files)
    rows = {(x['patient'], x['split'], *x['boxes']) for x in images.values()}
    assert rows == {('case1', 'train', BOX), ('case2', 'test', BOX)} and not result.notes


def test_piccolo(tmp_path):
    files = {}
    for video, split in enumerate(('train', 'validation', 'test'), 1):
        stem = f'00{video}_VP{video}_frame0075'
        files[f'{split}/polyps/{stem}.png'] = None
        files[f'{split}/masks/{stem}_Corrected.tif'] = make_box_mask(BOX)
        files[f'{split}/void/{stem}.tif'] = make_box_mask((0, 0, 9, 60))
    result, images = run_import(tmp_path, files)
    rows = {(x['patient'], x['split'], *x['boxes']) for x in images.values()}
    assert rows == {('VP1', 'train', BOX), ('VP2', 'val', BOX), ('VP3', 'test', BOX)}
    assert not result.notes


def test_cvc_colondb(tmp_path):
    contour = make_box_mask(BOX) - make_box_mask((11, 21, 39, 49))
    result, images = run_import(
        tmp_path, {'7.tiff': None, 'p7.tiff': make_box_mask(BOX), 'cp7.tiff': contour}
    )
    assert get_column(images, 'boxes') == {'7.tiff': [BOX]} and not result.notes


def test_edd2020(tmp_path):
    files = {
        'originalImages/EDD2020_B0001.jpg': None,
        'bbox/EDD2020_B0001.txt': '10 20 40 50 cancer\n1 2 30 40 BE\n',
        'masks/EDD2020_B0001_BE.tif': make_box_mask(BOX),
        'class_list.txt': 'BE\nHGD\ncancer\n\n',
    }
    result, images = run_import(tmp_path, files)
    assert result.classes == ['BE', 'HGD', 'cancer'] and not result.notes
    assert list(get_column(images, 'classes').values()) == [['cancer', 'BE']]


def test_gastric_polyps_are_split_by_examination(tmp_path):
    files = {}
    for index in range(40):
        stem = f'{100000 + index}_20150104001{index // 4:03}{index % 4:03}'
        files |= {f'TrainValImages/{stem}.jpg': None, f'Annotations/{stem}.xml': make_voc_xml(BOX)}
    result, images = run_import(tmp_path, files)
    assert result.classes == ['polyp'] and all(result.images.values())
    assert len({(x['patient'], x['split']) for x in images.values()}) == 10


def test_sun(tmp_path):
    names = ['c_a2_image0001.jpg', 'c_a2_image0002.jpg', 'c_a10_image0001.jpg']
    files = {f'sundatabase_positive_part1/case1/{name}': None for name in names}
    files['sundatabase_negative_part1/case1/n_image0001.jpg'] = None
    lines = [f'{name} 10,20,40,50,0' for name in sorted(names)]
    files['sundatabase_positive_part1/annotation_txt/case1.txt'] = '\n'.join(lines) + ' 1,2,9,9,0'
    _, images = run_import(tmp_path, files)
    frames = [images[f'sundatabase_positive_part1/case1/{name}'] for name in names]
    assert [x['frame_id'] for x in frames] == [0, 1, 2]
    assert [x['boxes'] for x in frames] == [[BOX], [BOX, (1, 2, 9, 9)], [BOX]]
    negative = images['sundatabase_negative_part1/case1/n_image0001.jpg']
    assert negative['boxes'] == [] and negative['video'] != frames[0]['video']


@pytest.mark.parametrize(
    'table', ['unique_video_name,fps\n001-010,29.97\n', '\ufeffVideos\r\nname;FPS\r\n001-010;29,97']
)
def test_real_colon(tmp_path, table):
    files = {'video_info.csv': table}
    for video in ('001-010', '001-011', '002-013'):
        label = make_voc_xml(BOX, name='lesion', extra=f'<unique_id>{video}_1</unique_id>')
        files[f'{video}_frames/{video}_70.jpg'] = None
        files[f'{video}_annotations/{video}_70.xml'] = label
    _, images = run_import(tmp_path, files)
    rows = [
        (x['split'], x['video'].get('fps'), x['frame_id'], *x['instances']) for x in images.values()
    ]
    assert rows == [
        ('train', 29.97, 70, '001-010_1'),
        ('val', None, 70, '001-011_1'),
        ('test', None, 70, '002-013_1'),
    ]


def test_kumc(tmp_path):
    files = {}
    for stem, name in [
        ('train2019/{}/1', 'adenomatous'),
        ('val2019/{}/3/1', 'hyperplastic'),
        ('test2019/{}/3/1', 'adenomatous'),
    ]:
        files[f'PolypsSet/{stem.format("Image")}.jpg'] = None
        files[f'PolypsSet/{stem.format("Annotation")}.xml'] = make_voc_xml(BOX, name=name)
    _, images = run_import(tmp_path, files)
    assert [(x['split'], bool(x['video']), *x['classes']) for x in images.values()] == [
        ('train', False, 'adenomatous'),
        ('val', True, 'hyperplastic'),
        ('test', True, 'adenomatous'),
    ]


def make_coco(*names, category=1, **annotation):
    return {
        'images': [{'id': index, 'file_name': name} for index, name in enumerate(names)],
        'annotations': [
            {'image_id': 0, 'category_id': category, 'bbox': [10, 20, 30, 30], **annotation}
        ],
        'categories': [{'id': category, 'name': 'ulcer', 'supercategory': 'lesions'}],
    }


def test_coco_resolves_foreign_absolute_paths(tmp_path):
    labels = make_coco('C:\\x\\b\\É.JPG', 'C:\\x\\a\\É.JPG', 'gone.jpg', attributes={'track_id': 0})
    labels['categories'].append({'id': 0, 'name': 'lesions'})
    files = dict.fromkeys(['images/a/É.JPG', 'images/b/É.JPG', '__MACOSX/images/a/É.JPG'])
    files['annotations/all.json'] = labels
    result, images = run_import(tmp_path, files, 'annotations/all.json')
    assert get_column(images, 'instances') == {'images/a/É.JPG': [], 'images/b/É.JPG': [0]}
    assert result.classes == ['ulcer']
    assert get_diagnostic_subjects(result, 'missing') == ['annotations/all.json: gone.jpg']


def test_coco_with_one_file_per_split(tmp_path):
    files = {}
    for split in ('train', 'val'):
        files[f'{split}2017/1.jpg'] = None
        files[f'annotations/instances_{split}2017.json'] = make_coco('1.jpg', category=0)
    files['test2017/2.jpg'] = None
    files['annotations/info_test2017.json'] = {'images': make_coco('2.jpg')['images']}
    result, images = run_import(tmp_path, files)
    assert get_column(images, 'split') == {'train2017/1.jpg': 'train', 'val2017/1.jpg': 'val'}
    assert get_diagnostic_subjects(result, 'images whose labels are unknown') == ['test2017/2.jpg']


def test_import_extracts_labelled_video_frames(tmp_path):
    (tmp_path / 'set').mkdir()
    with open_video_writer(tmp_path / 'set/clip.mp4', 25) as write_frame:
        for seed in range(6):
            write_frame(make_random_image(seed))
    labels = make_coco('clip.mp4', 'clip.mp4', instance_id=3)
    labels['videos'] = [{'id': 7, 'name': 'clip.mp4', 'fps': 25}]
    for image, frame in zip(labels['images'], (4, 1), strict=True):
        image.update(video_id=7, frame_id=frame)
    _, images = run_import(tmp_path, {'clip.json': labels}, 'clip.json')
    assert [(x['frame_id'], x['instances']) for x in images.values()] == [(1, []), (4, [3])]
    frames = read_frames(tmp_path / 'set/clip.mp4', [1, 4])
    for (name, image), (_, pixels) in zip(images.items(), frames, strict=True):
        assert np.abs(read_image(tmp_path / name).astype(int) - pixels).mean() < 8
        assert image['video'].items() >= {'id': 1, 'name': 'clip.mp4', 'fps': 25}.items()


def test_imported_video_frames_keep_their_timestamps(tmp_path):
    timestamps = [0, 0.2, 0.4, 7.0, 7.2, 7.4, 7.6]  # the recording was paused
    with open_video_writer(tmp_path / 'clip.mp4', 5) as write_frame:
        for seed, timestamp in enumerate(timestamps):
            write_frame(make_random_image(seed), timestamp)
    first_path = import_labels(tmp_path / 'clip.mp4', tmp_path / 'first', only='test').test
    second_path = import_labels(first_path, tmp_path / 'second', only='test').test
    for path in first_path, second_path:
        assert [image['time'] for image in read_json(path)['images']] == pytest.approx(timestamps)


def test_yolo_missing_label_is_negative_only_in_labelled_directories(tmp_path):
    files = dict.fromkeys(['train/images/a.jpg', 'train/images/b.jpg', 'test/images/c.jpg'])
    files |= {'valid/images/a.jpg': None, 'data.yaml': 'names:\n  0: no\n  1: ulcer\n'}
    files['train/labels/a.txt'] = '1 0.5 0.5 0.25 0.5'
    files['valid/labels/a.txt'] = '0 0.25 0.5 0.5 0.25 0.75 0.75'
    result, images = run_import(tmp_path, files, test=0)
    assert {name: (x['split'], x['boxes'], x['classes']) for name, x in images.items()} == {
        'train/images/a.jpg': ('train', [(30, 15, 50, 45)], ['ulcer']),
        'train/images/b.jpg': ('train', [], []),
        'valid/images/a.jpg': ('val', [(20, 15, 60, 45)], ['no']),
    }
    assert get_diagnostic_subjects(result, 'unknown') == ['test/images/c.jpg']


def test_yolo_with_one_based_class_indices(tmp_path):
    text = '1 .5 .5 .2 .2\n2 .5 .5 .4 .4'
    _, images = run_import(tmp_path, {'a.jpg': None, 'a.txt': text, 'classes.txt': 'polyp\nulcer'})
    assert images['a.jpg']['classes'] == ['polyp', 'ulcer']


def test_voc_with_split_lists(tmp_path):
    files = {f'JPEGImages/{stem}.jpg': None for stem in 'abcd'}
    files |= {f'Annotations/{stem}.xml': make_voc_xml(BOX) for stem in 'abc'}
    files |= {'ImageSets/Main/val.txt': 'a\r\n', 'ImageSets/Main/test.txt': 'b\r\n'}
    _, images = run_import(tmp_path, files)
    splits = {name[-5]: split for name, split in get_column(images, 'split').items()}
    assert splits == {'a': 'val', 'b': 'test', 'c': 'train'}


def test_cvat_mask_colours_map_to_classes(tmp_path):
    colours = np.dstack(
        [make_box_mask(), make_box_mask((50, 5, 70, 25), value=128), make_box_mask(BOX, value=128)]
    )
    files = {'JPEGImages/a.jpg': None, 'SegmentationClass/a.png': colours}
    files['labelmap.txt'] = '# label:rgb\nbackground:0,0,0::\npolyp:128,0,0::\nulcer:0,128,0::\n'
    (image,) = run_import(tmp_path, files)[1].values()
    assert (image['classes'], image['boxes']) == (['polyp', 'ulcer'], [BOX, (50, 5, 70, 25)])
