import cv2
import numpy as np
import pytest

from mmpolyp.data.sources.coco_images import iter_coco_images
from mmpolyp.data.synthetic.clip_writer import write_clips
from mmpolyp.data.synthetic.scene import SyntheticClip
from mmpolyp.structures.coco import load_coco
from mmpolyp.utils.errors import MMPolypError


def test_seed_determines_clip():
    image, repeated, other = (next(iter(SyntheticClip(seed=seed))).image for seed in (1, 1, 2))
    assert (image == repeated).all() and (image != other).any()


def test_boxes_bound_difference_from_negative_clip():
    clip = SyntheticClip(75, (320, 180), panel=True)
    negative_clip = SyntheticClip(75, (320, 180), class_count=0, panel=True)
    lesion_counts = []
    for frame, negative_frame in zip(clip, negative_clip, strict=True):
        difference_mask = (frame.image != negative_frame.image).any(axis=2).astype(np.uint8)
        lesion_counts.append(len(frame.lesions))
        for x1, y1, x2, y2 in (lesion.box for lesion in frame.lesions):
            bounds = cv2.boundingRect(difference_mask[y1:y2, x1:x2])
            assert bounds == pytest.approx((0, 0, x2 - x1, y2 - y1), abs=2)
            difference_mask[y1:y2, x1:x2] = 0
        assert not difference_mask.any()
    assert 0 in lesion_counts and max(lesion_counts) > 0


@pytest.mark.parametrize('jpeg', [False, True])
def test_loaded_frames_match_rendered_frames(tmp_path, jpeg):
    labels_path = write_clips(tmp_path, 2, 12, (96, 80), seed=5, jpeg=jpeg, every=3)
    images = load_coco(labels_path)['images']
    expected_images = {
        video_id: [frame.image for frame in SyntheticClip(12, (96, 80), (5, video_id))]
        for video_id in (1, 2)
    }
    loaded = list(iter_coco_images(labels_path, images[::-1]))
    assert sorted(image['id'] for image, _ in loaded) == list(range(1, 9))
    for image, pixels in loaded:
        errors = [cv2.norm(pixels, expected) for expected in expected_images[image['video_id']]]
        assert np.argmin(errors) == image['frame_id']


def test_video_frame_without_frame_id_is_rejected(tmp_path):
    with pytest.raises(MMPolypError, match='image 4 is in this video but has no frame_id'):
        list(iter_coco_images(tmp_path / 'labels.json', [{'id': 4, 'file_name': 'a.MP4'}]))
