import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.scored_sets import (
    BACKGROUND_BOX,
    build_dataset,
    convert_to_stills,
    generate_random_dataset,
    run_cocoeval,
)
from mmpolyp.evaluation.alignment import align_detections
from mmpolyp.evaluation.average_precision import AveragePrecision
from mmpolyp.evaluation.bootstrap import MAX_CLUSTER_COUNT, Bootstrap, compute_confidence_interval
from mmpolyp.evaluation.ground_truth import GroundTruth
from mmpolyp.evaluation.matching import Overlaps
from mmpolyp.evaluation.metrics import compare_ap, measure

AP_KEYS = ['AP', 'AP50', 'AP75', 'AP_small', 'AP_medium', 'AP_large']


def assert_equal_to_pycocotools(ground_truth, results):
    actual, reference = (
        measure(ground_truth, results, resamples=0).metrics,
        run_cocoeval(ground_truth, results),
    )
    expected = [None if value < 0 else value for value in reference.stats[:6]]
    assert [actual[key] for key in AP_KEYS] == pytest.approx(expected, abs=1e-12)
    for label, row in enumerate(actual['classes']):
        precision = reference.eval['precision'][:, :, label, 0, -1]
        if precision.max() < 0:
            assert row['AP'] is None
        else:
            assert row['AP'] == pytest.approx(precision.mean(), abs=1e-12)
            assert row['precision_at_recall'] == pytest.approx(precision[0], abs=1e-4)


@given(st.integers(0, 10_000), st.integers(1, 3), st.integers(2, 12), st.booleans(), st.booleans())
def test_ap_equals_pycocotools(seed, class_count, frame_count, has_crowds, has_ties):
    assert_equal_to_pycocotools(
        *generate_random_dataset(seed, 3, frame_count, class_count, has_crowds, has_ties)
    )


@pytest.mark.parametrize('box_count', [10, 20, 100])
def test_recall_rounding_equals_pycocotools(box_count):
    ground_truth, results = build_dataset('HF' * box_count)
    for index, box in enumerate(ground_truth['annotations']):
        box.update(id=index + 1, area=1600, iscrowd=0)
    assert_equal_to_pycocotools(ground_truth, results)


def test_only_top_100_detections_per_image_count():
    ground_truth, [true_positive] = build_dataset('H')
    false_positives = [{**true_positive, 'bbox': BACKGROUND_BOX, 'score': 0.95}]
    assert measure(ground_truth, [true_positive] + false_positives * 99).metrics[
        'AP'
    ] == pytest.approx(0.01)
    assert measure(ground_truth, [true_positive] + false_positives * 100).metrics['AP'] == 0


def test_resample_equals_pycocotools_on_resampled_videos():
    ground_truth, results = generate_random_dataset(1, video_count=5, frame_count=5)
    arrays = GroundTruth(ground_truth)
    detections, resampler = align_detections(arrays, results).detections, Bootstrap(arrays, 40)
    actual = AveragePrecision(
        arrays, detections, Overlaps.from_boxes(arrays, detections), resampler
    ).compute_metrics()
    for column in 1, 2, 33, 40:
        images, boxes, detections = [], [], []
        weights = resampler.weights[resampler.cluster_indices, column]
        for image, weight in zip(arrays.images, weights, strict=True):
            for _ in range(int(weight)):
                images.append({'id': len(images) + 1})
                for source, target in (ground_truth['annotations'], boxes), (results, detections):
                    for box in source:
                        if box['image_id'] == image['id']:
                            target.append({**box, 'id': len(target) + 1, 'image_id': len(images)})
        stats = run_cocoeval(
            {**ground_truth, 'images': images, 'annotations': boxes}, detections
        ).stats[:6]
        expected = np.where(stats < 0, np.nan, stats)
        assert [actual[key][column] for key in AP_KEYS] == pytest.approx(expected, nan_ok=True)


def get_interval_width(metrics, key):
    low, high = metrics['intervals'][key]
    return high - low


def test_bootstrap_resamples_whole_videos():
    ground_truth, results = build_dataset(*['H' * 25, 'm' * 25] * 8)
    videos, stills = (
        measure(ground_truth, results).metrics,
        measure(convert_to_stills(ground_truth), results).metrics,
    )
    assert (videos['resampling']['unit'], stills['resampling']['unit']) == ('videos', 'images')
    for key in 'frame_sensitivity', 'AP':  # a binomial's interval, for 16 and for 400 draws
        assert get_interval_width(videos, key) == pytest.approx(1.96 / 16**0.5, rel=0.15)
        assert get_interval_width(stills, key) == pytest.approx(1.96 / 400**0.5, rel=0.15)


def test_clustering_many_images_preserves_interval_width():
    image_count = 4 * MAX_CLUSTER_COUNT
    ground_truth, _ = build_dataset('.' * image_count)
    bootstrap = Bootstrap(GroundTruth(convert_to_stills(ground_truth)), 200)
    indices = np.arange(image_count)
    low, high = compute_confidence_interval(
        bootstrap.compute_mean(indices, indices < image_count / 2)
    )
    assert len(bootstrap.weights) == MAX_CLUSTER_COUNT
    assert high - low == pytest.approx(1.96 / image_count**0.5, rel=0.2)


def test_single_video_has_no_interval():
    assert set(measure(*build_dataset('HHmF..')).metrics['intervals'].values()) == {None}


def test_paired_bootstrap_detects_small_consistent_gain():
    ground_truth, before = build_dataset(*['H' * n + 'm' * (20 - n) for n in range(0, 18, 2)])
    _, after = build_dataset(*['H' * n + 'm' * (20 - n) for n in range(1, 19, 2)])
    difference, unpaired = (
        compare_ap(ground_truth, before, after),
        measure(ground_truth, before).metrics,
    )
    assert difference.before == unpaired['AP'] and difference.resampled == 'videos'
    assert difference.gain == pytest.approx(0.05, abs=0.011)
    assert 0 < difference.interval[0] <= difference.gain <= difference.interval[1] < 0.07
    assert unpaired['intervals']['AP'][1] > difference.after
    same = compare_ap(ground_truth, before, before)
    assert (same.gain, same.interval) == (0, None)
