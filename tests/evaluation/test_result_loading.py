import json
import math
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.scored_sets import build_dataset, build_detections_json, generate_random_dataset
from mmpolyp.evaluation.metrics import measure
from mmpolyp.evaluation.result_loading import load_detections
from mmpolyp.utils.errors import MMPolypError

JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=90),
    lambda values: st.lists(values, max_size=4) | st.dictionaries(st.text(), values, max_size=3),
    max_leaves=8,
)


def assert_file_scores_as_content(path, ground_truth, content, encoding='utf-8'):
    path.write_text(json.dumps(content, ensure_ascii=encoding == 'utf-8'), encoding)
    actual = measure(ground_truth, load_detections(path), resamples=0)
    assert actual.metrics == measure(ground_truth, content, resamples=0).metrics


@given(JSON_VALUES, st.integers(0, 20_000), st.sampled_from([None, 1]))
def test_other_fields_are_loaded_unchanged(tmp_path_factory, value, padding, indent):
    path = tmp_path_factory.getbasetemp() / 'detections.json'
    ground_truth, results = build_dataset('HF' * 5)
    content = build_detections_json(ground_truth, results, info=value)
    content['images'][3]['extra'] = value
    path.write_text(' ' * padding + json.dumps(content, indent=indent))
    loaded = load_detections(path)
    assert loaded.pop('annotations').xywh.tolist() == [box['bbox'] for box in results]
    assert loaded == {key: content[key] for key in content.keys() - {'annotations'}}


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16', 'utf-16-be', 'utf-32'])
def test_file_scores_as_its_content_in_any_encoding(tmp_path, encoding):
    ground_truth, results = generate_random_dataset(0)
    ground_truth['categories'][0]['name'] = 'Läsion 息肉'
    for content in results, build_detections_json(ground_truth, results, threshold=0.6):
        assert_file_scores_as_content(tmp_path / 'd.json', ground_truth, content, encoding)


@pytest.mark.parametrize(
    ('image_fields', 'result_fields'),
    [
        ({}, {'area': math.nan}),
        ({'id': 2**70}, {'image_id': 2**70}),
        ({'file_name': 'undecodable \udce9.mp4'}, {}),
    ],
    ids=['nan', 'large-id', 'surrogate'],
)
def test_json_extensions_of_python_are_accepted(tmp_path, image_fields, result_fields):
    ground_truth, results = build_dataset('HmF')
    ground_truth['images'][-1].update(image_fields)
    results[-1].update(result_fields)
    for content in results, build_detections_json(ground_truth, results):
        assert_file_scores_as_content(tmp_path / 'd.json', ground_truth, content)


@pytest.mark.parametrize(
    ('data', 'message'),
    [
        (b'', 'not valid JSON'),
        (b'[{"bbox": [1, 2', 'not valid JSON.* column 16'),
        (b'{"images": [], "annotations": []', 'not valid JSON.* column 33'),
        (b'{"images": [] "x": 1}', 'not valid JSON.* column 15'),
        (b'[] []', 'not valid JSON'),
        (b'{1: 2}', 'not valid JSON'),
        (b'["\xff"]', 'not valid JSON'),
        pytest.param(b'[' * 200_000, 'not valid JSON', id='deep-nesting'),
        (b'7', 'not a COCO file'),
        (b'{"images": [], "annotations": {}}', 'it has no list "annotations"'),
        (b'[{"bbox": [1, 2, 3, 4], "score": NaN}]', 'every box needs a "score"'),
    ],
)
def test_invalid_file_is_named_in_error(tmp_path, data, message):
    (tmp_path / 'd.json').write_bytes(data)
    with pytest.raises(MMPolypError, match=f'd.json: {message}'):
        load_detections(tmp_path / 'd.json')


@pytest.mark.parametrize('template', ['%s', '{"annotations": %s, "images": []}'])
def test_peak_memory_is_under_100_bytes_per_box(tmp_path, template):
    box = {'image_id': 1, 'category_id': 1, 'bbox': [10.25, 20.5, 30.75, 40.5], 'score': 0.123456}
    peak_bytes = []
    for box_count in 4000, 8000:
        (tmp_path / 'd.json').write_text(template % json.dumps([box] * box_count))
        tracemalloc.start()
        load_detections(tmp_path / 'd.json')
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peak_bytes[1] - peak_bytes[0]) / 4000 < 100
