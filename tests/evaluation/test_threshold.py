import numpy as np
import pytest

from helpers.scored_sets import BACKGROUND_BOX, LESION_BOX, build_dataset, generate_random_dataset
from mmpolyp.evaluation.metrics import measure
from mmpolyp.evaluation.threshold import fit_threshold


def build_results(rows):
    """Convert (image id, box, score) rows to a COCO results list."""
    return [
        {'image_id': image_id, 'category_id': 1, 'bbox': box, 'score': score}
        for image_id, box, score in rows
    ]


@pytest.mark.parametrize('has_ties', [False, True])
@pytest.mark.parametrize('rate', [0.05, 0.2])
def test_threshold_is_most_sensitive_within_false_positive_rate(rate, has_ties):
    ground_truth, results = generate_random_dataset(3, frame_count=40, has_ties=has_ties)
    fitted = fit_threshold(ground_truth, results, rate)
    evaluation = measure(ground_truth, results, threshold=fitted.value, resamples=0)
    assert fitted.rule == 'false_positive_rate'
    assert evaluation.metrics['frame_false_positive_rate'] <= rate
    next_tp_score = evaluation.matches.gt_scores[evaluation.matches.gt_scores < fitted.value].max()
    lower = measure(ground_truth, results, threshold=next_tp_score, resamples=0).metrics
    assert lower['frame_false_positive_rate'] > rate


def test_threshold_stays_above_low_scoring_false_positives():
    ground_truth, results = build_dataset('H' + '.' * 20)
    false_positive = {'image_id': 1, 'category_id': 1, 'bbox': BACKGROUND_BOX, 'score': 0.1}
    assert fit_threshold(ground_truth, [*results, false_positive]).value == pytest.approx(0.5)


def test_few_negative_frames_never_lower_threshold():
    rows = [
        (1, LESION_BOX, 0.9),
        (2, LESION_BOX, 0.6),
        *[(3, BACKGROUND_BOX, 0.4)] * 9,
        (3, LESION_BOX, 0.2),
    ]
    results = build_results(rows)
    without_negatives, with_negatives = (
        fit_threshold(build_dataset('mmm' + '.' * n)[0], results) for n in (0, 40)
    )
    assert without_negatives.value == with_negatives.value == pytest.approx(0.5)


def fit_on_score_grid(negative_scores, false_box_scores=()):
    """Fit on 100 lesions scored 0.005 to 0.995, and 100 negatives. Return the two counts."""
    lesion_scores = (np.arange(100) + 0.5) / 100
    ground_truth, _ = build_dataset('m' * 100 + '.' * 100)
    rows = [(n, LESION_BOX, score) for n, score in enumerate(lesion_scores, 1)]
    rows += [(n, BACKGROUND_BOX, score) for n, score in enumerate(negative_scores, 101)]
    rows += [(1, BACKGROUND_BOX, score) for score in false_box_scores]
    fitted = fit_threshold(ground_truth, build_results(rows))
    counts = [int((np.array(x) >= fitted.value).sum()) for x in (lesion_scores, negative_scores)]
    assert f'finds {counts[0]} of 100 lesions, and marks {counts[1]} of 100' in fitted.reason
    return counts


@pytest.mark.parametrize(
    ('negative_scores', 'expected_counts'),
    [
        ([0.9, 0.9, 0.03], [97, 2]),  # 2% of the negatives allow more than 93% of the lesions
        ([0.9] * 5 + [0.06], [93, 5]),  # 93% of the lesions take more than 2% of the negatives
        ([0.9] * 8 + [0.2], [80, 8]),  # but never more than 8%
    ],
)
def test_many_negative_frames_balance_targets(negative_scores, expected_counts):
    assert fit_on_score_grid(negative_scores) == expected_counts


def test_easy_source_does_not_lower_threshold():
    ground_truth, _ = build_dataset('m' * 100 + '.' * 400)
    for image in ground_truth['images']:
        image['labelled_in'] = 'hard' if image['id'] <= 200 else 'easy'
    scores = (np.arange(100) + 0.5) / 100
    rows = [(n, LESION_BOX, score) for n, score in enumerate(scores, 1)]
    rows += [(n, BACKGROUND_BOX, score / 2) for n, score in enumerate(scores, 101)]
    threshold = fit_threshold(ground_truth, build_results(rows)).value
    assert 0.06 <= (scores / 2 >= threshold).mean() <= 0.08


def test_precision_bounds_threshold_if_negative_frames_are_easy():
    assert fit_on_score_grid([]) == [100, 0]
    assert fit_on_score_grid([], false_box_scores=[0.1] * 70) == [90, 0]


def test_threshold_is_median_of_f1_plateau():
    """Below 0.6 each true positive adds two false positives, so F1 falls only slowly."""
    ground_truth, _ = build_dataset('m' * 100)
    rows = [(n, LESION_BOX, 0.6) for n in range(1, 91)]
    for step in range(1, 11):
        rows += [
            (90 + step, box, 0.6 - 0.02 * step)
            for box in (LESION_BOX, BACKGROUND_BOX, BACKGROUND_BOX)
        ]
    results = build_results(rows)
    f1 = [2 * (90 + step) / (190 + 3 * step) for step in range(11)]
    last = max(step for step in range(11) if f1[step] >= f1[0] - 0.02)
    assert last == 4
    assert fit_threshold(ground_truth, results).value == pytest.approx(0.6 - 0.02 * last / 2 - 0.01)


def test_threshold_maximises_f1_with_few_negative_frames():
    ground_truth, _ = build_dataset('mmm.')
    rows = [
        (1, LESION_BOX, 0.9),
        (1, BACKGROUND_BOX, 0.7),
        (2, LESION_BOX, 0.6),
        *[(3, BACKGROUND_BOX, 0.4)] * 9,
        (3, LESION_BOX, 0.2),
    ]
    results = build_results(rows)
    fitted = fit_threshold(ground_truth, results)
    assert (fitted.value, fitted.rule) == (pytest.approx(0.5), 'F1')
    assert fit_threshold(ground_truth, []).rule == 'default'


@pytest.mark.parametrize(
    ('lesion_count', 'expected'), [(6, 0.56), (15, 0.65), (30, 0.8), (60, 0.8)]
)
def test_few_lesions_shrink_high_threshold(lesion_count, expected):
    rows = [(n, LESION_BOX, 0.82) for n in range(1, lesion_count + 1)] + [(1, BACKGROUND_BOX, 0.78)]
    results = build_results(rows)
    assert fit_threshold(build_dataset('m' * lesion_count)[0], results).value == pytest.approx(
        expected
    )

    ground_truth, _ = build_dataset('m' * lesion_count + '.' * 20)
    glare = {'category_id': 1, 'bbox': BACKGROUND_BOX, 'score': 0.7}
    results += [glare | {'image_id': lesion_count + n} for n in (1, 2)]
    fitted = fit_threshold(ground_truth, results).value
    assert fitted > 0.7 and fitted == pytest.approx(max(expected, 0.7))
