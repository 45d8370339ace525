"""Backward compatibility with the files that releases 0.1.0 and 0.2.0 stored.

Each release is extracted from git, and its own code writes the files.
"""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import mmpolyp
from helpers.recipes import write_recipe
from helpers.training import ROOT, start_process, wait_for_success
from mmpolyp.data.sources.frame_list import list_frames
from mmpolyp.data.splits.held_out import HeldOut, drop_held_out
from mmpolyp.export.exporter import export_model
from mmpolyp.structures.coco_sets import load_coco_with_absolute_paths
from mmpolyp.training.fit import planning
from mmpolyp.utils.files import read_json

COMMIT_V1, COMMIT_V2 = 'd75bd95', 'ed8611c'
FRAME_SIZE = (128, 112)

# 0.1.0 has no options that shorten a run, so its constants are patched.
SCRIPT_V1 = """
import os, pkgutil, shutil, sys
vars(pkgutil).setdefault('find_loader', lambda name: None)  # for mmengine on Python 3.14
sys.path.insert(0, sys.argv.pop(1))
from mmpolyp.cli import main
from mmpolyp.pipeline import fit_plan, stages
fit_plan.SIZES, fit_plan.BATCH = range(64, 65, 32), 4
fit_plan.LEAST_STEPS = fit_plan.MOST_STEPS = 10
fit_plan.cpu_step_seconds = lambda: 2
schedule, launch = fit_plan.schedule, stages.launch

def save_every_epoch(*args):
    cfg = schedule(*args)
    cfg.default_hooks.checkpoint.interval = 1
    return cfg

def launch_and_copy_as_interrupted(cfg, processes):
    launch(cfg, processes)
    if cfg.work_dir.endswith('ppg'):
        interrupted = shutil.copytree(sys.argv[-1], sys.argv[-1] + '_interrupted')
        os.remove(interrupted + '/stages/ppg/epoch_2.pth')

fit_plan.schedule, stages.launch = save_every_epoch, launch_and_copy_as_interrupted
main(sys.argv[1:])
"""

SCRIPT_V2 = """
import json, os, sys
os.chdir(sys.argv[1])
sys.path[:0] = map(os.path.abspath, ['release', 'release/tests'])
import mmpolyp
from marker_model import mark, scene, write_marker_model
from mmpolyp.data.video.writer import video_writer
from pathlib import Path

assert Path(mmpolyp.__file__).is_relative_to(Path.cwd())
mmpolyp.fit(out='run', **json.loads(sys.argv[2]))
mmpolyp.suggest(None, 'unlabelled', 'suggested', count=3)
with video_writer(Path('procedure.mp4')) as write_frame:
    for index, frame in enumerate(scene(70, (128, 128))[0]):
        write_frame(mark(frame, (30, 30, 80, 80)) if index < 10 else frame)
detector = mmpolyp.Detector(write_marker_model(Path('marker_model')))
mmpolyp.detect(detector, 'procedure.mp4', 'detected', draw=False)
"""
SHORT_RUN_OPTIONS = {
    'train_cfg.max_epochs': 1,
    'train_dataloader.batch_size': 4,
    'train_dataloader.sampler.epoch_size': 8,
}


def extract_release(commit, directory):
    """Extract ``commit`` into ``directory/release``, with its configs installed in the package."""
    command = ['git', '-C', ROOT, 'archive', '-o', directory / 'release.tar', commit]
    if not shutil.which('git') or subprocess.run(command, capture_output=True).returncode:
        pytest.skip(f'the git history does not contain commit {commit}')
    shutil.unpack_archive(directory / 'release.tar', directory / 'release', filter='data')
    (directory / 'release/configs').rename(directory / 'release/mmpolyp/configs')


def write_inputs(directory):
    mmpolyp.write_clips(directory / 'labelled', 6, 60, FRAME_SIZE, seed=1, jpeg=True, every=10)
    mmpolyp.write_clips(directory / 'unlabelled', 2, 40, FRAME_SIZE, seed=3).unlink()


def list_images_by_split(directory):
    paths = (directory / f'{split}.json' for split in ('train', 'val', 'test'))
    return [
        [image['file_name'] for image in load_coco_with_absolute_paths(path)['images']]
        for path in paths
    ]


@pytest.fixture(scope='module')
def files_v1(tmp_path_factory):
    """A finished ``run``, and ``run_interrupted``, a copy from the middle of its last stage."""
    directory = tmp_path_factory.mktemp('v1')
    extract_release(COMMIT_V1, directory)
    write_inputs(directory)
    arguments = [f'--{name}={directory / name}' for name in ('labelled', 'unlabelled')]
    arguments += ['--weights=random', '--pretrain=none', '--out', directory / 'run']
    wait_for_success(
        start_process(sys.executable, '-c', SCRIPT_V1, directory / 'release', 'fit', *arguments)
    )
    assert read_json(directory / 'run/fit.json')['version'] == 1
    return directory


def fit_as_v1(directory, run_name):
    options = dict(unlabelled=directory / 'unlabelled', weights='random', pretrain='none')
    return mmpolyp.fit(directory / 'labelled', directory / run_name, **options)


def test_v1_finished_run_is_returned_unchanged(files_v1):
    metrics = read_json(files_v1 / 'run/metrics.json')
    assert fit_as_v1(files_v1, 'run') == metrics  # migrates fit.json
    assert fit_as_v1(files_v1, 'run') == metrics
    assert not (files_v1 / 'run/earlier').exists()


def test_v1_interrupted_run_keeps_checkpoints_and_splits(files_v1, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(planning, 'DEFAULT_RECIPE', write_recipe(tmp_path / 'a.py', teacher=None))
    run = files_v1 / 'run_interrupted'
    checkpoints = {path.relative_to(run): path.read_bytes() for path in run.rglob('*.pth')}
    splits = list_images_by_split(run / 'data')
    fit_as_v1(files_v1, run.name)
    assert 'An older release started this run' in capsys.readouterr().err
    assert len(checkpoints) == 3 and list_images_by_split(run / 'data') == splits
    assert all((run / 'earlier/1' / name).read_bytes() == checkpoints[name] for name in checkpoints)
    assert read_json(run / 'fit.json')['version'] == 3
    assert mmpolyp.Detector(run / 'model').classes == ['polyp']


def test_v1_model_reproduces_detections_and_checkpoint_exports(files_v1, tmp_path):
    detections = load_coco_with_absolute_paths(files_v1 / 'run/stages/test/detections.json')
    image = detections['images'][0]
    expected = next(box for box in detections['annotations'] if box['image_id'] == image['id'])
    boxes, scores, _ = mmpolyp.Detector(files_v1 / 'run/model', threshold=0)(image['file_name'])
    x, y, width, height = expected['bbox']
    np.testing.assert_allclose(boxes[0], [x, y, x + width, y + height], atol=0.1)
    assert scores[0] == pytest.approx(expected['score'], abs=1e-4)
    assert export_model(files_v1 / 'run/stages/supervised/epoch_2.pth', tmp_path).classes == [
        'polyp'
    ]


def test_v1_pool_is_reused_and_keeps_fingerprints(files_v1, tmp_path):
    pool = shutil.copytree(files_v1 / 'run/data/unlabelled_pool', tmp_path / 'pool')
    assert mmpolyp.make_pool(files_v1 / 'unlabelled', pool)['skipped'] == 2
    mmpolyp.write_clips(tmp_path / 'stills', 1, 40, FRAME_SIZE, seed=3, jpeg=True, every=37)
    held_out = HeldOut.from_coco(list_frames(tmp_path / 'stills'), use_names=False)
    remaining, _ = drop_held_out(list_frames(pool), held_out)
    assert {image['source'] for image in remaining['images']} == {'synthetic-3-002.mp4'}


def test_v1_import_keeps_splits(files_v1):
    labels = shutil.copytree(files_v1 / 'run/data/labels', files_v1 / 'run/data/copy')
    expected = list_images_by_split(labels)
    mmpolyp.import_labels(labels, files_v1 / 'reimported')
    mmpolyp.import_labels(files_v1 / 'labelled', labels, overwrite=True)
    assert all(expected)
    assert list_images_by_split(files_v1 / 'reimported') == list_images_by_split(labels) == expected


def get_fit_arguments_v2(directory):
    """Return arguments that exercise the run key: labels, videos, a COCO file and options."""
    return dict(
        labelled=str(directory / 'labelled'),
        unlabelled=str(directory / 'unlabelled'),
        clean=str(directory / 'negative/labels.json'),
        classes={'polyp': 'lesion'},
        weights='random',
        pretrain='none',
        size=64,
        cfg_options=SHORT_RUN_OPTIONS,
    )


@pytest.fixture(scope='module')
def files_v2(tmp_path_factory):
    """The output of ``fit``, ``suggest`` and ``detect``: ``run``, ``suggested``, ``detected``."""
    directory = tmp_path_factory.mktemp('v2').resolve()
    extract_release(COMMIT_V2, directory)
    write_inputs(directory)
    mmpolyp.write_clips(directory / 'negative', 2, 2, FRAME_SIZE, seed=4, classes=(), jpeg=True)
    arguments = json.dumps(get_fit_arguments_v2(directory))
    wait_for_success(start_process(sys.executable, '-c', SCRIPT_V2, directory, arguments))
    assert read_json(directory / 'run/fit.json')['version'] == 2
    return directory


def test_v2_finished_run_is_returned_unchanged(files_v2):
    run = files_v2 / 'run'
    metrics, record = read_json(run / 'metrics.json'), read_json(run / 'fit.json')
    assert mmpolyp.fit(out=run, **get_fit_arguments_v2(files_v2)) == metrics
    assert read_json(run / 'fit.json')['key'] == record['key'] and not (run / 'earlier').exists()


def test_v2_run_can_be_continued(files_v2, tmp_path):
    recipe = write_recipe(tmp_path / 'tiny.py', teacher=None)
    options = dict(classes={'polyp': 'lesion'}, recipe=recipe)
    metrics = mmpolyp.fit(files_v2 / 'labelled', tmp_path, from_run=files_v2 / 'run', **options)
    assert 'AP' in metrics['parts'][0]['changes']
    assert mmpolyp.Detector(tmp_path / 'model').classes == ['lesion']
    expected = list_images_by_split(files_v2 / 'run/data/labels')
    assert list_images_by_split(tmp_path / 'data/labels') == expected


def test_v2_checked_suggestions_import(files_v2, tmp_path):
    tasks = read_json(files_v2 / 'suggested/for_label_studio.json')
    box = dict(x=20, y=20, width=40, height=40, rectanglelabels=['polyp'])
    for task in tasks[:2]:
        task['annotations'] = [{'result': [{'value': box}]}]
    (tmp_path / 'label_studio.json').write_text(json.dumps(tasks))
    shutil.unpack_archive(files_v2 / 'suggested/for_cvat.zip', tmp_path / 'cvat')
    xml_path = tmp_path / 'cvat/annotations.xml'
    drawn = '<box label="polyp" xtl="20" ytl="20" xbr="60" ybr="60"/>'
    xml_path.write_text(re.sub('<box [^>]*"unchecked"[^>]*>', drawn, xml_path.read_text(), count=2))
    for source in ('label_studio.json', 'cvat'):
        imported = mmpolyp.import_labels(
            tmp_path / source, tmp_path / f'{source}_out', only='train'
        )
        coco = load_coco_with_absolute_paths(imported.train)
        assert len(coco['images']) == len(coco['annotations']) == 2 < len(tasks)
        assert all('frame_id' in image for image in coco['images'])


def accept_only_finding(review_path):
    """Return the ``decisions.json`` that 0.2.0's review.js saves once the finding is accepted."""
    labels = json.loads(re.search('id="labels">(.*?)</script>', review_path.read_text('utf-8'))[1])
    [finding] = labels['findings']
    [event] = map(str, finding['events'])
    images, annotations = [], []
    for frame_index, frame in enumerate(labels['frames'], 1):
        x1, y1, x2, y2 = frame.pop('boxes')[event]
        images.append({'id': frame_index, **frame})
        annotation = dict(id=frame_index, image_id=frame_index, category_id=finding['category'])
        annotation.update(bbox=[x1, y1, x2 - x1, y2 - y1], area=(x2 - x1) * (y2 - y1), iscrowd=0)
        annotation.update(instance_id=finding['number'], model_labelled=True, confirmed=True)
        annotations.append(annotation)
    return dict(
        mmpolyp_version=labels['version'],
        decisions={event: 'accepted'},
        categories=labels['categories'],
        videos=labels['videos'],
        images=images,
        annotations=annotations,
    )


def test_v2_review_decisions_import(files_v2, tmp_path):
    decisions = accept_only_finding(files_v2 / 'detected/review.html')
    (tmp_path / 'decisions.json').write_text(json.dumps(decisions))
    imported = mmpolyp.import_labels(tmp_path / 'decisions.json', tmp_path / 'labels', only='train')
    coco = load_coco_with_absolute_paths(imported.train)
    assert len(coco['images']) == len(coco['annotations']) == len(decisions['images']) > 0
    assert coco['annotations'][0]['bbox'] == pytest.approx([30, 30, 50, 50], abs=4)
