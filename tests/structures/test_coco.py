import json

import pytest

from mmpolyp.structures.coco import get_coco_image_path, load_coco, save_coco
from mmpolyp.utils.errors import MMPolypError


def build_coco():
    return {
        'videos': [{'id': 1, 'name': 'v'}],
        'categories': [{'id': 0, 'name': 'polyp'}],
        'images': [{'id': 1, 'file_name': 'a.jpg'}, {'id': 2, 'file_name': 'b.jpg', 'video_id': 1}],
        'annotations': [{'image_id': 2, 'category_id': 0, 'bbox': [1, 2, 3.5, 4]}],
    }


def test_save_and_load_round_trip(tmp_path):
    save_coco(tmp_path / 'a.json', build_coco())
    coco = load_coco(tmp_path / 'a.json')
    assert coco == {**build_coco(), 'mmpolyp_version': 1}
    assert get_coco_image_path(tmp_path / 'a.json', coco['images'][0]) == tmp_path / 'a.jpg'


@pytest.mark.parametrize(
    'key, overrides, message',
    [
        ('images', {'id': 1}, r'images\[1\]: the id 1 is used twice'),
        ('images', {'id': [1]}, 'the id is'),
        ('images', {'file_name': None}, 'no file_name'),
        ('images', {'video_id': 7}, 'no video has that id'),
        ('images', {'width': '5'}, 'width is'),
        ('videos', {'fps': 0}, 'fps is 0'),
        ('categories', {'name': None}, 'no name'),
        ('annotations', {'image_id': 9}, r'annotations\[0\]: image_id is 9'),
        ('annotations', {'category_id': 1}, 'no category has that id'),
        ('annotations', {'bbox': [1, 2, 3]}, 'four finite numbers'),
        ('annotations', {'bbox': [1, 2, 3, float('nan')]}, 'four finite numbers'),
        ('annotations', {'bbox': [1, 2, -3, 4]}, 'negative size'),
        ('annotations', {'score': 'high'}, 'score is'),
    ],
)
def test_error_names_file_and_entry(tmp_path, key, overrides, message):
    coco = build_coco()
    coco[key][-1].update(overrides)
    (tmp_path / 'bad.json').write_text(json.dumps(coco))
    with pytest.raises(MMPolypError, match=f'bad.json: .*{message}'):
        load_coco(tmp_path / 'bad.json')


def test_newer_format_version_is_rejected(tmp_path):
    (tmp_path / 'a.json').write_text('{"images": [], "mmpolyp_version": 2}')
    with pytest.raises(MMPolypError, match='format 2'):
        load_coco(tmp_path / 'a.json')
