"""PPG with real detectors: feature extraction, and training with PPGHook."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from mmengine.runner import Runner
from pycocotools.coco import COCO

from helpers.batch_recorder import BatchRecorder
from helpers.stock_detectors import build_stock_config
from helpers.training import (
    build_tiny_config,
    get_logged_values,
    load_weights_only,
    read_training_log,
    run_training,
)
from mmpolyp.analysis.gradcam import GradCAM
from mmpolyp.checkpoints.reader import read_checkpoint
from mmpolyp.data.io.images import read_image
from mmpolyp.plugin.compat.timm_normalisation import IMAGENET_NORMALISATION
from mmpolyp.plugin.ppg.features import ClassifierFeatureExtractor, FeatureExtractor
from mmpolyp.plugin.ppg.pipelines import STRONG_WARP, get_train_pipeline
from mmpolyp.structures.coco import load_coco, save_coco
from mmpolyp.training import configs
from mmpolyp.utils.errors import MMPolypError

CLASSIFIERS = dict(
    faster_rcnn_r50='roi_head.bbox_head.fc_cls',
    centernet_r50='bbox_head.heatmap_head.2',
    realtime_n='bbox_head.rtm_cls',
)
DETECTORS = list(CLASSIFIERS)
KEEP_ALL = dict(score_thr=0, similarity_thr=-1, extensions=dict(doubt_thr=1))


def build_ppg_config(name, ann_file, work_dir, worker_count=0, **hook_kwargs):
    hook = dict(type='PPGHook', unlabelled=str(ann_file.parent), rounds=2, **hook_kwargs)
    cfg = build_tiny_config(name, ann_file, work_dir, {'default_hooks.ppg': hook})
    cfg.train_dataloader.num_workers = worker_count
    cfg.model.test_cfg.get('rcnn', cfg.model.test_cfg).update(score_thr=0, max_per_img=2, topk=2)
    return cfg


def train_and_record_batches(cfg):
    runner, recorder = Runner.from_cfg(cfg), BatchRecorder()
    runner.register_hook(recorder)
    runner.train()
    return runner, recorder.batches


def test_default_features_are_neck_outputs_at_box_centre(labelled, tmp_path):
    model = Runner.from_cfg(build_tiny_config('realtime_n', labelled, tmp_path)).model.cpu().eval()
    extractor = FeatureExtractor(model)
    feature_maps = model.extract_feat(torch.randn(2, 3, 64, 128))
    box = torch.tensor([[60.0, 10, 80, 30]])
    centre = torch.tensor([70 / 128, 20 / 64]).view(1, 1, 1, 2) * 2 - 1
    expected = [
        F.grid_sample(level[1:], centre, padding_mode='border', align_corners=False).flatten()
        for level in feature_maps
    ]
    torch.testing.assert_close(extractor([box[:0], box]), torch.cat(expected)[None])


@pytest.mark.parametrize('name', DETECTORS)
def test_classifier_features_reproduce_classifier_output(labelled, tmp_path, name):
    model = Runner.from_cfg(build_tiny_config(name, labelled, tmp_path)).model.cpu().eval()
    extractor = ClassifierFeatureExtractor(model, CLASSIFIERS[name])
    feature_maps = model.extract_feat(torch.randn(2, 3, 64, 96))
    box = torch.tensor([[60.0, 10, 80, 30]])
    batch_boxes = [box[:0], box]
    if name == 'faster_rcnn_r50':
        rois = F.pad(box, (1, 0), value=1)
        expected = model.roi_head._bbox_forward(feature_maps, rois)['cls_score'][0]
        actual = model.roi_head.bbox_head.fc_cls(extractor(batch_boxes))[0]
    else:
        levels = model.bbox_head(feature_maps)[0]
        centre_scores = [
            level[1, :, 20 * level.shape[2] // 64, 70 * level.shape[3] // 96] for level in levels
        ]
        best_level = int(torch.stack(centre_scores).amax(1).argmax())
        expected = centre_scores[best_level]
        features = extractor(batch_boxes)[..., None, None]
        if name == 'centernet_r50':
            actual = model.bbox_head.heatmap_head[2](features).sigmoid().flatten()
        else:
            actual = model.bbox_head.rtm_cls[best_level](features).flatten()
    torch.testing.assert_close(actual, expected)
    with pytest.raises(MMPolypError, match="classifier='bbox_head.missing' is not in"):
        ClassifierFeatureExtractor(model, 'bbox_head.missing')


@pytest.mark.parametrize('name', DETECTORS)
def test_each_round_updates_batches_and_writes_label_file(labelled, tmp_path, name):
    hook_kwargs = KEEP_ALL | dict(extensions=dict(doubt_thr=1, images_per_round=3), ratio=0.5)
    if name != 'realtime_n':
        hook_kwargs['classifier'] = CLASSIFIERS[name]
    cfg = build_ppg_config(name, labelled, tmp_path, worker_count=1, **hook_kwargs)
    runner, batches = train_and_record_batches(cfg)
    assert [len(batch) for batch in batches] == [4, 6, 6]
    for round_number in (1, 2):
        path = tmp_path / f'pseudo_labels/round_{round_number}.json'
        coco = COCO(path)
        image_paths = {(path.parent / image['file_name']).resolve() for image in coco.imgs.values()}
        pseudo_samples = batches[round_number][4:]
        assert {Path(sample.img_path).resolve() for sample in pseudo_samples} <= image_paths
        assert len(image_paths) == 3 and coco.anns
    assert 'round 2 of 2' in read_training_log(runner) and 'ulcer: ' in read_training_log(runner)
    assert get_logged_values(runner, 'loss_cluster').max() > 0
    checkpoint = load_weights_only(tmp_path / 'epoch_1.pth')
    assert checkpoint['ppg']['memory']['seen'][:2].min() >= 4
    model_without_ppg = Runner.from_cfg(
        build_tiny_config(name, labelled, tmp_path / 'without_ppg')
    ).model
    model_without_ppg.load_state_dict(checkpoint['state_dict'], strict=True)


@pytest.mark.parametrize(('name', 'box_count'), [('faster_rcnn_r50', 0), ('realtime_n', 1)])
def test_training_handles_negative_batches_empty_classes_and_empty_rounds(
    labelled, tmp_path, name, box_count
):
    coco = json.loads(labelled.read_text())
    coco['annotations'] = coco['annotations'][:box_count]
    coco['categories'] = coco['categories'][: 1 + box_count]
    ann_file = labelled.with_name(f'sparse{box_count}.json')
    ann_file.write_text(json.dumps(coco))
    runner = run_training(build_ppg_config(name, ann_file, tmp_path, score_thr=1))
    assert 'Training on 0 frames' in read_training_log(runner)
    assert (
        np.isfinite(get_logged_values(runner, 'loss')).all()
        and len(get_logged_values(runner, 'loss_cluster')) == 2
    )


def test_top_up_fills_batches_without_pseudo_labels(labelled, tmp_path):
    cfg = build_ppg_config(
        'realtime_n', labelled, tmp_path, warmup=0, score_thr=1, extensions=dict(top_up=True)
    )
    runner, batches = train_and_record_batches(cfg)
    assert 'Training on 0 frames' in read_training_log(runner)
    assert [len(batch) for batch in batches] == [8, 8, 8]
    assert any(len(sample.gt_instances) for batch in batches for sample in batch[4:])
    assert not any(sample.get('pseudo') for batch in batches for sample in batch)


@pytest.fixture(scope='module')
def segmented(labelled):
    """The positive images of ``labelled``, with a triangle as the mask of each box."""
    coco = load_coco(labelled)
    for box in coco['annotations']:
        x, y, width, height = box['bbox']
        box.update(segmentation=[[x, y, x + width, y, x, y + height]], area=width * height)
    image_ids = {box['image_id'] for box in coco['annotations']}
    coco['images'] = [image for image in coco['images'] if image['id'] in image_ids]
    save_coco(path := labelled.with_name('segmented.json'), coco)
    return path


def add_ppg_hook(cfg, pool, **hook_kwargs):
    hook = dict(type='PPGHook', unlabelled=str(pool), rounds=1, **hook_kwargs)
    cfg.custom_hooks = [*cfg.get('custom_hooks', ()), hook]
    return cfg


@pytest.mark.parametrize('name', ['cascade_mask_rcnn', 'yolox', 'dino'])
def test_stock_detector_trains_on_pseudo_labels_and_has_gradcam(segmented, tmp_path, name):
    extensions = dict(doubt_thr=1, images_per_round=2, flips=False)
    cfg = build_stock_config(name, segmented, tmp_path)
    add_ppg_hook(cfg, segmented, withheld=str(segmented), **KEEP_ALL | {'extensions': extensions})
    runner, batches = train_and_record_batches(cfg)
    assert [len(batch) for batch in batches] == [2, 4]
    assert get_logged_values(runner, 'loss_cluster').max() > 0
    assert 'Against the withheld boxes at IoU 0.5: precision 0.' in read_training_log(runner)
    annotations = COCO(tmp_path / 'pseudo_labels/round_1.json').anns.values()
    assert {'segmentation' in annotation for annotation in annotations} == {'mask' in name}
    image = read_image(min(segmented.parent.rglob('*.jpg')))
    gradcam = GradCAM(read_checkpoint(tmp_path / 'epoch_1.pth'))
    heatmap, detections = gradcam.compute_heatmap(image)
    assert heatmap.shape == image.shape[:2] and heatmap.any() and len(detections) == 1


def test_stock_config_with_other_normalisation_is_rejected(labelled, tmp_path):
    cfg = add_ppg_hook(build_stock_config('fcos', labelled, tmp_path), labelled)
    weights = MODELS.build({**cfg.model.backbone, '_scope_': 'mmdet'}).state_dict()
    path = tmp_path / 'backbone.pth'
    torch.save({'state_dict': weights, 'meta': {'pixels': IMAGENET_NORMALISATION}}, path)
    cfg.model.backbone.init_cfg = dict(type='Pretrained', checkpoint=str(path))
    with pytest.raises(MMPolypError, match='pre-trained on pixels normalised as'):
        run_training(cfg)


def test_dry_run_rejects_pipeline_before_first_step(labelled, tmp_path):
    pipeline = [dict(type='LoadFrame'), dict(type='LoadAnnotations', with_mask=True)]
    cfg = build_ppg_config(
        'realtime_n', labelled, tmp_path, extensions=dict(train_pipeline=pipeline)
    )
    runner = Runner.from_cfg(cfg)
    with pytest.raises(MMPolypError, match="training pipeline on pseudo-labels raised.*'mask'"):
        runner.train()
    assert runner.iter == 0


def test_warmup_equals_training_without_ppg(labelled, tmp_path):
    with_ppg = build_ppg_config('realtime_n', labelled, tmp_path / 'ppg', warmup=0.9)
    without_ppg = build_tiny_config('realtime_n', labelled, tmp_path / 'plain')
    without_ppg.train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=1)
    actual, expected = (run_training(cfg).model.state_dict() for cfg in (with_ppg, without_ppg))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_strong_pipeline_merges_into_mosaic():
    pipeline = get_train_pipeline(cfg := configs.load_config('realtime_t'), strong=True)
    assert [item['type'] for item in pipeline] == [item['type'] for item in cfg.train_pipeline]
    assert pipeline[2]['zoom'] == STRONG_WARP['zoom'] != cfg.train_pipeline[2]['zoom']
