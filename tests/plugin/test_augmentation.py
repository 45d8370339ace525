"""Data augmentation: self-supervised views, colour jitter, affine warps and video artifacts."""

import random

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from scipy.stats import ks_2samp
from torchvision.transforms import functional as reference

from helpers.references import build_mmselfsup_pipeline
from mmpolyp.data.fov.frame_quality import is_uninformative_frame
from mmpolyp.data.synthetic.scene import SyntheticClip
from mmpolyp.plugin.datasets import LoadFrame, RandomVideoLook, RandomWarp, TwoViews, colour_jitter

# isort: split
from mmdet.structures.bbox import HorizontalBoxes  # needs the plugin's patches

ARTIFACTS = ('glare', 'motion', 'compression', 'red_out')


def set_seed(seed):
    random.seed(seed)
    np.random.seed(seed)


def make_gradient_image():
    """Return an image in which blue encodes x and green encodes y, which identifies a crop."""
    y, x = np.mgrid[:120, :160]
    red = 165 + 45 * np.sin(x / 9) * np.sin(y / 7)
    return np.dstack([x * 255 // 159, y * 255 // 119, red]).astype('u1')


def sample_view_statistics(pipeline, path):
    """Return (statistics, 1200) values that are sensitive to crop, flip, colour and blur."""
    set_seed(0)
    rows = []
    for _ in range(600):
        for tensor in pipeline({'img_path': path})['inputs']:
            blue, green, red = view = tensor.float().numpy()
            slopes = blue[:, -1].mean() - blue[:, 0].mean(), green[-1].mean() - green[0].mean()
            sharpness = np.abs(np.diff(red)).mean(), np.abs(np.diff(red, axis=0)).mean()
            saturation = view.std(0).mean()
            rows.append([*view.mean((1, 2)), *view.std((1, 2)), *slopes, *sharpness, saturation])
    return np.array(rows).T


def test_view_distribution_matches_mmselfsup(tmp_path):
    pytest.importorskip('mmselfsup')
    path = str(tmp_path / 'image.png')
    cv2.imwrite(path, make_gradient_image())
    expected = sample_view_statistics(build_mmselfsup_pipeline(64), path)

    def compute_ks_distance(**kwargs):
        load_frame, make_views = LoadFrame(), TwoViews(size=64, **kwargs)
        actual = sample_view_statistics(lambda results: make_views(load_frame(results)), path)
        return ks_2samp(actual, expected, axis=1).statistic.max()

    # For two samples of 1,200 views, the critical value at p = 0.05 is 0.056.
    assert compute_ks_distance() < 0.08
    for kwargs in (dict(scale=(0.5, 1)), dict(jitter_prob=0), dict(grey_prob=0)):
        assert compute_ks_distance(**kwargs) > 0.08


def test_second_view_uses_neighbour_frame():
    image = make_gradient_image()
    first, second = TwoViews(size=8)({'img': image, 'neighbour': image * 0})['inputs']
    assert first.any() and not second.any()


@pytest.mark.parametrize('delta', [-0.1, 0.08, 0.4])
@pytest.mark.parametrize('name', ['brightness', 'contrast', 'saturation', 'hue'])
def test_colour_adjustment_matches_torchvision(name, delta):
    image, factor = make_gradient_image(), delta if name == 'hue' else 1 + delta
    expected = getattr(reference, f'adjust_{name}')(Image.fromarray(image[..., ::-1]), factor)
    actual = getattr(colour_jitter, f'adjust_{name}')(image, delta)
    assert np.abs(actual - np.array(expected, int)[..., ::-1]).mean() < 1.5


@pytest.mark.parametrize('sigma', [0.8, 2.0])
def test_gaussian_blur_matches_pillow(sigma):
    blocks = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype='u1')
    image = blocks.repeat(6, 0).repeat(6, 1)
    expected = np.array(Image.fromarray(image).filter(ImageFilter.GaussianBlur(sigma)), int)
    assert np.abs(colour_jitter.apply_gaussian_blur(image, sigma) - expected).mean() < 1.5


@given(st.integers(0, 9999))
def test_warped_box_matches_lesion_pixels(seed):
    set_seed(seed)
    image = np.zeros((90, 120, 3), np.uint8)
    image[30:50, 50:90] = 255
    labels = dict(gt_bboxes_labels=np.array([3]), gt_ignore_flags=np.array([False]))
    boxes = HorizontalBoxes([[50, 30, 90, 50]])
    results = RandomWarp((80, 64))(dict(img=image, gt_bboxes=boxes, **labels))
    x, y, width, height = cv2.boundingRect((results['img'][..., 0] > 127).astype('u1'))
    expected = [x, y, x + width, y + height]
    assert results['gt_bboxes'].numpy()[0] == pytest.approx(expected, abs=0.75)


def apply_artifact(artifact):
    """Return a synthetic frame, and the results of ``RandomVideoLook`` with only ``artifact``."""
    set_seed(0)
    [(image, _, _)] = SyntheticClip(1, (256, 256))
    transform = RandomVideoLook(**{f'{name}_prob': float(name == artifact) for name in ARTIFACTS})
    return image, transform({'img': image.copy(), 'gt_bboxes': HorizontalBoxes([[9, 9, 50, 50]])})


@pytest.mark.parametrize('artifact', ['motion', 'compression'])
def test_artifact_reduces_sharpness_without_translation(artifact):
    image, results = apply_artifact(artifact)
    before, after = np.float32(image[..., 1]), np.float32(results['img'][..., 1])
    assert cv2.Laplacian(after, -1).std() < cv2.Laplacian(before, -1).std()
    assert np.abs(cv2.phaseCorrelate(before, after)[0]).max() < 1
    assert len(results['gt_bboxes']) == 1


def test_glare_brightens_small_area():
    image, results = apply_artifact('glare')
    assert (results['img'] >= image).all() and 0 < (results['img'] != image).mean() < 0.1


def test_red_out_is_uninformative_and_removes_boxes():
    image, results = apply_artifact('red_out')
    assert is_uninformative_frame(results['img']) and not is_uninformative_frame(image)
    assert not len(results['gt_bboxes'])
