"""The native formats of CVAT, Label Studio and LabelMe, and zip archives."""

import base64
import io
import json
import zipfile

import cv2
import numpy as np
import pytest

from helpers.label_sets import (
    BOX,
    HEIGHT,
    WIDTH,
    get_column,
    get_diagnostic_subjects,
    get_lesions,
    make_box_mask,
    make_random_image,
    make_voc_xml,
    run_import,
)
from mmpolyp.data.io.images import encode_jpeg
from mmpolyp.data.labels.importer import import_labels
from mmpolyp.data.labels.reading import archives
from mmpolyp.data.video.writer import open_video_writer
from mmpolyp.utils.errors import MMPolypError

CVAT_BOX = 'xtl="10.00" ytl="20.00" xbr="40.00" ybr="50.00"'


def make_cvat_xml(body, meta=''):
    labels = '<labels><label><name>ulcer</name></label><label><name>polyp</name></label></labels>'
    return f'<annotations><meta><task>{labels}{meta}</task></meta>{body}</annotations>'


def make_cvat_image_xml(**shapes):
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    return make_cvat_xml(
        ''.join(f'<image name="{k}.jpg" {size}>{x}</image>' for k, x in shapes.items())
    )


def test_cvat_for_images(tmp_path):
    shapes = dict(
        box=f'<box label="polyp" {CVAT_BOX}/>',
        rotated='<box label="polyp" xtl="10" ytl="25" xbr="40" ybr="45" rotation="90.00"/>',
        polygon='<polygon label="polyp" points="10,20;40,25.5;30,50"/>',
        ellipse='<ellipse label="polyp" cx="25" cy="35" rx="15" ry="15"/>',
        brush='<mask label="polyp" rle="30, 900" left="10" top="19" width="30" height="31"/>',
        negative='',
        normal='<tag label="Normal"/>',
        tagged='<tag label="polyp"/>',
        point='<points label="polyp" points="20,30"/>',
    )
    files = {f'images/{stem}.jpg': None for stem in shapes}
    result, images = run_import(
        tmp_path, files | {'annotations.xml': make_cvat_image_xml(**shapes)}
    )
    expected = dict.fromkeys(['box', 'polygon', 'ellipse', 'brush'], [('polyp', BOX)])
    expected |= {'rotated': [('polyp', (15, 20, 35, 50))], 'negative': [], 'normal': []}
    assert get_lesions(images) == expected and result.classes == ['ulcer', 'polyp']
    assert get_diagnostic_subjects(result, 'only with points') == [
        'images/tagged.jpg',
        'images/point.jpg',
    ]


@pytest.mark.parametrize('exported_frames', [True, False])
def test_cvat_for_video(tmp_path, exported_frames):
    boxes = (f'<box frame="{k}" outside="{int(k == 5)}" {CVAT_BOX}/>' for k in (1, 2, 4, 5))
    meta = '<start_frame>0</start_frame><stop_frame>5</stop_frame><source>clip.mp4</source>'
    files = {
        'annotations.xml': make_cvat_xml(
            f'<track id="7" label="polyp">{"".join(boxes)}</track>', meta
        )
    }
    if exported_frames:
        files |= {f'images/frame_{frame:06}.PNG': None for frame in range(6)}
    else:
        with open_video_writer(tmp_path / 'set/clip.mp4', 25) as write_frame:
            for seed in range(6):
                write_frame(make_random_image(seed))
    _, images = run_import(tmp_path, files)
    frames = {image['frame_id']: image['instances'] for image in images.values()}
    assert frames == {0: [], 1: [7], 2: [7], 4: [7], 5: []}  # 3 is between two keyframes
    assert len(set(get_column(images, 'video_id').values())) == 1


def test_cvat_tagged_and_open_track_frames_are_not_negative(tmp_path):
    body = f'<track id="0" label="polyp"><box frame="2" {CVAT_BOX}/></track>'
    files = {f'images/frame_{frame:06}.PNG': None for frame in range(4)}
    _, images = run_import(
        tmp_path, files | {'x.xml': make_cvat_xml(body + '<tag frame="1" label="polyp"/>')}
    )
    assert get_lesions(images) == {'frame_000000': [], 'frame_000002': [('polyp', BOX)]}


def make_result(**value):
    return {'original_width': WIDTH, 'original_height': HEIGHT, 'value': value}


def make_task(stem, *annotations, **fields):
    submitted = [{'result': results, **fields} for results in annotations]
    return {'data': {'image': f'/data/upload/3/0a1b2c3d-{stem}.jpg'}, 'annotations': submitted}


def encode_brush_mask(alpha):
    """Encode a mask in Label Studio's RLE, using only runs and no literals."""
    values = np.repeat(alpha.ravel(), 4)
    bits = f'{len(values):032b}{7:05b}' + f'{15:04b}' * 4
    for values_run in np.split(values, np.flatnonzero(np.diff(values)) + 1):
        bits += f'100{len(values_run) - 1:016b}{values_run[0]:08b}'
    return np.packbits([int(bit) for bit in bits]).tolist()


RECTANGLE = dict(x=12.5, y=100 / 3, width=37.5, height=50)


def test_label_studio(tmp_path):
    polyp = make_result(**RECTANGLE, rectanglelabels=['polyp'])
    corners = [[12.5, 100 / 3], [50, 40], [30, 250 / 3]]
    ellipse = dict(x=31.25, y=175 / 3, radiusX=18.75, radiusY=25, ellipselabels=['polyp'])
    separate_results = [make_result(**RECTANGLE), make_result(**RECTANGLE, labels=['polyp'])]
    boxes = [
        make_task('box', [polyp]),
        make_task('twice', [polyp], [polyp]),
        make_task(
            'rotated', [make_result(**RECTANGLE | dict(x=50, rotation=90))]
        ),  # about its corner
        make_task('polygon', [polyp, make_result(points=corners, polygonlabels=['polyp'])]),
        make_task('ellipse', [make_result(**ellipse)]),
        make_task(
            'brush', [make_result(rle=encode_brush_mask(make_box_mask(BOX)), brushlabels=['polyp'])]
        ),
        make_task('separate', [result | {'id': 'r1'} for result in separate_results]),
    ]
    other_tasks = [
        make_task('negative', []),
        make_task('cancelled', [], was_cancelled=True),
        make_task('predicted') | {'predictions': [{'result': [polyp]}]},
        make_task('chosen', [{'value': {'choices': ['Polyp']}}]),
        make_task('filed', [{'value': {'taxonomy': [['Lesion', 'Polyp']]}}]),
        make_task('described', [{'value': {'text': ['a polyp behind the fold']}}]),
    ]
    stems = [entry['data']['image'][24:-4] for entry in boxes + other_tasks]
    files = {f'images/{stem}.jpg': None for stem in stems}
    result, images = run_import(
        tmp_path, files | {'project-3.json': json.dumps(boxes + other_tasks)}
    )
    assert get_lesions(images) == dict.fromkeys(stems[:7], [('polyp', BOX)]) | {'negative': []}
    assert len(get_diagnostic_subjects(result, 'labels are unknown')) == 5


def test_label_studio_json_min_with_local_files(tmp_path):
    region = RECTANGLE | {'rectanglelabels': ['ulcer'], 'original_width': 80, 'original_height': 60}
    tasks = [{'image': '/data/local-files/?d=scans/b/my%20a.jpg', 'label': [region]}]
    files = {'b/my a.jpg': None, 'c/my a.jpg': None, 'min.json': json.dumps(tasks)}
    assert get_column(run_import(tmp_path, files, 'min.json')[1], 'boxes') == {'b/my a.jpg': [BOX]}


def test_label_studio_json_min_with_separate_class_result(tmp_path):
    box = RECTANGLE | {'original_width': 80, 'original_height': 60}
    entry = {'image': '/data/upload/3/a.jpg', 'box': [box], 'kind': [box | {'labels': ['ulcer']}]}
    files = {'1/a.jpg': None, 'min.json': json.dumps([entry | {'patient_id': 12}])}
    _, images = run_import(tmp_path, files)
    assert get_lesions(images) == {'a': [('ulcer', BOX)]} and images['1/a.jpg']['patient'] == '12'


def test_label_studio_yolo_export_matches_original_image_names(tmp_path):
    files = {'images/scan (2).jpg': None, 'labels/0a1b2c3d-scan_2.txt': '0 .5 .5 .25 .5'}
    assert get_lesions(run_import(tmp_path, files)[1]) == {
        'scan (2)': [('polyp', (30, 15, 50, 45))]
    }


def make_labelme_json(*shapes):
    records = [
        {'label': 'polyp', 'shape_type': shape_type, 'points': p, **x}
        for shape_type, p, x in shapes
    ]
    return {'shapes': records, 'imagePath': '..\\old.png', 'imageWidth': 80, 'imageHeight': 60}


def test_labelme(tmp_path):
    patch = base64.b64encode(cv2.imencode('.png', np.ones((30, 30), np.uint8))[1]).decode()
    halves = [[10, 20], [20, 20], [20, 30]], [[30, 40], [40, 40], [40, 50]]
    ignored = ('polygon', halves[0], {'label': '__ignore__'})
    labels = dict(
        box=make_labelme_json(('rectangle', [[40, 20], [10, 50]], {})),
        circle=make_labelme_json(('circle', [[25, 35], [34, 47]], {})),
        painted=make_labelme_json(('mask', [[10, 20], [39, 49]], {'mask': patch})),
        parts=make_labelme_json(*(('polygon', half, {'group_id': 0}) for half in halves)),
        with_ignored=make_labelme_json(('rectangle', [[10, 20], [40, 50]], {}), ignored),
        negative=make_labelme_json(),
        ignored=make_labelme_json(ignored),
        line=make_labelme_json(('line', [[1, 2], [30, 40]], {})),
    )
    files = {f'{stem}.jpg': None for stem in labels} | {f'{k}.json': x for k, x in labels.items()}
    expected = dict.fromkeys(list(labels)[:5], [('polyp', BOX)]) | {'negative': []}
    assert get_lesions(run_import(tmp_path, files)[1]) == expected


@pytest.mark.parametrize(
    'name, content, message',
    [
        (
            'x.xml',
            make_cvat_image_xml(a='<box label="polyp" xtl="1"/>'),
            "image a.jpg: missing key 'ytl'",
        ),
        (
            'x.json',
            json.dumps([make_task('a', [make_result(rle=[1])])]),
            'task 1: a brush mask is truncated',
        ),
        ('x.json', '[{"data": {"video": "a.mp4"}, "result": 0}]', 'video and multi-image tasks'),
        ('a.json', make_labelme_json(('polygon', [[1, 'x']], {})), 'a.json: could not convert'),
    ],
)
def test_malformed_export_error_names_location(tmp_path, name, content, message):
    with pytest.raises(MMPolypError, match=message):
        run_import(tmp_path, {'a.jpg': None, name: content})


def make_zip(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, 'w', zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(
                name, encode_jpeg(make_random_image(len(name))) if content is None else content
            )
    return data.getvalue()


EXPORT = {
    'images/é.jpg': None,
    'annotations.xml': make_cvat_image_xml(é=f'<box label="x" {CVAT_BOX}/>'),
}


@pytest.mark.parametrize(
    'files, source',
    [
        ({'task.zip': make_zip(EXPORT | {'__MACOSX/._annotations.xml': 'x'})}, 'task.zip'),
        ({'all.zip': make_zip({'jobs/task.zip': make_zip(EXPORT)})}, 'all.zip'),
        ({'task.zip': make_zip(EXPORT)}, ''),
        (
            {
                'é.jpg': None,
                'task.zip': make_zip({'Annotations\\é.xml': make_voc_xml(BOX, name='x')}),
            },
            '',
        ),
    ],
    ids=['export', 'nested', 'in a directory', 'without images'],
)
def test_archive_imports_like_directory(tmp_path, files, source):
    assert get_lesions(run_import(tmp_path, files, source)[1]) == {'é': [('x', BOX)]}
    assert {path.name for path in (tmp_path / 'set').iterdir()} == files.keys()
    assert import_labels(tmp_path / 'out', tmp_path / 'again').images['train'] == 1


@pytest.mark.parametrize(
    'content, message',
    [
        (make_zip({'../../../../x.txt': 'x'}), 'is outside the output directory'),
        (make_zip({'..\\x.txt': 'x'}), 'is outside the output directory'),
        (make_zip({'C:/x.txt': 'x'}), 'is outside the output directory'),
        (make_zip({'x.txt': ' ' * 10**6}), 'over 100 times its size'),
        (make_zip({'a.zip': make_zip({'b.zip': make_zip(EXPORT)})}), 'b.zip is nested too deeply'),
        (make_zip(EXPORT)[:-30], 'cannot extract it'),
        (make_zip({'annotations.xml': EXPORT['annotations.xml']}), 'put it in their directory'),
    ],
    ids=range(7),
)
def test_invalid_archive_is_rejected_without_side_effects(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(archives, 'MIN_SIZE_LIMIT_BYTES', 10**5)
    run_import(tmp_path, {'task.zip': make_zip(EXPORT)}, 'task.zip')
    before = set(tmp_path.rglob('*'))
    with pytest.raises(MMPolypError, match=f'task.zip: .*{message}'):
        run_import(tmp_path, {'task.zip': content}, 'task.zip', overwrite=True)
    assert set(tmp_path.rglob('*')) == before


def test_overwrite_removes_unused_extracted_archives(tmp_path):
    run_import(tmp_path, {'task.zip': make_zip(EXPORT)}, 'task.zip')
    run_import(
        tmp_path, {'task.zip': make_zip(EXPORT | {'README': ''})}, 'task.zip', overwrite=True
    )
    assert len(list((tmp_path / 'out/unpacked').iterdir())) == 1
