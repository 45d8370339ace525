import numpy as np
import torch
from torchvision.ops import box_iou

from mmpolyp.postprocessing.box_voting import vote_boxes


def test_voted_box_is_weighted_mean_of_same_class_neighbours():
    rng = np.random.default_rng(0)
    boxes = rng.normal((20, 20, 60, 70), 3, (40, 4))
    scores, labels = rng.uniform(0, 0.1, 40), rng.integers(2, size=40)
    kept_indices = np.array([7, 0, 12])
    ious = box_iou(torch.tensor(boxes), torch.tensor(boxes)).numpy()
    voted_boxes = vote_boxes(boxes, scores, labels, kept_indices, 0.7)
    for box, index in zip(voted_boxes, kept_indices, strict=True):
        voters = [
            other
            for other in range(40)
            if ious[index, other] > 0.7 and labels[other] == labels[index] and scores[other] >= 0.01
        ]
        assert 1 < len(voters) < 20
        np.testing.assert_allclose(box, np.average(boxes[voters], 0, scores[voters] ** 2))


def test_box_without_voters_is_unchanged():
    boxes, labels = np.array([[1.0, 1, 9, 9], [1, 1, 9, 9.5], [5, 5, 5, 5]]), np.zeros(3, int)
    assert (vote_boxes(boxes, np.ones(3), labels, np.arange(3), 1) == boxes).all()
    assert vote_boxes(boxes[:0], np.ones(0), labels[:0], labels[:0], 0.7).shape == (0, 4)
