"""Key frame selection, and the reasons for dropping a frame."""

import cv2
import numpy as np
import pytest

from mmpolyp.data.curation.frame_selection import select_frames
from mmpolyp.data.curation.source_frame import SourceFrame
from mmpolyp.data.fov.field_of_view import FieldOfView, find_picture
from mmpolyp.data.fov.frame_quality import is_uninformative_frame
from mmpolyp.data.synthetic.scene import SyntheticClip

MUCOSA = next(iter(SyntheticClip(size=(256, 224), class_count=0))).image[40:190, 40:220].copy()


def get_drop_reasons(images, fov=None, **options):
    fov = fov or FieldOfView.from_full_frame(*images[0].shape[1::-1])
    frames = [
        SourceFrame(index, index / 25, image, lambda _: fov) for index, image in enumerate(images)
    ]
    decisions = select_frames(frames, **options)
    reasons_by_index = {decision.frame.index: decision.drop_reason for decision in decisions}
    return [reasons_by_index[index] for index in range(len(images))]


def get_kept_indices(*args, **options):
    return [
        index for index, reason in enumerate(get_drop_reasons(*args, **options)) if reason is None
    ]


@pytest.mark.parametrize('seed', range(3))
def test_keeps_about_a_tenth_of_frames_and_every_lesion(seed):
    frames = list(SyntheticClip(200, (160, 140), seed, period=20))
    kept_indices = get_kept_indices(
        [frame.image for frame in frames], find_picture(frames[0].image)
    )
    assert 12 <= len(kept_indices) <= 26
    assert {lesion.instance_id for index in kept_indices for lesion in frames[index].lesions} == {
        lesion.instance_id for frame in frames for lesion in frame.lesions
    }


def test_drop_reasons_match_synthetic_faults():
    frames = list(SyntheticClip(64, faults=True))
    actual = get_drop_reasons([frame.image for frame in frames], find_picture(frames[5].image))
    expected = [frame.fault and frame.fault.replace(' ', '-') for frame in frames]
    assert [None if reason == 'near-copy' else reason for reason in actual] == expected


def test_static_view_keeps_first_frame_and_brief_lesion():
    with_lesion = cv2.circle(MUCOSA.copy(), (90, 70), 5, (120, 190, 245), -1)
    assert get_kept_indices([MUCOSA] * 60) == [0]
    assert 30 in get_kept_indices([MUCOSA] * 30 + [with_lesion] + [MUCOSA] * 30)


def test_keeps_sharpest_frame_in_window():
    blurred_image = cv2.GaussianBlur(MUCOSA, None, 0.8)
    assert get_kept_indices([blurred_image, blurred_image, MUCOSA, blurred_image]) == [2]


def test_scene_change_is_kept_immediately():
    assert get_kept_indices([MUCOSA, MUCOSA // 2, MUCOSA, MUCOSA]) == [0, 1, 2]


def test_blue_frame_is_outside_only_before_mucosa():
    # Before any mucosa, blue is a surgical drape; afterwards it is dye.
    blue, green = MUCOSA[..., ::-1].copy(), MUCOSA[..., [0, 2, 1]].copy()
    assert get_drop_reasons([blue, MUCOSA, blue, green]) == ['outside', None, None, None]


@pytest.mark.parametrize('colour', [(120, 60, 20), (60, 110, 200), (128, 128, 128)])
def test_menu_is_outside_in_any_colour(colour):
    menu = np.full((360, 420, 3), colour, np.uint8)
    for row in range(1, 4):
        cv2.putText(menu, 'PATIENT 0000', (20, 80 * row), 0, 0.8, (255, 255, 255), 2)
    assert get_drop_reasons([MUCOSA, cv2.resize(menu, MUCOSA.shape[1::-1])])[1] == 'outside'


def test_drop_reasons_can_be_disabled():
    grey = cv2.add(cv2.merge([MUCOSA[..., 1]] * 3), (10, 4, 0))  # as a wall in daylight
    assert get_kept_indices([grey] * 3) == []
    assert get_kept_indices([grey] * 3, disabled_reasons=('outside', 'near-copy')) == [0, 1, 2]


def test_red_out_with_sharp_border_is_dropped():
    red_out = cv2.GaussianBlur(MUCOSA, None, 12)
    red_out[:16] = MUCOSA[:16]
    bubbles = np.uint8((20, 90, 230) + (MUCOSA[..., 1:2] - MUCOSA[..., 1].mean()).clip(-20, 20))
    assert get_drop_reasons([MUCOSA, red_out, bubbles]) == [None, 'blurred', 'blurred']
    padded = np.pad(red_out[16:], ((0, 0), (40, 40), (0, 0)))
    assert is_uninformative_frame(padded) and is_uninformative_frame(MUCOSA // 24)
    assert not is_uninformative_frame(MUCOSA) and not is_uninformative_frame(MUCOSA // 2)
