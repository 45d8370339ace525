import cv2
import numpy as np
import pytest

from helpers.recordings import write_test_video
from mmpolyp.data.fov.field_of_view import find_picture
from mmpolyp.data.fov.fov_tracker import FieldOfViewTracker
from mmpolyp.data.fov.network_input import find_input_region
from mmpolyp.data.synthetic.scene import SyntheticClip
from mmpolyp.data.video.reader import Video

TISSUE_IMAGES = [frame.image for frame in SyntheticClip(48, (300, 260), seed=3)][::6]
FOV_BOX = (250, 50, 550, 310)
TEXT_COLOUR = (255, 255, 0)  # cyan, which no tissue has
PANEL_TEXTURE = np.random.default_rng(0).integers(60, 200, (360, 250, 3))


def render_frame(tissue, border=0, panel=None, is_circular=False, inset_x=None):
    """Return a 640x360 frame with ``tissue`` in ``FOV_BOX``, and text around it.

    ``border`` and ``panel`` are the pixel values of those regions.
    """
    frame = np.full((360, 640, 3), border, np.uint8)
    if panel is not None:
        frame[:, :250] = panel
    fov_mask = TISSUE_IMAGES[0].any(axis=2).astype(np.uint8)
    if is_circular:
        fov_mask = cv2.ellipse(np.zeros_like(fov_mask), ((149.5, 129.5), (299, 259), 0), 1, -1)
    cv2.copyTo(tissue, fov_mask, frame[50:310, 250:550])
    for origin in ((10, 40), (10, 60), (135, 180), (440, 330)):
        cv2.putText(frame, 'PATIENT 0000', origin, 0, 0.5, TEXT_COLOUR, 1)
    cv2.putText(frame, 'ID 0', (250, 62), 0, 0.4, TEXT_COLOUR, 1)
    if inset_x is not None:
        frame[220:310, inset_x : inset_x + 110] = cv2.resize(tissue[60:200, 60:240], (110, 90))
    return frame


def render_menu():
    frame = np.full((360, 640, 3), (120, 60, 20), np.uint8)
    frame[40:320, 40:600] = 200
    return cv2.putText(frame, 'PATIENT 0000', (260, 180), 0, 1, TEXT_COLOUR, 2)


def count_text_pixels(image):
    return int(((image[..., 0].astype(int) - image[..., 2]) > 100).sum())


@pytest.mark.parametrize(
    'layout',
    [
        {},
        {'is_circular': True},
        {'border': 18},
        {'panel': (110, 50, 30)},
        {'panel': 255},
        {'panel': np.linspace(40, 160, 360)[:, None, None]},
        {'border': 90, 'panel': 160},
        {'inset_x': 100},
        {'inset_x': 170},
    ],
)
@pytest.mark.parametrize('frame_count', [1, 8])
def test_fov_is_detected_and_crop_excludes_text(layout, frame_count):
    frames = [render_frame(tissue, **layout) for tissue in TISSUE_IMAGES[:frame_count]]
    fov = find_picture(frames if frame_count > 1 else frames[0])
    assert fov.box == pytest.approx(FOV_BOX, abs=5)
    assert count_text_pixels(frames[0][50:310, 250:550]) > 0
    assert count_text_pixels(fov.crop(frames[0])) == 0
    assert count_text_pixels(fov.crop(frames[0], (200, 200))) == 0


def test_motion_separates_fov_from_textured_panel():
    fov = find_picture([render_frame(tissue, panel=PANEL_TEXTURE) for tissue in TISSUE_IMAGES])
    assert fov.box == pytest.approx(FOV_BOX, abs=5)


def test_fov_is_detected_in_video_dominated_by_menu(tmp_path):
    frames = [render_menu()] * 16 + [render_frame(tissue) for tissue in TISSUE_IMAGES]
    video = Video(
        write_test_video(tmp_path / 'a.mp4', frames, options={'preset': 'ultrafast', 'g': '1'})
    )
    assert find_picture(video).box == pytest.approx(FOV_BOX, abs=5)


@pytest.mark.parametrize('image', [TISSUE_IMAGES[0], TISSUE_IMAGES[0][60:200, 30:270]])
def test_already_cropped_image_is_unchanged(image):
    fov = find_picture(image)
    assert fov.box == (0, 0, image.shape[1], image.shape[0])
    assert (fov.crop(image) != image).mean() < 0.005


def test_crop_blurs_text_when_no_fov_is_detected():
    frame = render_frame(np.zeros_like(TISSUE_IMAGES[0]))
    fov = find_picture(frame)
    assert not fov.is_detected
    assert count_text_pixels(fov.crop(frame)) == 0


def test_tracker_excludes_narrow_panel_that_appears_later():
    frame = np.zeros((260, 300, 3), np.uint8)
    frame[:, 40:] = cv2.resize(TISSUE_IMAGES[2], (260, 260))
    cv2.putText(frame, 'NAME', (0, 130), 0, 0.4, TEXT_COLOUR, 1)
    assert count_text_pixels(frame) > 0
    assert count_text_pixels(FieldOfViewTracker(TISSUE_IMAGES)(frame).crop(frame)) == 0


def test_input_region_spans_one_small_fov_or_both_of_two():
    frame = np.zeros((540, 960, 3), np.uint8)
    frame[100:360, 600:900] = TISSUE_IMAGES[0]
    assert find_input_region(frame) == pytest.approx((600, 100, 900, 360), abs=10)
    frame[100:360, 200:500] = TISSUE_IMAGES[1]
    assert find_input_region(frame) == pytest.approx((200, 100, 900, 360), abs=10)


def test_fov_of_four_percent_of_frame_is_cropped():
    frame = np.zeros((1080, 1920, 3), np.uint8)
    frame[400:660, 1200:1500] = TISSUE_IMAGES[0]
    cv2.putText(frame, 'PATIENT 0000', (100, 500), 0, 2, TEXT_COLOUR, 4)
    assert find_picture(frame).box == pytest.approx((1200, 400, 1500, 660), abs=5)
    assert find_input_region(frame) == pytest.approx((1200, 400, 1500, 660), abs=20)


def test_tracker_excludes_textured_panel_and_full_screen_menu():
    frames = [render_frame(tissue, panel=PANEL_TEXTURE) for tissue in TISSUE_IMAGES]
    tracker = FieldOfViewTracker(frames)
    for frame in (frames[3], render_menu()):
        assert tracker(frame).box == pytest.approx(FOV_BOX, abs=5)


@pytest.mark.parametrize('shape', [(1, 1), (2, 9), (700, 1), (3, 700)])
def test_degenerate_image_sizes_are_cropped(shape):
    image = np.random.default_rng(0).integers(0, 255, (*shape, 3), np.uint8)
    assert find_picture(image).crop(image, (8, 8)).shape == (8, 8, 3)
