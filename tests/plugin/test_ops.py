"""The fallback ops, compared with torchvision, the formulas, and a compiled mmcv if present."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from mmpolyp.plugin.compat import ops
from mmpolyp.utils.errors import MMPolypError

DEVICES = ['cpu', *['cuda'] * torch.cuda.is_available()]
requires_compiled_mmcv = pytest.mark.skipif(
    not ops.HAS_COMPILED_OPS, reason='needs a compiled mmcv'
)


def make_random_boxes(count):
    corners = torch.rand(count, 2) * 70 - 15
    return torch.cat([corners, corners + torch.rand(count, 2) ** 2 * 80], 1)


def check_roi_align(reference, seed, sampling_ratio, aligned):
    torch.manual_seed(seed)
    features = torch.randn(2, 3, 11, 14, dtype=torch.float64, requires_grad=True)
    boxes = torch.cat([make_random_boxes(7), torch.tensor([[8.0, 8, 8, 8]])])
    rois = torch.cat([torch.randint(2, (8, 1)), boxes], 1).double()
    results = [
        (output, torch.autograd.grad(output.sin().sum(), features))
        for output in (
            ops.roi_align(features, rois, (3, 4), 0.25, sampling_ratio, 'avg', aligned),
            reference(features, rois, (3, 4), 0.25, sampling_ratio, aligned),
        )
    ]
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-6)


@given(st.integers(0, 999), st.sampled_from([0, 2]), st.booleans())
def test_roi_align_matches_torchvision(seed, sampling_ratio, aligned):
    check_roi_align(torchvision.ops.roi_align, seed, sampling_ratio, aligned)


@requires_compiled_mmcv
@given(st.integers(0, 999), st.sampled_from([0, 2]), st.booleans())
def test_roi_align_matches_compiled_mmcv(seed, sampling_ratio, aligned):
    from mmcv.ops import roi_align

    assert roi_align is not ops.roi_align
    check_roi_align(
        lambda *args: roi_align(*args[:5], 'avg', args[5]), seed, sampling_ratio, aligned
    )


@requires_compiled_mmcv
@pytest.mark.parametrize('offset', [0, 1])
def test_nms_matches_compiled_mmcv(offset):
    from mmcv.ops import nms

    boxes, scores = make_random_boxes(300), torch.rand(300)
    assert ops.nms(boxes, scores, 0.3, offset).equal(nms(boxes, scores, 0.3, offset)[1])


@pytest.mark.parametrize('device', DEVICES)
def test_mmcv_nms_and_roi_align_run(device):
    from mmcv.ops import RoIAlign, nms

    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]], device=device)
    assert nms(boxes, boxes.new_tensor([0.5, 0.9, 0.7]), 0.5)[1].tolist() == [1, 2]
    ramp = torch.arange(8.0, device=device).expand(1, 1, 8, 8).contiguous()
    pooled = RoIAlign((1, 2))(ramp, boxes.new_tensor([[0, 2, 2, 6, 6]]))
    assert pooled.flatten().tolist() == pytest.approx([2.5, 4.5])


@pytest.mark.parametrize('device', DEVICES)
def test_focal_loss_matches_formula(device):
    logits, labels = torch.randn(9, 3, device=device), torch.arange(9, device=device) % 4
    p, is_target = logits.sigmoid(), labels[:, None] == torch.arange(3, device=device)
    expected = torch.where(is_target, -0.25 * (1 - p) ** 2 * p.log(), -0.75 * p**2 * (1 - p).log())
    torch.testing.assert_close(ops.sigmoid_focal_loss(logits, labels, reduction='none'), expected)


def compute_reference_deform_conv(features, offset, mask, weight, stride, dilation):
    """A 3x3 deformable convolution with the padding 1, from one ``grid_sample`` for each tap."""
    y, x = torch.meshgrid(*map(torch.arange, offset.shape[2:]), indexing='ij')
    size, output = torch.tensor(features.shape[:1:-1]), 0
    for tap, (row, column) in enumerate(np.ndindex(3, 3)):
        sample_y = y * stride - 1 + row * dilation + offset[:, 2 * tap]
        sample_x = x * stride - 1 + column * dilation + offset[:, 2 * tap + 1]
        grid = (2 * torch.stack([sample_x, sample_y], -1) + 1) / size - 1
        sampled = F.grid_sample(features, grid, align_corners=False) * mask[:, tap, None]
        output = output + torch.einsum('nchw,oc->nohw', sampled, weight[:, :, row, column])
    return output


@pytest.mark.parametrize(('stride', 'dilation'), [(1, 1), (2, 1), (1, 2)])
def test_deformable_convolutions_match_grid_sample(stride, dilation):
    from mmcv.ops import DeformConv2d, ModulatedDeformConv2d

    torch.manual_seed(0)
    options = dict(kernel_size=3, stride=stride, padding=1, dilation=dilation)
    plain, modulated = DeformConv2d(4, 5, **options), ModulatedDeformConv2d(4, 5, **options)
    torch.nn.init.normal_(modulated.bias)
    features = torch.randn(2, 4, 7, 9)
    output_size = torch.nn.Conv2d(4, 5, **options)(features).shape[2:]
    offset, mask = torch.randn(2, 18, *output_size), torch.rand(2, 9, *output_size)
    expected = compute_reference_deform_conv(
        features, offset, torch.ones_like(mask), plain.weight, stride, dilation
    )
    torch.testing.assert_close(plain(features, offset), expected)
    expected = compute_reference_deform_conv(
        features, offset, mask, modulated.weight, stride, dilation
    )
    torch.testing.assert_close(
        modulated(features, offset, mask), expected + modulated.bias[:, None, None]
    )


@pytest.mark.skipif(ops.HAS_COMPILED_OPS, reason='a compiled mmcv has every op')
def test_unimplemented_op_raises_with_its_name():
    from mmcv.ops import soft_nms

    with pytest.raises(MMPolypError, match='softnms needs a compiled mmcv'):
        soft_nms(make_random_boxes(2), torch.rand(2))


@pytest.mark.parametrize('device', DEVICES)
def test_point_assigner_selects_the_nearest_point(device):
    from mmdet.models.task_modules import PointAssigner
    from mmengine.structures import InstanceData

    points = InstanceData(priors=torch.tensor([[0.0, 0, 8], [16, 16, 8], [40, 40, 8]]))
    gt = InstanceData(bboxes=torch.tensor([[0.0, 0, 32, 32]]), labels=torch.tensor([0]))
    result = PointAssigner(pos_num=1).assign(points.to(device), gt.to(device))
    assert result.gt_inds.tolist() == [0, 1, 0]


@pytest.mark.parametrize('backend', ['cv2', 'pillow'])
def test_adjust_hue_accepts_negative_factor(backend):
    import mmcv

    red = np.full((2, 2, 3), (0, 0, 200), np.uint8)
    assert np.abs(mmcv.adjust_hue(red, -1 / 3, backend)[0, 0] - np.array([200, 0, 0])).max() < 12
