"""Training and testing of every bundled config with mmengine's Runner."""

import json
import shutil

import numpy as np
import pytest
import torch
from mmengine.registry import MODELS, DefaultScope
from mmengine.runner import Runner
from mmengine.structures import InstanceData

from helpers.training import (
    ROOT,
    build_tiny_config,
    get_logged_values,
    load_weights_only,
    run_training,
)
from mmpolyp.cli import main
from mmpolyp.plugin.engine.precision import has_bf16
from mmpolyp.training import configs, runner
from mmpolyp.utils.errors import MMPolypError

CONFIG_PATHS = [*(ROOT / 'configs').glob('[!_]*.py'), *(ROOT / 'configs/baselines').glob('*.py')]
CONFIG_NAMES = sorted(
    str(path.relative_to(ROOT / 'configs').with_suffix('')) for path in CONFIG_PATHS
)
PRETRAINING_CONFIGS = [
    'fpsiam_r50',
    'hsl_r50',
    *(name for name in CONFIG_NAMES if name.startswith('baselines')),
]
DETECTOR_CONFIGS = ['faster_rcnn_r50', 'retinanet_r50', 'centernet_r50', 'realtime_n', 'realtime_t']


@pytest.mark.parametrize('name', CONFIG_NAMES)
def test_config_builds_with_compatible_backbone_and_neck(name):
    cfg = configs.load_config(name)
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        model = MODELS.build({**cfg.model, '_scope_': cfg.default_scope}).eval()
    size = 56 if 'dinov2' in name else 64  # a multiple of the patch size
    features = model.backbone(torch.zeros(2, 3, size, size))
    outputs = model.neck([features] if 'swav' in name else features)
    assert all(len(output) == 2 for output in ([outputs] if 'swav' in name else outputs))
    assert model.data_preprocessor.mean.flatten().tolist() == pytest.approx(
        [123.675, 116.28, 103.53]
    )
    assert model.data_preprocessor._channel_conversion


@pytest.mark.parametrize('name', PRETRAINING_CONFIGS + DETECTOR_CONFIGS)
def test_trains_in_bf16_with_fp32_losses(labelled, tmp_path, name):
    options = {'train_dataloader.sampler': dict(type='VideoBalancedSampler', epoch_size=8)}
    options |= {'optim_wrapper.precision': 'bf16', 'default_hooks.checkpoint': None}
    if name in ('baselines/mocov2_r50', 'baselines/densecl_r50'):
        options['model.queue_len'] = 8
    cfg = build_tiny_config(name, labelled, tmp_path, options)
    cfg.train_dataloader.sampler.pop('shuffle', None)
    runner, outputs = Runner.from_cfg(cfg), {}
    stem = runner.model.backbone.layer1[0].conv1
    stem.register_forward_hook(lambda _, inputs, output: outputs.update(features=output))
    runner.model.register_forward_hook(lambda _, inputs, output: outputs.update(losses=output))
    runner.train()
    assert outputs['features'].dtype == torch.bfloat16
    assert outputs['features'].is_contiguous(memory_format=torch.channels_last)
    terms = [
        term
        for value in outputs['losses'].values()
        for term in (value if isinstance(value, list) else [value])
    ]
    assert {term.dtype for term in terms} == {torch.float32}
    assert (
        len(get_logged_values(runner, 'loss')) == 2
        and np.isfinite(get_logged_values(runner, 'loss')).all()
    )


def test_has_bf16_depends_on_cpu_features(monkeypatch):
    for is_supported in (True, False):
        for name in ('_is_avx512_bf16_supported', '_is_amx_tile_supported'):
            monkeypatch.setattr(
                torch.cpu, name, lambda is_supported=is_supported: is_supported, raising=False
            )
        assert has_bf16.__wrapped__(torch.device('cpu')) == is_supported


@pytest.mark.parametrize('name', DETECTOR_CONFIGS)
def test_detector_infers_classes_and_evaluates(labelled, tmp_path, name):
    run_training(build_tiny_config(name, labelled, tmp_path))
    checkpoint = tmp_path / 'epoch_1.pth'
    assert load_weights_only(checkpoint)['meta']['dataset_meta']['classes'] == ('polyp', 'ulcer')
    options = {'load_from': str(checkpoint), 'train_dataloader.dataset.ann_file': 'elsewhere.json'}
    threshold_key = 'rcnn.score_thr' if name == 'faster_rcnn_r50' else 'score_thr'
    options[f'model.test_cfg.{threshold_key}'] = 0
    outfile = {'test_evaluator.outfile': str(tmp_path / 'detections.json')}
    assert (
        runner.run_testing(build_tiny_config(name, labelled, tmp_path, options | outfile))[
            'lesion/AP'
        ]
        < 0.5
    )
    # With the model's top detections as the ground truth, AP must be 1.
    ground_truth = json.loads((tmp_path / 'detections.json').read_text())
    boxes = sorted(ground_truth['annotations'], key=lambda box: -box['score'])
    del ground_truth['threshold']
    top_boxes = [box for box in boxes if min(box['bbox'][2:]) > 0][:5]
    ground_truth['annotations'] = [{**box, 'score': 1} for box in top_boxes]
    (tmp_path / 'top_detections.json').write_text(json.dumps(ground_truth))
    metrics = runner.run_testing(
        build_tiny_config(name, tmp_path / 'top_detections.json', tmp_path, options)
    )
    assert metrics['lesion/AP'] == pytest.approx(1)
    renamed = json.loads(labelled.read_text().replace('ulcer', 'cancer'))
    (tmp_path / 'other.json').write_text(json.dumps(renamed))
    with pytest.raises(MMPolypError, match='other.json has the classes'):
        runner.run_testing(build_tiny_config(name, tmp_path / 'other.json', tmp_path, options))


def test_1x_schedule_scales_with_max_epochs(labelled, tmp_path):
    options = {'train_cfg.max_epochs': 4, 'default_hooks.checkpoint': None}
    learning_rates = get_logged_values(
        run_training(build_tiny_config('centernet_r50', labelled, tmp_path, options)), 'lr'
    )
    assert learning_rates == pytest.approx(
        0.001 * np.array([1 / 1.2] + [1] * 7 + [0.1] * 3 + [0.01])
    )


@pytest.mark.parametrize('box_counts', [(2, 0, 5), (0, 0, 0)])
def test_batched_head_loss_matches_mmdet(box_counts):
    from mmdet.models.dense_heads import RTMDetSepBNHead  # only after the plugin

    torch.manual_seed(0)
    cfg = configs.load_config('realtime_n', {'model.bbox_head.num_classes': 3}).model
    head = MODELS.build({**cfg.bbox_head, 'train_cfg': cfg.train_cfg, '_scope_': 'mmdet'})
    scores = [torch.randn(3, 3, n, n) for n in (16, 8, 4, 2)]
    boxes = [torch.rand(3, 4, n, n) * 30 for n in (16, 8, 4, 2)]
    gt_instances = []
    for count in box_counts:
        corners = torch.rand(count, 2) * 60
        bboxes = torch.cat([corners, corners + 10 + torch.rand(count, 2) * 50], 1)
        gt_instances.append(InstanceData(bboxes=bboxes, labels=torch.randint(3, (count,))))
    metas = [dict(img_shape=(128, 128), pad_shape=(128, 128))] * 3
    expected = RTMDetSepBNHead.loss_by_feat(head, scores, boxes, gt_instances, metas)
    expected = {name: sum(levels) for name, levels in expected.items()}
    torch.testing.assert_close(head.loss_by_feat(scores, boxes, gt_instances, metas), expected)


@pytest.mark.parametrize(
    ('option', 'message'),
    [
        ('train_dataloader.batch_size=64', '12 images are fewer than one batch of 64'),
        ('train_dataloader.dataset.data_root=nowhere', 'nowhere: no such'),
        (
            'train_dataloader.dataset.data_root=absent/train.json',
            'mmpolyp import LABELS --out absent$',
        ),
        ('default_hooks.ppg.type=PublishedPPGHook', 'PublishedPPGHook needs unlabelled'),
        (f'labelled={__file__}', 'pass the directory that contains train.json'),
        ('model.data_preprocessor.std=0,0,0', 'the loss is not finite at step 1'),
        ('no_equals_sign', 'KEY=VALUE'),
    ],
)
def test_invalid_option_exits_with_cause(labelled, tmp_path, option, message):
    build_tiny_config('fpsiam_r50', labelled, tmp_path / 'work').dump(tmp_path / 'tiny.py')
    with pytest.raises(SystemExit, match=message):
        main(['train', str(tmp_path / 'tiny.py'), '--amp', '--cfg-options', option])
    assert not list(tmp_path.rglob('*.pth'))


def test_train_does_not_overwrite_previous_run(labelled, tmp_path):
    runner.run_training(build_tiny_config('fpsiam_r50', labelled, tmp_path))
    with pytest.raises(MMPolypError, match='contains a previous run'):
        runner.run_training(build_tiny_config('fpsiam_r50', labelled, tmp_path))


@pytest.mark.skipif(torch.cuda.is_available(), reason='CUDA kernels are not deterministic')
@pytest.mark.parametrize(
    ('name', 'worker_count'), [('fpsiam_r50', 0), ('hsl_r50', 1), ('realtime_n', 0)]
)
def test_resumed_run_matches_uninterrupted_run(labelled, tmp_path, name, worker_count):
    options = {'train_cfg.max_epochs': 2, 'train_dataloader.num_workers': worker_count}
    if name == 'realtime_n':
        thresholds = dict(score_thr=0, similarity_thr=-1, extensions=dict(doubt_thr=1))
        ppg = dict(type='PPGHook', unlabelled=str(labelled), warmup=0.2, rounds=2, **thresholds)
        options |= {'default_hooks.ppg': ppg, 'model.test_cfg': dict(score_thr=0, max_per_img=2)}
    run_training(build_tiny_config(name, labelled, tmp_path / 'uninterrupted', options))
    options |= {'resume': True, 'load_from': str(tmp_path / 'uninterrupted/epoch_1.pth')}
    run_training(build_tiny_config(name, labelled, tmp_path / 'resumed', options))
    uninterrupted, resumed = (
        load_weights_only(tmp_path / run_name / 'epoch_2.pth')
        for run_name in ('uninterrupted', 'resumed')
    )
    torch.testing.assert_close(uninterrupted['state_dict'], resumed['state_dict'], rtol=0, atol=0)
    if name == 'realtime_n':
        assert uninterrupted['ppg']['records'] == resumed['ppg']['records'] != []
        torch.testing.assert_close(
            uninterrupted['ppg']['memory'], resumed['ppg']['memory'], rtol=0, atol=0
        )


def test_ppg_resumes_with_moved_pool(labelled, tmp_path):
    def train_with_pool(pool, run_name, **options):
        thresholds = dict(score_thr=0, similarity_thr=None, extensions=dict(doubt_thr=1))
        ppg = dict(type='PPGHook', unlabelled=str(pool), warmup=0, rounds=1, **thresholds)
        options |= {'default_hooks.ppg': ppg, 'model.test_cfg': dict(score_thr=0, max_per_img=2)}
        options |= {'train_cfg.max_epochs': 2}
        run_training(build_tiny_config('realtime_n', labelled, tmp_path / run_name, options))
        return load_weights_only(tmp_path / run_name / 'epoch_2.pth')['ppg']['records']

    pool = shutil.copytree(labelled.parent, tmp_path / 'pool')
    before = train_with_pool(pool / labelled.name, 'uninterrupted')
    moved = pool.rename(tmp_path / 'moved')
    checkpoint = str(tmp_path / 'uninterrupted/epoch_1.pth')
    after = train_with_pool(moved / labelled.name, 'resumed', resume=True, load_from=checkpoint)
    assert len(after) == len(before) > 0
    assert all(record['img_path'].startswith(str(moved)) for record in after)


def test_alpha_iou_loss_matches_formula():
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 10]])
    targets = torch.tensor([[0.0, 0, 10, 8], [20, 0, 30, 10]])  # IoU 0.8; disjoint, with GIoU -1/3
    loss = MODELS.build(dict(type='AlphaIoULoss', loss_weight=2))
    expected = [0.2 + (1 - 0.8**3), 4 / 3 + 1]
    assert loss(boxes, targets, reduction_override='none').tolist() == pytest.approx(expected)
    first_only = torch.tensor([[1.0] * 4, [0] * 4])
    assert loss(boxes, targets, first_only, avg_factor=4) == pytest.approx(expected[0] / 4)


@pytest.mark.parametrize(
    ('config', 'message'),
    [
        ('hsl_r50', 'data/unlabelled: .* mmpolyp frames RECORDINGS --out data/unlabelled'),
        ('realtime_n', 'data/labelled/train.json: .* mmpolyp import LABELS --out data/labelled'),
    ],
)
def test_missing_data_is_reported_before_any_output(tmp_path, monkeypatch, capsys, config, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(['train', config])
    assert not capsys.readouterr().out and not list(tmp_path.iterdir())
