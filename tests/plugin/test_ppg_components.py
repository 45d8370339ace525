"""The components of PPG: memory bank, box fusion, flip TTA, label selection and sampling."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmengine.structures import InstanceData
from pycocotools import mask as coco_mask

from mmpolyp.plugin.datasets.batch_mixing import compute_top_up_weights
from mmpolyp.plugin.datasets.frames import FrameDataset
from mmpolyp.plugin.ppg import PPGMemoryBank
from mmpolyp.plugin.ppg.batch_inference import FLIP_AXES, BatchPredictor
from mmpolyp.plugin.ppg.fusion import FrameDetections, fuse_detections
from mmpolyp.plugin.ppg.label_quality import WithheldBoxes
from mmpolyp.plugin.ppg.label_selection import (
    PseudoLabelSelector,
    compute_repeat_factors,
    make_record,
    select_training_records,
)
from mmpolyp.plugin.ppg.outlines import trace_outlines
from mmpolyp.structures.coco import save_coco
from mmpolyp.utils.errors import MMPolypError

# isort: split
from mmdet.structures import DetDataSample  # needs the plugin's patches

# Feature vectors.
POLYP, ULCER, BACKGROUND = [5, 1, 0, 0], [5, 0, 1, 0], [5, 0, 0, 1]


def build_memory(features, labels, class_count=2, **kwargs):
    features = torch.as_tensor(features).float()
    memory = PPGMemoryBank(class_count, features.shape[1], **kwargs)
    memory.fill(features, torch.tensor(labels))
    return memory


def make_detections(scores, features, labels=None):
    """Return detections with disjoint boxes."""
    boxes = [[20.0 * index, 0, 20 * index + 10, 10] for index in range(len(scores))]
    return FrameDetections(
        path='a.jpg',
        shape=(99, 99),
        boxes=torch.tensor(boxes).view(-1, 4),
        scores=torch.tensor(scores),
        labels=torch.tensor(labels or [0] * len(scores), dtype=torch.long),
        features=torch.tensor(features).float().view(-1, 4),
    )


def make_view(*rows):
    """Return detections from (x1, y1, x2, y2, score, label) rows, with the score as feature."""
    rows = torch.tensor(rows).view(-1, 6)
    return FrameDetections('a', (99, 99), rows[:, :4], rows[:, 4], rows[:, 5].long(), rows[:, 4:5])


@given(st.integers(0, 999), st.sampled_from(['unique', 'fifo']))
def test_memory_update_matches_reference(seed, update_rule):
    torch.manual_seed(seed)
    features = F.normalize(torch.randn(20, 6))
    memory = build_memory(features[:2], [0, 0], size=4, update=update_rule)
    memory.update(features[2:], torch.zeros(18, dtype=torch.long))
    expected = list(features[:4])
    for feature in features[4:]:
        prototype = torch.stack(expected).mean(0)
        nearest = max(range(4), key=lambda j: F.cosine_similarity(expected[j], feature, dim=0))
        pair = expected[nearest], feature
        expected[nearest] = min(pair, key=lambda f: F.cosine_similarity(f, prototype, dim=0))
    expected = torch.stack(expected) if update_rule == 'unique' else features[-4:]
    torch.testing.assert_close(memory.vectors[0], expected)
    assert not memory.vectors[1:].any()


def test_clustering_loss_matches_paper_and_ignores_empty_class():
    vectors, features = torch.rand(6, 5), torch.rand(2, 5)
    memory = build_memory(vectors, [0, 0, 0, 2, 2, 2], class_count=3)
    p0, p2 = (F.normalize(F.normalize(part).mean(0), dim=0) for part in vectors.split(3))
    f0, f2 = F.normalize(features)
    expected = (f0 - p0).norm() + max(0, 1 - (f0 - p2).norm())
    expected += (f2 - p2).norm() + max(0, 1 - (f2 - p0).norm())
    assert memory.loss(features, torch.tensor([0, 2])) == pytest.approx(expected / 2)
    assert memory.loss(features[:0], torch.zeros(0, dtype=torch.long)) == 0
    assert 1 not in memory.classify(torch.randn(50, 5))[1]


def test_fusion_averages_boxes_and_scores_and_votes_on_labels():
    first = make_view([50, 50, 60, 60, 0.9, 0], [0, 0, 10, 10, 0.8, 0])
    second = make_view([0, 0, 13, 10, 0.5, 1], [80, 0, 90, 9, 0.4, 1])
    fused = fuse_detections([first, make_view(), second, make_view([0, 0, 13, 10, 0.5, 1])])
    assert fused.scores.tolist() == pytest.approx([1.8 / 4, 0.9 / 4, 0.4 / 4])
    assert fused.boxes[0].tolist() == pytest.approx([0, 0, 21 / 1.8, 10])
    assert fused.labels.tolist() == [1, 0, 1]
    assert fused.features.flatten().tolist() == pytest.approx([0.8, 0.9, 0.4])
    assert not len(fuse_detections([make_view(), make_view()]).boxes)


class BrightRegionPredictor(BatchPredictor):
    """A stub that detects the bounding box of the non-zero pixels of a half-size input."""

    def predict_batch(self, batch):
        y, x = batch['inputs'][0][0].nonzero().T * 2.0
        box = torch.stack([x.min(), y.min(), x.max() + 2, y.max() + 2])
        instances = InstanceData(bboxes=box[None], scores=torch.ones(1), labels=torch.zeros(1))
        metainfo = dict(scale_factor=(0.5, 0.5), ori_shape=(12, 40), img_path='a')
        return [DetDataSample(pred_instances=instances, metainfo=metainfo)]


@pytest.mark.parametrize('axes', FLIP_AXES)
def test_flip_tta_maps_boxes_to_original_image(axes):
    image = torch.zeros(1, 10, 20)  # the last four rows are padding
    image[:, 1:4, 2:7] = 1
    predictor = BrightRegionPredictor(detector=None, pipeline=[])
    (detections,) = predictor.detect_flipped({'inputs': [image]}, axes)
    assert detections.boxes.tolist() == [[4, 2, 14, 8]]


@pytest.mark.parametrize('axes', FLIP_AXES)
def test_pseudo_label_has_predicted_mask(axes):
    mask = torch.zeros(99, 99, dtype=torch.bool)
    mask[10:70, 20:40] = mask[50:70, 20:90] = True  # an L, which every flip changes
    detections = make_view([20.0, 10, 90, 70, 0.9, 0])
    detections.outlines = trace_outlines(mask[None].flip(axes), axes)
    (instance,) = make_record(fuse_detections([detections] * 2), [0])['instances']
    actual = coco_mask.frPyObjects(instance['mask'], 99, 99)
    expected = coco_mask.encode(np.asfortranarray(mask.byte().numpy()))
    assert coco_mask.iou(actual, [expected], [False]).item() > 0.93


def test_withheld_boxes_count_true_positives_and_missed_lesions(tmp_path):
    def make_instance(x, label=0, score=0.9):
        return dict(bbox=[x, 0.0, x + 10, 10], bbox_label=label, score=score)

    names = 'found', 'negative', 'excluded', 'not_sampled'
    boxes = [(0, 0, 7), (0, 20, 7), (0, 40, 3), (0, 60, 9), (1, 0, 7), (2, 0, 7), (3, 0, 7)]
    coco = dict(
        images=[dict(id=index, file_name=f'{name}.jpg') for index, name in enumerate(names)],
        annotations=[
            dict(id=index, image_id=image_id, bbox=[x, 0, 10, 10], category_id=category_id)
            for index, (image_id, x, category_id) in enumerate(boxes)
        ],
        categories=[dict(id=3, name='ulcer'), dict(id=7, name='polyp'), dict(id=9, name='other')],
    )
    save_coco(path := tmp_path / 'withheld.json', coco)
    withheld = WithheldBoxes(str(path), ('polyp', 'ulcer'), FrameDataset(str(path)))
    paths = [str(tmp_path / f'{name}.jpg') for name in (*names[:3], 'unlisted')]
    # A hit, its duplicate, a box with an IoU of 1/3, and a box of the wrong class.
    instances = [
        make_instance(1),
        make_instance(0, score=0.6),
        make_instance(25),
        make_instance(40),
    ]
    records = [
        dict(img_path=paths[0], instances=instances),
        dict(img_path=paths[1], instances=[]),
        dict(img_path=paths[3], instances=instances),
    ]
    assert withheld.count_outcomes(paths, records) == dict(
        gt_boxes=5, pseudo_labels=4, true_positives=1, negative_frames=1, false_negative_frames=1
    )
    with pytest.raises(MMPolypError, match='has none of the classes'):
        WithheldBoxes(str(path), ('cancer',), FrameDataset(str(path)))


def test_detection_far_from_prototypes_is_rejected_and_makes_frame_ambiguous():
    detections = make_detections([0.9, 0.8], [POLYP, [0, 0, 0, 1]])
    frame = PseudoLabelSelector(0.5, 0.5, 0.3, 0.1)(detections, build_memory([POLYP], [0]))
    assert len(frame.record['instances']) == 1 and frame.is_ambiguous


def test_mostly_negative_pool_raises_thresholds():
    selector = PseudoLabelSelector(0.4, None, 0.3, 0.1, strict_thr=0.8)
    lesion, background = make_detections([0.6], [POLYP]), make_detections([0.2], [BACKGROUND])
    assert selector.adapt_thresholds([lesion] * 10).score_thr == pytest.approx(0.4)
    strict = selector.adapt_thresholds([lesion] + [background] * 9)
    assert strict.score_thr == pytest.approx(0.8)
    assert strict(lesion, None).is_ambiguous and not strict(lesion, None).record['instances']
    assert selector(background, None).is_ambiguous and not strict(background, None).is_ambiguous


def test_negative_threshold_is_capped():
    selector = PseudoLabelSelector(0.4, None, 0.3, 0.2, strict_thr=0.75, max_negative_thr=0.3)
    lesion, background = make_detections([0.35], [POLYP]), make_detections([0.25], [BACKGROUND])
    strict = selector.adapt_thresholds([lesion, background])
    assert strict(lesion, None).is_ambiguous and not strict(background, None).is_ambiguous


def test_score_thr_above_strict_thr_is_unchanged():
    selector = PseudoLabelSelector(0.9, None, 0.3, 0.2, strict_thr=0.75)
    assert selector.adapt_thresholds([make_detections([0.25], [BACKGROUND])]) == selector


def test_selection_relabels_by_prototype_and_excludes_ambiguous_frames():
    memory, selector = build_memory([POLYP, ULCER], [0, 1]), PseudoLabelSelector(0.5, 0.5, 0.3, 0.1)
    pool = [
        make_detections([0.9, 0.2], [ULCER, BACKGROUND]),
        make_detections([0.9, 0.4], [POLYP, POLYP]),
        make_detections([0.2], [BACKGROUND]),
        *[make_detections([0.05], [BACKGROUND])] * 3,
        make_detections([], []),
    ]
    frames = [selector(detections, memory) for detections in pool]
    assert [frame.is_ambiguous for frame in frames] == [False, True, True] + [False] * 4
    assert frames[0].counts == {('candidates', 0): 1, ('kept', 1): 1, ('relabelled', 1): 1}
    assert [len(record['instances']) for record in select_training_records(frames, 2)] == [1, 0, 0]


def test_selection_without_similarity_thr_keeps_detector_labels():
    detections = make_detections([0.8, 0.6], [BACKGROUND, POLYP], labels=[1, 0])
    frame = PseudoLabelSelector(0.7, None, 0.3, 0.1)(
        detections, build_memory([POLYP, ULCER], [0, 1])
    )
    assert [instance['bbox_label'] for instance in frame.record['instances']] == [1]


def test_repeat_factors_oversample_rare_classes():
    label_lists = [[0]] * 7 + [[0, 0, 1], [1], []]
    records = [{'instances': [{'bbox_label': label} for label in labels]} for labels in label_lists]
    assert compute_repeat_factors(records, 0) == [1] * 10
    assert compute_repeat_factors(records, 0.5) == [1] * 7 + [2, 2, 1]


@pytest.mark.parametrize(
    ('frame_count', 'expected_fraction'), [(0, 0), (3, 3 / 13), (30, 3 / 4), (90, 3 / 4)]
)
def test_top_up_limits_fraction_of_pseudo_labelled_samples(frame_count, expected_fraction):
    runner = SimpleNamespace(train_dataloader=SimpleNamespace(sampler=None, dataset=range(10)))
    weights = np.linspace(1, 2, frame_count).tolist()
    top_up_weights = compute_top_up_weights(runner, weights, ratio=3)
    assert 3 / 4 * sum(weights) / sum(weights + top_up_weights) == pytest.approx(expected_fraction)
