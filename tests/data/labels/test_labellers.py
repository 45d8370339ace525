"""Boxes that an annotation tool attributes to a model, and frames that nobody has annotated."""

import json

import pytest

from helpers.label_sets import (
    BOX,
    HEIGHT,
    WIDTH,
    get_column,
    get_diagnostic_subjects,
    make_random_image,
    make_voc_xml,
    run_import,
)

CVAT_BOX = 'xtl="10" ytl="20" xbr="40" ybr="50"'
NAMES = [f'{letter}.jpg' for letter in 'abcdefghijkl']
MODEL_NAMES = NAMES[::3]


def make_cvat_image(name, source=None, task_id=1):
    box = f'<box label="polyp" source="{source}" {CVAT_BOX}/>' if source else ''
    return f'<image name="{name}" task_id="{task_id}">{box}</image>'


def make_cvat_files(elements):
    return {'annotations.xml': f'<annotations>{"".join(elements)}</annotations>'}


def make_label_files(label_format):
    """Return labels of ``NAMES``, of which a model drew ``MODEL_NAMES``."""
    scores = {name: 0.8 if name in MODEL_NAMES else None for name in NAMES}
    coco = {
        'categories': [{'id': 1, 'name': 'polyp'}],
        'images': [{'id': name, 'file_name': name} for name in NAMES],
        'annotations': [dict(image_id=x, category_id=1, bbox=[10, 20, 30, 30]) for x in NAMES],
    }
    if label_format.startswith('cvat'):
        files = make_cvat_files(
            make_cvat_image(x, 'auto' if scores[x] else 'semi-auto') for x in NAMES
        )
        return files if label_format == 'cvat' else files | {'labels.json': coco}
    if label_format == 'coco':
        for annotation in coco['annotations']:
            annotation['score'] = scores[annotation['image_id']] or 1
        return {'labels.json': coco}
    if label_format == 'labelme':
        shape = {'label': 'polyp', 'shape_type': 'rectangle', 'points': [BOX[:2], BOX[2:]]}
        return {
            f'{name[:-4]}.json': {'imagePath': name, 'shapes': [shape | {'score': score}]}
            for name, score in scores.items()
        }
    result = {
        'original_width': WIDTH,
        'original_height': HEIGHT,
        'value': {'x': 10, 'y': 10, 'width': 40, 'height': 40, 'rectanglelabels': ['polyp']},
    }
    origins = {x: 'prediction' if scores[x] else 'prediction-changed' for x in NAMES}
    tasks = [
        {'data': {'image': name}, 'annotations': [{'result': [result | {'origin': origin}]}]}
        for name, origin in origins.items()
    ]
    return {'tasks.json': json.dumps(tasks)}


@pytest.mark.parametrize(
    'label_format', ['cvat', 'cvat and coco', 'coco', 'labelme', 'labelstudio']
)
def test_unedited_model_boxes_only_train(tmp_path, label_format):
    result, images = run_import(tmp_path, dict.fromkeys(NAMES) | make_label_files(label_format))
    splits = {name: x['split'] for name, x in images.items() if x.get('labelled_by') == 'review'}
    assert splits == dict.fromkeys(MODEL_NAMES, 'train') and len(images) == len(NAMES)
    assert get_diagnostic_subjects(result, 'for training only') == MODEL_NAMES


def test_automatic_cvat_track_makes_its_task_model_labelled(tmp_path):
    names = [f'frame_{frame:06}.png' for frame in range(4)]
    boxes = ''.join(f'<box frame="{n}" outside="{n // 2}" {CVAT_BOX}/>' for n in range(3))
    track = f'<track id="0" label="polyp" source="auto">{boxes}</track>'
    files = make_cvat_files([track, '<tag frame="3" label="normal"/>'])
    _, images = run_import(tmp_path, dict.fromkeys(names) | files)
    expected = dict.fromkeys(names[:3], 'review') | {names[3]: None}
    assert get_column(images, 'labelled_by') == expected


def test_unannotated_image_task_of_a_cvat_project_is_not_negative(tmp_path):
    elements = [make_cvat_image('a.jpg', 'manual'), make_cvat_image('b.jpg')]
    files = make_cvat_files([*elements, make_cvat_image('c.jpg', task_id=2)])
    result, images = run_import(tmp_path, dict.fromkeys(NAMES[:3]) | files)
    assert get_column(images, 'boxes') == {'a.jpg': [BOX], 'b.jpg': []}
    assert get_diagnostic_subjects(result, 'without shapes') == ['annotations.xml: image c.jpg']


def test_every_augmented_copy_of_an_unannotated_frame_is_skipped(tmp_path):
    files = {}
    for frame in range(9):
        for copy in 'abc':
            stem = f'clip_mp4-{frame}_jpg.rf.{copy}{frame}'
            files[f'{stem}.jpg'] = make_random_image(0)
            files[f'{stem}.xml'] = make_voc_xml(*[BOX] * (frame % 4 == 0))
    _, images = run_import(tmp_path, files, only='train')
    assert [*get_column(images, 'boxes').values()] == [[BOX]] * 9


@pytest.mark.parametrize('is_video', [True, False])
def test_keyframes_are_recognised_at_a_low_frame_rate(tmp_path, is_video):
    files = {}
    for frame in range(21):
        # Adjacent frames share half of their content.
        first, second = make_random_image(frame), make_random_image(frame + 1)
        files[f'frame_{frame}.png'] = first // 2 + second // 2 if is_video else first
        files[f'frame_{frame}.xml'] = make_voc_xml(*[BOX] * (frame % 4 == 0))
    _, images = run_import(tmp_path, files, only='train')
    assert [*images] == [f'frame_{frame}.png' for frame in range(0, 21, 4 if is_video else 1)]
