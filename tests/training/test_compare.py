import shutil

import pytest
import torch
from mmengine.registry import MODELS
from torch.nn.modules.batchnorm import _BatchNorm

from helpers.training import build_tiny_config, load_weights_only
from mmpolyp import import_labels, write_clips
from mmpolyp.cli import main
from mmpolyp.evaluation.comparison import writer
from mmpolyp.plugin.compat.config_files import get_config_directory
from mmpolyp.structures.coco_sets import (
    load_coco_with_absolute_paths,
    save_coco_with_relative_paths,
    select_coco_subset,
)
from mmpolyp.structures.diagnostics import format_diagnostics
from mmpolyp.training import speed
from mmpolyp.training.compare.folds import Fold, prepare_folds
from mmpolyp.training.compare.grid import build_row_configs, read_grid_rows
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import read_json


@pytest.fixture(scope='module')
def imported(tmp_path_factory):
    directory = tmp_path_factory.mktemp('imported')
    write_clips(directory / 'clips', 6, 60, (96, 80), jpeg=True, every=10)
    import_labels(directory / 'clips', directory / 'labels')
    return directory / 'labels'


def test_folds_partition_images_by_video(imported, tmp_path):
    def list_videos(path):
        return [image['file_name'].split('/')[-2] for image in read_json(path)['images']]

    folds, _ = prepare_folds(imported, None, tmp_path, 3, [0.5], 'test')
    assert sum(len(list_videos(fold.test_path)) for fold in folds) == 36
    for fold in folds:
        paths = fold.train_path, fold.pool_path, fold.test_path
        videos = [set(list_videos(path)) for path in paths]
        assert all(videos) and sum(map(len, videos)) == len(set.union(*videos)) == 6
        assert not read_json(fold.pool_path)['annotations']


def test_validation_folds_exclude_test_images(imported, tmp_path):
    def list_images(path):
        return {image['file_name'] for image in load_coco_with_absolute_paths(path)['images']}

    test_images = list_images(imported / 'test.json')
    for fold in prepare_folds(imported, None, tmp_path, 2, [1], 'val')[0]:
        assert not test_images & (list_images(fold.train_path) | list_images(fold.test_path))


def test_held_out_patient_is_excluded_from_train_and_pool(imported, tmp_path):
    for split, patient in [('train', 'P01'), ('val', 'P02'), ('test', 'p1')]:
        coco = load_coco_with_absolute_paths(imported / f'{split}.json')
        coco['images'][0]['patient'] = patient
        save_coco_with_relative_paths(tmp_path / f'{split}.json', coco)
    for seed, name in enumerate(['patient_2', 'patient_3'], 5):
        write_clips(tmp_path / 'pool' / name, 1, 3, (96, 80), seed, jpeg=True)
    [fold], diagnostics = prepare_folds(
        tmp_path, tmp_path / 'pool', tmp_path / 'out', 1, [1], 'test'
    )
    before, after = (
        read_json(path)['images'] for path in (imported / 'train.json', fold.train_path)
    )
    assert len(after) == len(before) - 6
    assert 'in two splits (6)' in ' '.join(format_diagnostics(diagnostics))
    assert {image['patient'] for image in read_json(fold.pool_path)['images']} == {'patient_3'}


@pytest.mark.parametrize(
    'grid', sorted(path.stem for path in get_config_directory().glob('grids/*.py'))
)
def test_shipped_grid_rows_build_distinct_configs(grid, tmp_path):
    fold = Fold(0, 1, tmp_path, {'test': tmp_path}, tmp_path, '')
    rows = read_grid_rows(f'grids/{grid}', (), {})
    distinct_configs = {repr(build_row_configs(row, fold, 0)) for row in rows.values()}
    assert len(distinct_configs) == len(rows) > (1 if grid == 'small_detectors' else 2)


def test_compare_reuses_pretraining_and_moved_results(
    imported, tmp_path, capsys, set_gpu_count, monkeypatch
):
    def list_checkpoints(directory):
        paths = directory.rglob('*.pth')
        return {path.relative_to(directory): path.stat().st_mtime_ns for path in paths}

    def read_run_metrics():
        return [run['metrics'] for run in read_json(directory / 'comparison.json')['runs']]

    monkeypatch.setattr(speed, 'MAX_TIMED_CALLS', 1)
    monkeypatch.setattr(writer, 'FIGURE_PLOTTERS', {})
    for name in ('centernet_r50', 'hsl_r50'):
        build_tiny_config(name, imported / 'train.json', tmp_path).dump(tmp_path / f'{name}.py')
    hsl = dict(pretrain=str(tmp_path / 'hsl_r50.py'))
    rows = dict(alone={}, hsl=hsl, both=dict(ppg=dict(rounds=1), **hsl))
    defaults = dict(detector=str(tmp_path / 'centernet_r50.py'))
    (tmp_path / 'grid.py').write_text(f'defaults = {defaults}\nrows = {rows}')
    directory = tmp_path / 'out'
    command = ['compare', str(tmp_path / 'grid.py'), '--seeds=1', '--fraction=0.5']
    path_options = [f'--labelled={imported}', f'--out={directory}']
    main([*command, *path_options])
    table = capsys.readouterr().out
    assert 'minus alone' in table and len(list(directory.glob('pretraining/*/backbone.pth'))) == 1
    assert [run['row'] for run in read_json(directory / 'comparison.json')['runs']] == list(rows)
    run_metrics, summary = (
        read_run_metrics(),
        read_json(directory / 'comparison.json')['summary'][0],
    )
    [checkpoint] = directory.glob('runs/alone/*/epoch_1.pth')
    weights = load_weights_only(checkpoint)['state_dict']
    parameters = [value for key, value in weights.items() if key.endswith(('weight', 'bias'))]
    assert summary['parameters'] == sum(map(torch.numel, parameters))
    assert summary['frames_per_second'] > 0

    other_settings = ['--rows=alone', '--cfg-options', 'optim_wrapper.optimizer.lr=0.001']
    main([*command, *path_options, *other_settings])
    checkpoints = list_checkpoints(directory)
    set_gpu_count(4)
    moved = shutil.copytree(imported.parent, tmp_path / 'moved', copy_function=shutil.copy)
    directory = directory.rename(moved / 'out')
    new_options = [f'--test={moved / "labels/val.json"}', '--metrics', 'AP50', 'recall']
    main([*command, f'--labelled={moved / "labels"}', f'--out={directory}', *new_options])
    assert list_checkpoints(directory) == checkpoints
    assert read_run_metrics()[::2] == run_metrics and len(read_run_metrics()) == 6
    assert 'AP50 minus alone' in capsys.readouterr().out


@pytest.mark.parametrize(
    ('options', 'expected_error'),
    [
        (['--metrics', 'mAP'], r"unknown metrics \['mAP'\]; use AP, "),
        (['--threshold=30'], 'threshold is 30.0'),
        (['--fraction', '0.5', '50'], r'fraction \(0.5, 50.0\)'),
        ([], 'need unlabelled images'),
        (['--test={labelled}'], 'always evaluated'),
        (['--test={labelled}/train.json'], 'every training image'),
    ],
)
def test_invalid_option_is_rejected_before_training(imported, tmp_path, options, expected_error):
    command = ['compare', 'grids/small_ppg', f'--labelled={imported}', f'--out={tmp_path}']
    with pytest.raises(SystemExit, match=expected_error):
        main([*command, *(option.format(labelled=imported) for option in options)])
    assert not (tmp_path / 'runs').exists()


def test_external_test_set_is_excluded_from_train_and_pool(imported, tmp_path):
    def list_images(path):
        return {image['file_name'] for image in load_coco_with_absolute_paths(path)['images']}

    train_set = load_coco_with_absolute_paths(imported / 'train.json')
    external = select_coco_subset(train_set, train_set['images'][:1])
    path = save_coco_with_relative_paths(tmp_path / 'other/test.json', external)
    pool = imported / 'train.json'
    [fold], _ = prepare_folds(imported, pool, tmp_path / 'out', 1, [1], 'test', [path.parent])
    assert list(fold.test_paths) == ['test', 'other/test']
    assert list_images(fold.test_paths['other/test']) == list_images(path)
    for remaining in map(list_images, (fold.train_path, fold.pool_path)):
        assert not remaining & list_images(path) and len(remaining) == len(train_set['images']) - 6


@pytest.mark.parametrize(
    'detector', ['realtime_n', 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py']
)
def test_random_row_has_nothing_frozen(detector, tmp_path):
    if '::' in detector:
        (tmp_path / 'stock.py').write_text(f'_base_ = {detector!r}')
        detector = tmp_path / 'stock.py'
    fold = Fold(0, 1, tmp_path, {'test': tmp_path}, None, '')
    cfg, _ = build_row_configs({'detector': detector, 'imagenet': False}, fold, 0)
    backbone = MODELS.build({**cfg['model']['backbone'], '_scope_': 'mmdet'})
    backbone.train()
    assert all(parameter.requires_grad for parameter in backbone.parameters())
    assert all(module.training for module in backbone.modules() if isinstance(module, _BatchNorm))


def test_unknown_row_is_named_in_error():
    with pytest.raises(MMPolypError, match=r"unknown rows \['fpsaim'\]"):
        read_grid_rows('grids/fpsiam_methods', ['fpsaim'], {})
