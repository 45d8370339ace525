import pytest

from helpers.scored_sets import (
    build_dataset,
    build_detections_json,
    convert_to_stills,
    generate_random_dataset,
)
from mmpolyp.evaluation.metrics import measure
from mmpolyp.utils.errors import MMPolypError


def build_named_stills(gt_names, detection_names):
    """Build stills with these file names. Only the first has a lesion, which is detected."""
    ground_truth, results = build_dataset(
        'H' + '.' * (max(len(gt_names), len(detection_names)) - 1)
    )
    ground_truth = convert_to_stills(ground_truth)
    detections = build_detections_json(ground_truth, results)
    pairs = zip(ground_truth['images'], gt_names, strict=False)
    ground_truth['images'] = [{**image, 'file_name': name} for image, name in pairs]
    pairs = zip(detections['images'][::-1], detection_names, strict=False)
    detections['images'] = [{**image, 'file_name': name} for image, name in pairs][::-1]
    return ground_truth, detections


def test_alignment_ignores_ids_and_class_name_case():
    ground_truth, results = generate_random_dataset(0, has_ties=True)
    detections = build_detections_json(ground_truth, results)
    detections['categories'][0]['name'] = ' CLASS 0'
    detections['categories'].append({'id': 50, 'name': 'never predicted'})
    assert measure(ground_truth, detections, resamples=9).metrics == (
        measure(ground_truth, results, resamples=9).metrics
    )


@pytest.mark.parametrize(
    'names',
    [
        ['../set/a/1.jpg', '../set/b/1.jpg'],
        ['/gone/elsewhere/a/1.jpg', '/gone/elsewhere/b/1.jpg'],
        ['D:\\scans\\A\\1.JPG', 'D:\\scans\\B\\1.JPG'],
    ],
)
def test_moved_files_are_matched_by_path_tail(tmp_path, names):
    files = {'truth_file': tmp_path / 'set/t.json', 'detections_file': tmp_path / 'out/d.json'}
    metrics = measure(*build_named_stills(['a/1.jpg', 'b/1.jpg'], names), **files).metrics
    assert (metrics['AP'], metrics['notes']) == (1, [])


def test_renamed_directory_gives_diagnostic():
    evaluation = measure(*build_named_stills(['new/1.jpg'], ['old/1.jpg']))
    metrics = evaluation.metrics
    assert metrics['AP'] == 1 and 'new/1.jpg with old/1.jpg' in metrics['notes'][0]
    assert [d.code for d in evaluation.diagnostics] == ['matched-across-directories']


@pytest.mark.parametrize(
    ('gt_names', 'detection_names', 'message'),
    [
        (['1.jpg', '2.jpg'], ['1.jpg'], 'lacks .*2.jpg'),
        (['1.jpg'], ['1.jpg', '2.jpg'], 'not in the ground truth.*2.jpg'),
        (['a/1.jpg'], ['b/1.jpg', 'c/1.jpg'], 'names collide'),
        (['x/a/1.jpg', 'x/b/1.jpg'], ['y/a/1.jpg', 'y/c/1.jpg'], 'names collide.*b/1.jpg'),
        (['a/X.jpg', 'a/x.JPG'], ['a/x.jpg', 'a/X.JPG'], 'names collide'),
        (['1.jpg'], ['1.jpg', '1.jpg'], 'twice'),
    ],
)
def test_missing_extra_and_ambiguous_files_are_rejected(gt_names, detection_names, message):
    with pytest.raises(MMPolypError, match=message):
        measure(*build_named_stills(gt_names, detection_names))


def test_filename_collision_is_rejected_unless_content_is_equal(tmp_path):
    names = []
    for directory, content in ('labelled', b'one'), ('duplicate', b'one'), ('other', b'two'):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / '1.jpg').write_bytes(content)
        names.append([str(tmp_path / directory / '1.jpg')])
    assert measure(*build_named_stills(names[0], names[1])).metrics['AP'] == 1
    with pytest.raises(MMPolypError, match='differs from the labelled file'):
        measure(*build_named_stills(names[0], names[2]))


def test_subset_ignores_extra_files():
    metrics = measure(*build_named_stills(['1.jpg'], ['1.jpg', '2.jpg']), subset=True).metrics
    assert metrics['AP'] == 1 and 'ignored' in metrics['notes'][0]


def test_unlabelled_frames_are_ignored_and_missing_frames_rejected():
    dense, sparse = build_dataset('HFFH'), build_dataset('H  H')
    metrics = measure(sparse[0], build_detections_json(*dense)).metrics
    assert metrics['AP'] == 1 and metrics['notes'][0].startswith('2 frames')
    with pytest.raises(MMPolypError, match='lacks frame 1'):
        measure(dense[0], build_detections_json(*sparse))


def test_swapped_files_and_mismatched_classes_or_sizes_are_rejected():
    ground_truth, results = build_dataset('H')
    detections = build_detections_json(ground_truth, results, threshold=0.5)
    with pytest.raises(MMPolypError, match='ground truth file first'):
        measure(detections, ground_truth)
    detections['categories'][0]['name'] = 'ulcer'
    with pytest.raises(MMPolypError, match="'ulcer' matches none"):
        measure(ground_truth, detections)
    ground_truth['images'][0].update(width=560, height=480)
    detections['images'][0].update(width=280, height=240)
    with pytest.raises(MMPolypError, match='280x240'):
        measure(ground_truth, detections)


def test_box_count_limits():
    ground_truth, results = build_dataset('H')
    with pytest.raises(MMPolypError, match='more than 1000'):
        measure({**ground_truth, 'annotations': ground_truth['annotations'] * 1001}, results)
    with pytest.raises(MMPolypError, match='lowest-scoring'):
        measure(
            {**ground_truth, 'annotations': ground_truth['annotations'] * 1000}, results * 50_001
        )


def test_negative_frames_need_no_categories():
    ground_truth, results = build_dataset('F...')
    metrics = measure(
        {**ground_truth, 'categories': []}, build_detections_json(ground_truth, results)
    ).metrics
    assert metrics['frame_false_positive_rate'] == 0.25


@pytest.mark.parametrize(
    ('overrides', 'message'),
    [
        ({'image_id': 7}, 'image_id 7'),
        ({'category_id': 0}, 'category_id 0'),
        ({'score': None}, 'score'),
        ({'score': 87}, 'from 0 to 1'),
        ({'bbox': [1, 2, 3]}, 'bbox'),
        ({'bbox': [1, 2, 3, float('nan')]}, 'bbox'),
        ({'bbox': [1, 2, -3, 4]}, 'negative'),
    ],
)
def test_invalid_result_is_rejected(overrides, message):
    ground_truth, [result] = build_dataset('H')
    with pytest.raises(MMPolypError, match=message):
        measure(ground_truth, [{**result, **overrides}])


@pytest.mark.parametrize(
    'overrides, message',
    [({'score': 0.8}, 'are detections'), ({'bbox': [0] * 4}, 'a negative frame')],
)
def test_ground_truth_with_scores_or_placeholder_boxes_is_rejected(overrides, message):
    ground_truth, results = build_dataset('H')
    ground_truth['annotations'][0].update(overrides)
    with pytest.raises(MMPolypError, match=message):
        measure(ground_truth, results)
