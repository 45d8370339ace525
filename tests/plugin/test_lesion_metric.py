import pytest
import torch
from mmengine.evaluator import Evaluator
from mmengine.structures import BaseDataElement, InstanceData

import mmpolyp.plugin  # noqa: F401
from helpers.scored_sets import generate_random_dataset, run_cocoeval
from mmpolyp.evaluation.metrics import measure
from mmpolyp.structures.coco import load_coco, save_coco
from mmpolyp.utils.errors import MMPolypError


def make_sample(image_id, results, category_ids=(7, 9, 11)):
    detections = [box for box in results if box['image_id'] == image_id]
    boxes = torch.tensor([box['bbox'] for box in detections], dtype=torch.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    instances = InstanceData(
        bboxes=boxes,
        scores=torch.tensor([box['score'] for box in detections]),
        labels=torch.tensor([category_ids.index(box['category_id']) for box in detections]),
    )
    return BaseDataElement(metainfo={'img_id': image_id}, pred_instances=instances)


def evaluate_metric(directory, ground_truth, results, image_ids, **options):
    save_coco(directory / 'val.json', ground_truth)
    evaluator = Evaluator({'type': 'LesionMetric', **options})
    evaluator.dataset_meta = {'ann_file': str(directory / 'val.json')}
    evaluator.process([make_sample(image_id, results) for image_id in image_ids])
    return evaluator.evaluate(len(image_ids))


def test_metric_matches_pycocotools_and_deduplicates_images(tmp_path):
    ground_truth, results = generate_random_dataset(0, frame_count=15)
    image_ids = [image['id'] for image in ground_truth['images']]
    outfile = tmp_path / 'out/detections.json'
    logged = evaluate_metric(
        tmp_path,
        ground_truth,
        results,
        image_ids[:9] + image_ids,
        outfile=str(outfile),
        threshold=0.6,
    )
    assert logged['lesion/AP'] == pytest.approx(run_cocoeval(ground_truth, results).stats[0])

    detections = load_coco(outfile)
    assert detections['images'][0]['file_name'] == '../v0_0.jpg'
    recomputed = measure(
        ground_truth, detections, truth_file=tmp_path / 'val.json', detections_file=outfile
    )
    assert 'lesion/false_alarms_per_minute' in logged
    assert logged == {key: recomputed.metrics[key.removeprefix('lesion/')] for key in logged}


def test_labels_follow_selected_classes_in_their_order(tmp_path):
    ground_truth, results = generate_random_dataset(0, frame_count=15)
    save_coco(tmp_path / 'val.json', ground_truth)
    for category_ids in [9, 7], [9]:
        selected = [box for box in results if box['category_id'] in category_ids]
        evaluator = Evaluator({'type': 'LesionMetric'})
        evaluator.dataset_meta = {'ann_file': str(tmp_path / 'val.json'), 'cat_ids': category_ids}
        images = ground_truth['images']
        evaluator.process([make_sample(image['id'], selected, category_ids) for image in images])
        categories = [item for item in ground_truth['categories'] if item['id'] in category_ids]
        expected = run_cocoeval({**ground_truth, 'categories': categories}, selected).stats[0]
        assert evaluator.evaluate(len(images))['lesion/AP'] == pytest.approx(expected)


def test_no_detections_give_zero_ap_and_omit_undefined_metrics(tmp_path):
    logged = evaluate_metric(tmp_path, generate_random_dataset(0)[0], [], range(1, 20))
    assert logged['lesion/AP'] == 0 and 'lesion/precision' not in logged


def test_metric_rejects_unknown_images_and_labels(tmp_path):
    ground_truth, results = generate_random_dataset(0)
    with pytest.raises(MMPolypError, match='does not list'):
        evaluate_metric(tmp_path, ground_truth, results, [1, 999])
    with pytest.raises(MMPolypError, match='2 classes.*label 2'):
        evaluate_metric(
            tmp_path, ground_truth, [{**results[0], 'image_id': 1, 'category_id': 11}], [1]
        )
