import pytest

from mmpolyp.cli import main
from mmpolyp.evaluation.breakdown import compute_breakdown
from mmpolyp.evaluation.metrics import compare_ap, measure
from mmpolyp.utils.files import read_json, write_json

BOX, LOOSE_BOX, BACKGROUND_BOX = [10, 10, 40, 40], [10, 10, 40, 62], [70, 70, 20, 20]


def build_ground_truth(image_ids):
    images = [
        dict(id=k, file_name=f'{k}.jpg', width=99, height=99, labelled_in='<b>' if k % 2 else 'a')
        for k in image_ids
    ]
    boxes = [dict(id=k, image_id=k, category_id=7, bbox=BOX) for k in image_ids]
    return dict(images=images, annotations=boxes, categories=[dict(id=7, name='polyp')], videos=[])


def build_results(boxes, image_ids=range(12)):
    return [
        dict(image_id=k, category_id=7, bbox=boxes[k % 3], score=0.9 - k / 50) for k in image_ids
    ]


def test_baseline_gives_paired_differences_per_source(tmp_path, capsys):
    old, new = [LOOSE_BOX, BACKGROUND_BOX, BOX], [BOX, LOOSE_BOX, BOX]
    files = dict(gt=build_ground_truth(range(12)), old=build_results(old), new=build_results(new))
    for name, content in files.items():
        write_json(tmp_path / f'{name}.json', content)
    main(['evaluate', *(f'{tmp_path / name}.json' for name in files), f'--out={tmp_path}'])
    metrics = read_json(tmp_path / 'metrics.json')
    overall, even, _ = metrics['parts']
    expected = compare_ap(*files.values())
    assert metrics['AP'] == expected.after and overall['changes']['AP']['gain'] == expected.gain
    assert overall['changes']['AP']['interval'] == pytest.approx(expected.interval)
    assert overall['changes']['frame_sensitivity']['gain'] == pytest.approx(1 / 3)
    subset_metrics = measure(
        build_ground_truth(range(0, 12, 2)), build_results(old, range(0, 12, 2))
    ).metrics
    assert (even['name'], even['changes']['AP']['before']) == (
        'a',
        pytest.approx(subset_metrics['AP']),
    )
    assert '100%, was 67%: +33.3' in capsys.readouterr().out
    assert '&lt;b&gt;' in (tmp_path / 'report.html').read_text()


def test_source_metrics_are_independent_of_image_order():
    ground_truth = build_ground_truth(range(11, -1, -1))
    summaries = compute_breakdown(
        ground_truth, measure(ground_truth, build_results([BOX] * 3, range(0, 12, 2)))
    )
    assert {summary.name: summary.measures['AP'] for summary in summaries[1:]} == {'a': 1, '<b>': 0}


def test_source_false_alarm_rate_uses_fps_option():
    ground_truth = build_ground_truth(range(120)) | dict(
        annotations=[], videos=[dict(id=0), dict(id=1)]
    )
    for image in ground_truth['images']:
        image.update(video_id=image['id'] % 2, frame_id=image['id'] // 2)
    summaries = compute_breakdown(
        ground_truth, measure(ground_truth, build_results([BOX] * 3, range(0, 20, 2)), fps=10)
    )
    rates = [summary.measures.get('false_alarms_per_minute') for summary in summaries]
    assert rates == pytest.approx([5, 10, 0])


def test_different_baseline_threshold_is_reported(tmp_path):
    ground_truth, boxes = build_ground_truth(range(12)), build_results([BOX] * 3)
    files = dict(
        gt=ground_truth, old=boxes, new=ground_truth | dict(annotations=boxes, threshold=0.8)
    )
    for name, content in files.items():
        write_json(tmp_path / f'{name}.json', content)
    main(['evaluate', *(f'{tmp_path / name}.json' for name in files), f'--out={tmp_path}'])
    assert 'old.json, at a threshold of 0.300' in read_json(tmp_path / 'metrics.json')['notes'][-1]
