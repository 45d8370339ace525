"""Instance masks, and the transforms that must keep boxes aligned with a lesion's pixels."""

import json
import random
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from mmengine.registry import DATASETS

from mmpolyp.plugin.datasets.polygons import compute_bounding_box, extract_polygon
from mmpolyp.plugin.realtime import GrowingInputHook

BACKGROUND_GREY = 90


@pytest.fixture(autouse=True)
def fixed_seed():
    random.seed(0)
    np.random.seed(0)


def build_dataset(directory, *transforms, with_masks=True):
    """Build a dataset of two grey images, whose pipeline ends with ``transforms``.

    Image 0 has a white, rotated ellipse as its lesion. Image 1 is negative, with a black left half.
    """
    polygon = cv2.ellipse2Poly((140, 90), (60, 22), 30, 0, 360, 5)
    positive, negative = np.full((2, 200, 240, 3), BACKGROUND_GREY, np.uint8)
    cv2.fillPoly(positive, [polygon], (255, 255, 255))
    negative[:, :120] = 0
    images = []
    for image_id, image in enumerate([positive, negative]):
        cv2.imwrite(str(directory / f'{image_id}.png'), image)
        images.append(dict(id=image_id, file_name=f'{image_id}.png', width=240, height=200))
    annotation = dict(image_id=0, category_id=7, bbox=cv2.boundingRect(polygon))
    annotation['segmentation'] = [polygon.flatten().tolist()] if with_masks else []
    categories = [dict(id=3, name='ulcer'), dict(id=7, name='polyp')]
    coco = dict(images=images, annotations=[annotation], categories=categories)
    path = directory / 'labels.json'
    path.write_text(json.dumps(coco))
    pipeline = [dict(type='LoadLesions'), dict(type='LoadShrunkFrame', side=180), *transforms]
    return DATASETS.build(dict(type='LesionDataset', ann_file=str(path), pipeline=pipeline))


def compute_mask_box(mask):
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return [x, y, x + width, y + height]


def is_axis_aligned(image):
    """Return whether the pixels that are not padding fill their bounding box."""
    mask = image[..., 0] > 0
    return mask.sum() > 0.97 * np.prod(cv2.boundingRect(np.uint8(mask))[2:])


@pytest.mark.parametrize('with_masks', [True, False])
def test_warp_rotates_only_with_masks_and_keeps_boxes_tight(tmp_path, with_masks):
    zoom = (0.6, 2) if with_masks else (0.6, 0.9)  # without a mask, a truncated box is not tight
    warp = dict(type='RandomWarp', size=(160, 128), zoom=zoom, shift=0, rotate_prob=1)
    dataset = build_dataset(tmp_path, warp, with_masks=with_masks)
    samples = [sample for _ in range(40) if len((sample := dataset[0])['gt_bboxes'])]
    assert len(samples) > 30
    for sample in samples:
        expected = compute_mask_box(sample['img'][..., 0] > 170)
        assert sample['gt_bboxes'].numpy()[0] == pytest.approx(expected, abs=3)
    assert all(is_axis_aligned(sample['img']) for sample in samples) != with_masks


def test_pasted_lesions_have_tight_boxes_and_avoid_black_pixels_and_other_lesions(tmp_path):
    dataset = build_dataset(tmp_path, dict(type='PasteLesions', prob=1, most=1, size=(0.15, 0.3)))
    samples = [sample for _ in range(30) if len((sample := dataset[1])['gt_bboxes'])]
    assert len(samples) > 10
    for sample in samples:
        (box,) = sample['gt_bboxes'].numpy()
        mask = sample['img'][..., 0] > (BACKGROUND_GREY + int(sample['img'].max())) / 2
        assert box == pytest.approx(compute_mask_box(mask), abs=3)
        assert sample['gt_bboxes_labels'].tolist() == [1]
        assert 0.15 * 150 <= max(box[2:] - box[:2]) <= 0.3 * 150
    for _ in range(30):
        boxes = dataset[0]['gt_bboxes']
        assert not boxes.overlaps(boxes[:1], boxes[1:]).any()


def test_sample_does_not_reference_dataset(tmp_path):
    """mmdet's CachedMosaic would deep-copy the dataset with each sample."""
    dataset = build_dataset(tmp_path, dict(type='PasteLesions'))
    assert not any(value is dataset for value in dataset[0].values())


def test_lesion_without_mask_is_pasted_as_inscribed_ellipse(tmp_path):
    dataset = build_dataset(tmp_path, dict(type='PasteLesions'), with_masks=False)
    [source], [instance] = dataset.paste_sources[1], dataset.get_data_info(0)['instances']
    x1, y1, x2, y2 = instance['bbox']
    assert [*source.polygon.min(0), *source.polygon.max(0)] == pytest.approx([x1, y1, x2, y2])
    area = cv2.contourArea(source.polygon.astype(np.float32))
    assert area == pytest.approx(np.pi / 4 * (x2 - x1) * (y2 - y1), rel=0.01)


def test_largest_polygon_is_fitted_to_box():
    box, diamond = [0, 0, 10, 10], [5, 0.5, 9, 5, 5, 9.5, 1, 5]
    polygon = extract_polygon({'bbox': box, 'mask': [[0, 0, 1, 0, 1, 1], diamond]})
    assert compute_bounding_box(polygon) == pytest.approx(box)
    assert cv2.contourArea(polygon.astype(np.float32)) == pytest.approx(50, abs=1)


@pytest.mark.parametrize(
    'mask',
    [[[0, 0, 3, 0, 3, 3]], [[1, 2]], [[5] * 6], {'counts': 'x'}, None],
    ids=['low_iou', 'one_point', 'zero_area', 'rle', 'missing'],
)
def test_unusable_mask_has_no_polygon(mask):
    assert extract_polygon({'bbox': [0, 0, 10, 10], 'mask': mask}) is None


@pytest.mark.parametrize(('step', 'shape'), [(0, (64, 64)), (35, (96, 128)), (70, (150, 180))])
def test_progressive_resizing_scales_image_and_boxes(tmp_path, step, shape):
    item = build_dataset(tmp_path, dict(type='PackDetInputs', _scope_='mmdet'))[0]
    batch = {key: [value] for key, value in item.items()}
    GrowingInputHook().before_train_iter(SimpleNamespace(iter=step, max_iters=100), 0, batch)
    (image,), (sample,) = batch['inputs'], batch['data_samples']
    assert image.shape[1:] == sample.img_shape == shape
    expected = compute_mask_box(image[0].numpy() > 170)
    assert sample.gt_instances.bboxes.numpy()[0] == pytest.approx(expected, abs=2)
