"""Importing segmentation masks: label maps, backgrounds, ignore values and JPEG noise."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from helpers.label_sets import (
    BOX,
    HEIGHT,
    WIDTH,
    get_diagnostic_subjects,
    get_lesions,
    make_box_mask,
    make_random_image,
    make_voc_xml,
    run_import,
)
from mmpolyp.utils.errors import MMPolypError

OTHER_BOX, ADJACENT_BOX = (52, 6, 72, 28), (40, 20, 64, 44)
RED, GREEN, BLUE = (0, 0, 255), (0, 255, 0), (255, 0, 0)
RED_AND_GREEN = 'background:0,0,0::\nadenoma:255,0,0::\nhyperplastic:0,255,0::\n'


def make_colour_mask(*regions, background=(0, 0, 0)):
    image = np.full((HEIGHT, WIDTH, 3), background, np.uint8)
    for (x1, y1, x2, y2), colour in regions:
        image[y1:y2, x1:x2] = colour
    return image


def encode_palette_png(indices, palette):
    image, file = Image.fromarray(indices), io.BytesIO()
    image.putpalette([value for colour in palette for value in colour[::-1]])
    image.save(file, 'PNG')
    return file.getvalue()


def import_masks(directory, masks, suffix='png', extra_files=(), **options):
    files = {f'images/{stem}.jpg': None for stem in masks} | dict(extra_files)
    files |= {f'masks/{stem}.{suffix}': content for stem, content in masks.items()}
    result, images = run_import(directory, files, only='train', **options)
    return result, get_lesions(images)


@pytest.mark.parametrize('suffix', ['png', 'jpg'])
def test_declared_colours_map_to_classes(tmp_path, suffix):
    masks = {
        'a': make_colour_mask((BOX, RED)),
        'b': make_colour_mask((BOX, (1, 255, 0)), (ADJACENT_BOX, (0, 0, 254))),
        'c': make_colour_mask(),
    }
    _, lesions = import_masks(tmp_path, masks, suffix, {'labelmap.txt': RED_AND_GREEN})
    both_lesions = [('adenoma', ADJACENT_BOX), ('hyperplastic', BOX)]
    assert lesions == {'a': [('adenoma', BOX)], 'b': both_lesions, 'c': []}


@pytest.mark.parametrize('suffix', ['png', 'jpg'])
def test_undeclared_colour_is_rejected(tmp_path, suffix):
    with pytest.raises(MMPolypError, match=r'masks/a.* labelmap.txt declares no class .*,2\d\d$'):
        import_masks(
            tmp_path, {'a': make_colour_mask((BOX, BLUE))}, suffix, {'labelmap.txt': RED_AND_GREEN}
        )


def test_label_map_without_colours_uses_voc_palette(tmp_path):
    masks = {'a': make_colour_mask((BOX, (0, 128, 0)), (OTHER_BOX, (0, 0, 128)))}
    palette = {'labelmap.txt': 'background:::\nadenoma:::\nulcer:::'}
    assert import_masks(tmp_path, masks, extra_files=palette)[1] == {
        'a': [('adenoma', OTHER_BOX), ('ulcer', BOX)]
    }


def test_label_map_applies_per_export(tmp_path):
    files = {}
    for name, palette in ('one', 'polyp:255,0,0'), ('two', 'background:9,9,200\nulcer:255,0,0'):
        background = (200, 9, 9) if name == 'two' else (0, 0, 0)
        files |= {f'{name}/JPEGImages/{name}.jpg': None, f'{name}/labelmap.txt': palette}
        files[f'{name}/SegmentationClass/{name}.png'] = make_colour_mask(
            (BOX, RED), background=background
        )
    assert get_lesions(run_import(tmp_path, files)[1]) == {
        'one': [('polyp', BOX)],
        'two': [('ulcer', BOX)],
    }


@pytest.mark.parametrize('suffix', ['png', 'jpg'])
def test_class_colours_are_inferred(tmp_path, suffix):
    masks = {'a': make_colour_mask((BOX, RED)), 'b': make_colour_mask((OTHER_BOX, GREEN))}
    result, lesions = import_masks(tmp_path, masks, suffix)
    assert lesions == {'a': [('red', BOX)], 'b': [('green', OTHER_BOX)]}
    assert get_diagnostic_subjects(result, 'mask colours as classes')


def test_instance_colours_map_to_one_class(tmp_path):
    masks = {
        'a': make_colour_mask((BOX, RED)),
        'b': make_colour_mask((BOX, RED), (ADJACENT_BOX, GREEN)),
    }
    result, lesions = import_masks(tmp_path, masks)
    assert lesions['b'] == [('polyp', BOX), ('polyp', ADJACENT_BOX)]
    assert sorted(get_diagnostic_subjects(result, 'as one class')) == ['0,255,0', '255,0,0']


def test_bkai(tmp_path):
    files = dict.fromkeys(['train/train/a.jpeg', 'train/train/b.jpeg', 'test/test/c.jpeg'])
    files['train_gt/train_gt/a.jpeg'] = make_colour_mask((BOX, RED), (OTHER_BOX, GREEN))
    files['train_gt/train_gt/b.jpeg'] = make_colour_mask((BOX, RED))
    result, images = run_import(tmp_path, files)
    both_lesions = [('neoplastic', BOX), ('non-neoplastic', OTHER_BOX)]
    assert get_lesions(images) == {'a': both_lesions, 'b': [('neoplastic', BOX)]}
    assert result.classes == ['neoplastic', 'non-neoplastic']
    assert get_diagnostic_subjects(result, 'unknown') == ['test/test/c.jpeg']


@pytest.mark.parametrize('suffix', ['png', 'jpg'])
def test_white_background_is_inferred(tmp_path, suffix):
    large_box = (0, 0, 60, 50)  # it covers nearly half of the border
    masks = {
        'a': 255 - make_box_mask(BOX),
        'b': 255 - make_box_mask(),
        'c': 255 - make_box_mask(large_box),
        'd': 255 - make_box_mask(BOX),
    }
    result, lesions = import_masks(tmp_path, masks, suffix)
    expected = {'a': [('polyp', BOX)], 'b': [], 'c': [('polyp', large_box)], 'd': [('polyp', BOX)]}
    assert lesions == expected and get_diagnostic_subjects(result, 'value 255 as the background')


@pytest.mark.parametrize(
    'outlier', [255 - make_box_mask(BOX), 255 - make_box_mask(), make_random_image(1) // 2 + 90]
)
def test_inconsistent_mask_is_skipped(tmp_path, outlier):
    result, lesions = import_masks(
        tmp_path, {'a': make_box_mask(BOX), 'b': make_box_mask(BOX), 'c': outlier}
    )
    assert list(lesions) == ['a', 'b'] and get_diagnostic_subjects(result, 'Skipped masks') == [
        'masks/c.png'
    ]


VOC_PALETTE = [(0, 0, 0), (0, 0, 128), *[(0, 128, 0)] * 253, (192, 224, 224)]


@pytest.mark.parametrize(
    'encode', [np.copy, lambda values: encode_palette_png(values, VOC_PALETTE)]
)
def test_ignore_value_is_neither_lesion_nor_negative(tmp_path, encode):
    ringed = make_box_mask((8, 18, 42, 52), OTHER_BOX) - make_box_mask(BOX, value=254)
    masks = {
        'a': encode(ringed),
        'b': encode(make_box_mask(BOX, value=1)),
        'c': encode(make_box_mask(OTHER_BOX)),
    }
    result, lesions = import_masks(tmp_path, masks)
    assert lesions == {'a': [('polyp', BOX)], 'b': [('polyp', BOX)]}
    assert get_diagnostic_subjects(result, 'only the "ignore" value') == ['masks/c.png']


@pytest.mark.parametrize(
    'label_map_files',
    [
        {'labelmap.txt': RED_AND_GREEN},
        {'class_names.txt': '__ignore__\n_background_\nadenoma\nhyperplastic'},
        {'classes.txt': 'adenoma\nhyperplastic'},
    ],
)
def test_mask_values_index_class_list(tmp_path, label_map_files):
    masks = {'a': make_box_mask(BOX, value=2) + make_box_mask(ADJACENT_BOX, value=1)}
    both_lesions = [('adenoma', ADJACENT_BOX), ('hyperplastic', BOX)]
    assert import_masks(tmp_path, masks, extra_files=label_map_files)[1] == {'a': both_lesions}


@pytest.mark.parametrize('palette', [[(84, 1, 68), (36, 231, 253)], [(0, 0, 0), (0, 0, 0)]])
def test_palette_png_preserves_lesions(tmp_path, palette):
    masks = {'a': encode_palette_png(make_box_mask(BOX, value=1), palette)}
    assert import_masks(tmp_path, masks)[1] == {'a': [('polyp', BOX)]}


def test_png_with_jpeg_artefacts(tmp_path):
    noisy = cv2.imdecode(
        cv2.imencode('.jpg', make_box_mask(BOX), [cv2.IMWRITE_JPEG_QUALITY, 70])[1], 0
    )
    result, lesions = import_masks(tmp_path, {'a': noisy})
    assert lesions == {'a': [('polyp', BOX)]} and not result.notes


def test_jpeg_index_masks_are_rejected(tmp_path):
    with pytest.raises(MMPolypError, match='save the masks as PNG'):
        import_masks(
            tmp_path, {'a': make_box_mask(BOX, value=1), 'b': make_box_mask(BOX, value=2)}, 'jpg'
        )


def test_masks_supplement_boxes_and_override_empty_labels(tmp_path):
    labels = {'labels/a.xml': make_voc_xml(BOX, name='lesion'), 'labels/b.xml': make_voc_xml()}
    result, lesions = import_masks(
        tmp_path, dict.fromkeys('abc', make_box_mask(BOX)), extra_files=labels
    )
    assert lesions == dict.fromkeys('abc', [('lesion', BOX)])
    assert get_diagnostic_subjects(result, 'another label marks as negative') == ['images/b.jpg']


def test_jpeg_mask_below_noise_level_is_skipped(tmp_path):
    result, lesions = import_masks(
        tmp_path, {'a': make_box_mask(BOX), 'b': make_box_mask(BOX, value=2)}, 'jpg'
    )
    assert lesions == {'a': [('polyp', BOX)]} and get_diagnostic_subjects(result, 'too small') == [
        'masks/b.jpg'
    ]


@pytest.mark.parametrize(
    'first, second',
    [('masks/{}', 'masks/b_2'), ('{}_mask', 'b_mask_1'), ('gt/{}_polyp', 'gt/b_ulcer')],
)
def test_image_with_multiple_masks_is_skipped(tmp_path, first, second):
    files = {f'{stem}.jpg': None for stem in 'abc'} | {f'{second}.png': make_box_mask(OTHER_BOX)}
    files |= {f'{first.format(stem)}.png': make_box_mask(BOX) for stem in 'abc'}
    result, images = run_import(tmp_path, files | {'masks/a_overlay.png': make_box_mask(BOX)})
    assert sorted(images) == ['a.jpg', 'c.jpg'] and get_diagnostic_subjects(
        result, 'several masks'
    ) == ['b.jpg']


def test_multipage_tiff_mask_is_rejected(tmp_path):
    file = io.BytesIO()
    pages = [Image.fromarray(page) for page in (make_box_mask(), make_box_mask(BOX))]
    pages[0].save(file, 'TIFF', save_all=True, append_images=pages[1:])
    with pytest.raises(MMPolypError, match='a.tif: this mask has several pages'):
        import_masks(tmp_path, {'a': file.getvalue()}, 'tif')


def test_all_zero_alpha_is_ignored(tmp_path):
    masks = {'a': make_box_mask(BOX), 'b': 255 - make_box_mask()}
    masks = {stem: np.dstack([grey, grey, grey, make_box_mask()]) for stem, grey in masks.items()}
    assert import_masks(tmp_path, masks)[1] == {'a': [('polyp', BOX)], 'b': []}
