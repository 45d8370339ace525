"""Distributed training and testing on two ranks: forked, or as two nodes on loopback."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch

from helpers import rank_state_hook
from helpers.training import (
    ROOT,
    build_tiny_config,
    find_free_port,
    load_weights_only,
    start_process,
    wait_for_success,
)
from mmpolyp.structures.coco import load_coco
from mmpolyp.training import runner

RANK_STATE_HOOK = dict(type=rank_state_hook.RankStateHook.__name__)
# A forked rank does not import torch again, which takes most of the time of a launched one.
requires_fork = pytest.mark.skipif(
    sys.platform != 'linux' or torch.cuda.is_available(), reason='forks, and reads /proc'
)


def launch_two_nodes(cfg, work_dir, script, *arguments):
    cfg.custom_imports.imports.append(rank_state_hook.__name__)
    cfg.dump(work_dir / 'config.py')
    python_path = os.pathsep.join([str(ROOT), str(ROOT / 'tests')])
    env = dict(NNODES='2', PORT=find_free_port(), PYTHONPATH=python_path, OMP_NUM_THREADS='1')
    command = f'tools/{script}', work_dir / 'config.py', *arguments, 1
    return [start_process(*command, NODE_RANK=str(node_rank), **env) for node_rank in (0, 1)]


def train_as_rank(cfg, rank, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE='2')
    os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=port)
    torch.set_num_threads(1)  # OpenMP's worker threads do not survive the fork
    runner.run_training(cfg)
    thread_names = [path.read_text() for path in Path('/proc/self/task').glob('*/comm')]
    assert not [name for name in thread_names if 'gloo' in name]  # they could abort at exit


def train_on_forked_ranks(name, ann_file, work_dir, options):
    options = options | {'launcher': 'pytorch', 'custom_hooks': [RANK_STATE_HOOK]}
    cfg, port = build_tiny_config(name, ann_file, work_dir, options), find_free_port()
    context = multiprocessing.get_context('fork')
    processes = [
        context.Process(target=train_as_rank, args=(cfg, rank, port), daemon=True)
        for rank in (0, 1)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0, 0]


def load_rank_state(work_dir):
    """Return the state that ``RankStateHook`` saved, and assert that both ranks saved the same."""
    states = [load_weights_only(work_dir / f'rank{rank}.pth') for rank in (0, 1)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    return states[0]


@requires_fork
def test_fpsiam_syncs_weights_and_scales_lr_to_total_batch(labelled, tmp_path):
    train_on_forked_ranks('fpsiam_r50', labelled, tmp_path, {'train_dataloader.batch_size': 3})
    load_rank_state(tmp_path)
    log = ''.join(path.read_text() for path in tmp_path.rglob('*.log'))
    assert 'the current batch size is 6' in log
    groups = load_weights_only(tmp_path / 'epoch_1.pth')['optimizer']['param_groups']
    assert [group['lr'] for group in groups if group.get('fix_lr')] == [
        pytest.approx(0.05 * 6 / 256, rel=1e-12)
    ]


@requires_fork
def test_hsl_syncs_weights_and_queue(labelled, tmp_path):
    train_on_forked_ranks('hsl_r50', labelled, tmp_path, {'train_dataloader.batch_size': 3})
    assert load_rank_state(tmp_path)['queue.pushed'] == 12


@requires_fork
@pytest.mark.parametrize('name', ['realtime_n', 'realtime_t', 'realtime_s'])
def test_detector_syncs_weights_when_a_rank_has_only_negative_frames(labelled, tmp_path, name):
    coco = load_coco(labelled)
    coco['annotations'] = coco['annotations'][:1]
    positive_id = coco['annotations'][0]['image_id']
    coco['images'] = sorted(coco['images'], key=lambda image: image['id'] != positive_id)[:8]
    ann_file = labelled.with_name('one_lesion.json')
    ann_file.write_text(json.dumps(coco))
    # In the first step only rank 0 has a lesion, and in the second neither rank has one.
    options = {'train_dataloader.batch_size': 2, 'train_dataloader.sampler.shuffle': False}
    train_on_forked_ranks(name, ann_file, tmp_path, options)
    load_rank_state(tmp_path)


@pytest.fixture(scope='module')
def ppg_work_dir(labelled, tmp_path_factory):
    """The work directory of a PPG run on two nodes."""
    work_dir = tmp_path_factory.mktemp('two_nodes')
    thresholds = dict(score_thr=0, similarity_thr=-1, extensions=dict(doubt_thr=1))
    ppg = dict(type='PPGHook', unlabelled=str(labelled), warmup=0, rounds=1, **thresholds)
    options = {
        'custom_hooks': [RANK_STATE_HOOK],
        'default_hooks.ppg': ppg,
        'model.test_cfg': dict(score_thr=0, max_per_img=2),
        'train_dataloader.batch_size': 3,
    }
    cfg = build_tiny_config('realtime_n', labelled, work_dir, options)
    for process in launch_two_nodes(cfg, work_dir, 'dist_train.sh'):
        wait_for_success(process)
    return work_dir


def test_ppg_syncs_weights_and_memory_across_nodes(ppg_work_dir):
    state = load_rank_state(ppg_work_dir)
    assert state['record_count'] == 12
    assert state['seen'].sum() == 2 * 8  # initialised, then updated


def test_dist_test_evaluates_each_image_once(labelled, ppg_work_dir, tmp_path):
    def make_config(outfile_name):
        options = {
            'model.test_cfg.max_per_img': 2,
            'model.test_cfg.score_thr': 0,
            'test_dataloader.batch_size': 1,
            'test_dataloader.dataset.indices': 11,  # odd, so that the sampler pads one rank
            'test_evaluator.outfile': str(tmp_path / outfile_name),
        }
        return build_tiny_config('realtime_n', labelled, tmp_path, options)

    def read_image_ids(outfile_name):
        detections = json.loads((tmp_path / outfile_name).read_text())['annotations']
        return [detection['image_id'] for detection in detections]

    checkpoint = ppg_work_dir / 'epoch_1.pth'
    for process in launch_two_nodes(make_config('two.json'), tmp_path, 'dist_test.sh', checkpoint):
        wait_for_success(process)
    single_process_cfg = make_config('one.json')
    single_process_cfg.load_from = str(checkpoint)
    runner.run_testing(single_process_cfg)
    assert read_image_ids('two.json') == read_image_ids('one.json')
    assert len(read_image_ids('two.json')) == 22


def test_killed_rank_terminates_all_nodes(labelled, tmp_path):
    options = {'custom_hooks': [dict(RANK_STATE_HOOK, kill_rank=1)], 'train_cfg.max_epochs': 5}
    cfg = build_tiny_config('fpsiam_r50', labelled, tmp_path, options)
    processes = launch_two_nodes(cfg, tmp_path, 'dist_train.sh')
    outputs = [process.communicate(timeout=120)[0] for process in processes]
    assert all(process.returncode for process in processes) and 'SIGKILL' in outputs[1]
