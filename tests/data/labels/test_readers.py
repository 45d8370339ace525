"""Text dialects, malformed labels, box repair, mask encodings and round trips."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.label_sets import (
    BOX,
    HEIGHT,
    WIDTH,
    get_diagnostic_subjects,
    make_box_mask,
    make_voc_xml,
    run_import,
)
from mmpolyp.data.labels.importer import import_labels
from mmpolyp.structures.coco import IMPORT_RECORD_KEY, load_coco
from mmpolyp.utils.errors import MMPolypError


@pytest.mark.parametrize(
    'text',
    [
        '\ufeff10 20 40 50 flat polyp\r\n\r\n',
        'flat polyp\t10\t20\t40\t50\r',
        'Export\nxmin,ymin,xmax,ymax,class\n10,20,40,50,flat polyp\n,,,,\n',
        '"10,0";"20,0";"40,0";"50,0";"flat polyp";;',
        '# by A\n  1e1, 20.0, +40, 50, flat polyp',
        'flat polyp,10,20,40,50\nTotal,10,20,40,50',
        'flat polyp;10;20;40;50\n"Grand total:";10;20;40;50;',
    ],
)
def test_text_labels_in_windows_and_spreadsheet_dialects(tmp_path, text):
    (image,) = run_import(tmp_path, {'images/a.JPG': None, 'bbox/A.TXT': text})[1].values()
    assert (image['boxes'], image['classes']) == ([BOX], ['flat polyp'])


@pytest.mark.parametrize(
    'name, content, message',
    [
        ('a.txt', '1 2 30 40\n\n1 2 x 40', "a.txt, line 3: 'x' is not a number"),
        ('a.txt', '#DIV/0!,2,30,40', 'a.txt, line 1'),
        ('a.txt', '1;2;1.030;40', 'a.txt, line 1: 1.030 is ambiguous'),
        ('a.txt', '1 2 30 nan', 'a.txt, line 1'),
        ('a.txt', '2\n1 2 30 40', 'a.txt, line 1: the count is 2'),
        ('a.txt', 'not yet labelled', 'a.txt, line 1'),
        ('a.txt', '0 10 20 30 40', 'a.txt, line 1: 5 numbers'),
        ('a.txt', 'x y w h\n1 2 30 40', 'a.txt, line 1: the columns'),
        ('a.txt', '1;2;1,030;40', 'a.txt, line 1: 1,030 is ambiguous'),
        ('a.txt', '1 2 30 40'.encode('utf-16'), 'a.txt: not UTF-8'),
        ('a.txt', '0 .5 .5 .2 .2\n0 .5 .5 .2 .2 .9', 'a.txt, line 2: expected "class cx'),
        ('a.txt', '0 .5 .5 .2 .2\n7 .5 .5 .2 .2', 'a.txt, line 2: class 7 is not listed'),
        ('a.txt', '30 20 10 10\n40 20 10 10\n50 20 10 10', 'a.jpg: .* not in the order'),
        (
            'a.xml',
            make_voc_xml(BOX, (1, 2, 'x', 4)),
            "a.xml, line 4: <object>: 'x' is not a number",
        ),
        ('a.xml', make_voc_xml(BOX)[:-3], 'a.xml: not valid XML: .* line 4'),
        ('a.xml', '<html/>', 'a.xml: not Pascal VOC'),
        ('a.json', '{"images": [{"file_name":\n}', 'a.json: not valid JSON: .* line 2'),
        ('kavsir_bboxes.json', {'a': {'bbox': [{'xmin': 1}]}}, "entry a: missing key 'ymin'"),
        ('b.csv', 'a,1,2,3,4', 'none of its 1 images has a label'),
    ],
)
def test_malformed_label_is_rejected_without_output(tmp_path, name, content, message):
    with pytest.raises(MMPolypError, match=message):
        run_import(tmp_path, {'a.jpg': None, name: content, 'classes.txt': 'polyp'})
    assert not list((tmp_path / 'out').glob('[!.]*'))


def test_import_repairs_boxes_and_skips_unrepairable_images(tmp_path):
    labels = {
        'reversed': make_voc_xml((40, 50, 10, 20)),
        'clipped': make_voc_xml((10, 20, 90, 50), name='Polyp '),
        'duplicate': make_voc_xml(BOX, BOX),
        'resized': make_voc_xml((20, 40, 80, 100), size=(160, 120)),
        'no size': make_voc_xml(BOX, size=(0, 0)),
        'rotated': make_voc_xml(BOX, size=(HEIGHT, WIDTH)),
        'outside': make_voc_xml((100, 20, 140, 50)),
        'broken': make_voc_xml(BOX),
    }
    files = {f'{stem}.xml': text for stem, text in labels.items()}
    files |= {f'{stem}.jpg': None for stem in labels} | {'broken.jpg': b'\xff\xd8'}
    result, images = run_import(tmp_path, files)
    expected = dict.fromkeys(['reversed', 'duplicate', 'resized', 'no size'], [BOX])
    expected['clipped'] = [(10, 20, 80, 50)]
    assert {name[:-4]: image['boxes'] for name, image in images.items()} == expected
    assert result.classes == ['polyp']
    skipped = {name.partition('.')[0] for name in get_diagnostic_subjects(result, 'Skipped')}
    assert skipped == {'rotated', 'outside', 'broken'}


def encode_jpeg(image):
    return cv2.imencode('.jpg', image, [cv2.IMWRITE_JPEG_QUALITY, 40])[1].tobytes()


OTHER_BOX = (53, 5, 71, 27)


@pytest.mark.parametrize(
    'name, content, boxes',
    [
        ('a.jpg', encode_jpeg(make_box_mask(BOX, OTHER_BOX)), [BOX, OTHER_BOX]),
        ('a.jpg', encode_jpeg(make_box_mask()), []),
        ('a.png', make_box_mask(), []),
        ('a.png', make_box_mask(BOX, value=1), [BOX]),
        ('a.png', make_box_mask(BOX, value=1).astype(np.uint16), [BOX]),
        (
            'a.png',
            make_box_mask(BOX, value=1) + make_box_mask(OTHER_BOX, value=3),
            [BOX, OTHER_BOX],
        ),
        (
            'a.png',
            np.dstack([make_box_mask(), make_box_mask(), make_box_mask(BOX, value=128)]),
            [BOX],
        ),
        (
            'a.png',
            np.dstack([make_box_mask(), make_box_mask(), make_box_mask(), make_box_mask(BOX)]),
            [BOX],
        ),
        ('a.png', make_box_mask(BOX)[::2, ::2], [BOX]),
    ],
    ids=['jpeg', 'jpeg-blank', 'empty', 'ones', '16-bit', 'indices', 'red', 'alpha', 'half-size'],
)
def test_mask_encodings(tmp_path, name, content, boxes):
    (image,) = run_import(tmp_path, {'images/a.jpg': None, f'mask_images/{name}': content})[
        1
    ].values()
    assert sorted(image['boxes']) == boxes


def format_yolo(boxes, separator, newline):
    rows = (
        (0, (x1 + x2) / 2 / WIDTH, (y1 + y2) / 2 / HEIGHT, (x2 - x1) / WIDTH, (y2 - y1) / HEIGHT)
        for x1, y1, x2, y2 in boxes
    )
    return {'a.txt': newline.join(separator.join(map(str, row)) for row in rows)}


def format_corners(boxes, separator, newline):
    return {'a.txt': newline.join([str(len(boxes)), *(separator.join(map(str, b)) for b in boxes)])}


def format_voc(boxes, separator, newline):
    return {'a.xml': make_voc_xml(*boxes).replace('\n', newline)}


def format_sun(boxes, separator, newline):
    line = separator.join(['a.jpg', *(','.join(map(str, (*box, 0))) for box in boxes)])
    return {'annotation_txt/case1.txt': line + newline}


coordinates, sizes = st.integers(0, 29), st.integers(4, 30)
box_strategy = st.builds(
    lambda x, y, w, h: (x, y, x + w, y + h), coordinates, coordinates, sizes, sizes
)


@pytest.mark.parametrize('writer', [format_yolo, format_corners, format_voc, format_sun])
@given(
    boxes=st.lists(box_strategy, min_size=1, max_size=4, unique=True),
    separator=st.sampled_from([' ', '\t', ',', ';', ', ', '  ']),
    newline=st.sampled_from(['\n', '\r\n', '\r', '\n\n']),
)
def test_boxes_survive_round_trip(tmp_path_factory, writer, boxes, separator, newline):
    directory = tmp_path_factory.mktemp('trip')
    result, images = run_import(directory, {'a.jpg': None, **writer(boxes, separator, newline)})
    assert images['a.jpg']['boxes'] == boxes
    reimported = import_labels(directory / 'out', directory / 'again')
    first, second = (
        load_coco(file) | {IMPORT_RECORD_KEY: None} for file in (result.train, reimported.train)
    )
    assert first == second
