"""The training curves, the model table and the recommendations in the report of ``fit``."""

import argparse
import json
import shlex
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

from helpers.marker_model import draw_marker, generate_negative_frames, write_marker_model
from helpers.scored_sets import build_dataset, convert_to_stills
from mmpolyp.cli import COMMANDS
from mmpolyp.data.io.images import encode_jpeg
from mmpolyp.evaluation.metrics import measure
from mmpolyp.evaluation.report.charts import PLOT_HEIGHT, PLOT_WIDTH, build_training_chart
from mmpolyp.evaluation.report.training_summary import TrainingCurve
from mmpolyp.evaluation.report.writer import Stage
from mmpolyp.inference.model_directory import load_model, save_model
from mmpolyp.structures.coco import save_coco
from mmpolyp.training.fit.inputs import FitInputs
from mmpolyp.training.fit.next_steps import RunFigures, recommend_next_steps
from mmpolyp.training.fit.reporting import write_fit_report
from mmpolyp.training.fit.stage_logs import estimate_training_minutes, read_training_curves
from mmpolyp.training.speed import measure_frame_rate
from mmpolyp.utils.files import read_json


def write_log(stage_directory, timestamp, records, tail=''):
    path = stage_directory / timestamp / 'vis_data/scalars.json'
    path.parent.mkdir(parents=True)
    path.write_text(''.join(json.dumps(record) + '\n' for record in records) + tail)


def make_loss_record(step, loss):
    return {'loss': loss, 'step': step, 'time': 3}


def test_curves_join_resumed_logs_in_training_order(tmp_path):
    first_log = [make_loss_record(10, 4), make_loss_record(20, 3), {'lesion/AP': 0.1, 'step': 1}]
    first_log += [make_loss_record(30, 9), make_loss_record(40, 9), {'lesion/AP': 0.9, 'step': 2}]
    write_log(tmp_path / 'teacher', '20270101_000000', first_log, tail='{"loss": 1')
    resumed_log = [make_loss_record(30, 2), make_loss_record(40, float('nan'))]
    write_log(
        tmp_path / 'teacher', '20270102_000000', [*resumed_log, {'lesion/AP': 0.2, 'step': 2}]
    )
    student_log = [make_loss_record(step, step) for step in range(1, 201)]
    write_log(
        tmp_path / 'student', '20270103_000000', [*student_log, {'lesion/AP': 1, 'step': 205}]
    )
    teacher, student = read_training_curves(tmp_path)
    assert teacher == TrainingCurve('teacher', [(10, 4), (20, 3), (30, 2)], [(20, 0.1), (40, 0.2)])
    assert student.loss == [(step, step - 0.5) for step in range(2, 201, 2)]
    assert student.ap == [(205, 1)]
    assert estimate_training_minutes(tmp_path) == pytest.approx(3 * (30 + 10 + 199) / 60)


def test_training_chart_places_negative_values_on_its_ticks():
    chart = build_training_chart({'pretrain': [(0, -1), (600, 2)], 'teacher': []})
    assert chart.curves == {
        'pretrain': f'0.0,{PLOT_HEIGHT:.1f} {PLOT_WIDTH:.1f},0.0',
        'teacher': '',
    }
    assert (chart.y_ticks[0], chart.y_ticks[-1]) == ((PLOT_HEIGHT, '-1'), (0, '2'))
    assert chart.x_ticks[-1] == (PLOT_WIDTH, '600')
    assert build_training_chart({'teacher': []}) is None


def test_frame_rate_excludes_warm_up_and_outliers(monkeypatch):
    clock, durations = [0.0], iter([30, 0.02, 0.02, 5])
    monkeypatch.setattr(time, 'perf_counter', lambda: clock[0])
    rate = measure_frame_rate(lambda frame: clock.insert(0, clock[0] + next(durations)), [None])
    assert rate == pytest.approx(50)


def evaluate_stills(pattern, image_size=100, edit=lambda ground_truth: None):
    ground_truth, results = build_dataset(pattern)
    ground_truth = convert_to_stills(ground_truth)
    for image in ground_truth['images']:
        image.update(width=image_size, height=image_size)
    edit(ground_truth)
    return measure(ground_truth, results, resamples=0)


def add_missed_class(ground_truth):
    ground_truth['categories'].append({'id': 2, 'name': 'ulcer'})
    ground_truth['annotations'][-1]['category_id'] = 2


@pytest.fixture
def good_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ('my labels', 'more', 'videos', 'normal'):
        Path(name).mkdir()
    inputs = FitInputs(
        labelled=['my labels', 'more'],
        unlabelled='videos',
        clean='normal',
        class_changes={'a b': 'c', 'd': None},
    )
    return RunFigures(
        run_directory=tmp_path / 'run',
        inputs=inputs,
        used_pool=True,
        input_size=256,
        train_image_count=800,
        training_minutes=14,
        curves=[TrainingCurve('student', [], [(500, 0.3), (750, 0.6), (1000, 0.61)])],
        validation=evaluate_stills('H' * 10 + '.' * 30),
        test=evaluate_stills('H' * 100),
    )


@pytest.mark.parametrize(
    ('get_changes', 'expected_figure', 'expected_arguments'),
    [
        (lambda run: {'validation': evaluate_stills('HHF...')}, '1 of 4', '--clean NORMAL_'),
        (
            lambda run: {
                'validation': evaluate_stills('H'),
                'inputs': replace(run.inputs, clean=None),
            },
            'no --clean',
            '--clean NORMAL_',
        ),
        (
            lambda run: {'curves': [TrainingCurve('student', [], [(750, 0.5), (1000, 0.6)])]},
            'from 50.0 to 60.0 in the last 250 steps',
            '--minutes 60',
        ),
        (lambda run: {'train_image_count': 80}, 'Only 80', 'suggest run videos'),
        (
            lambda run: {'validation': evaluate_stills('HHm', edit=add_missed_class)},
            'against 100.0 for "polyp"',
            '--labelled CHECKED_LABELS',
        ),
        (lambda run: {'validation': evaluate_stills('HHmmm', 1000)}, '2 of the 5', '--size 384'),
        (lambda run: {'used_pool': False}, 'no teacher', '--recipe standard'),
        (
            lambda run: {'used_pool': False, 'inputs': replace(run.inputs, unlabelled=None)},
            'no --unlabelled',
            '--unlabelled RECORDINGS',
        ),
        (lambda run: {'test': evaluate_stills('HHm')}, 'Test images: 3', 'evaluate TEST_COCO_FILE'),
    ],
)
def test_each_weakness_adds_one_step_with_valid_commands(
    good_run, get_changes, expected_figure, expected_arguments
):
    [video_check] = recommend_next_steps(good_run)
    step, last_step = recommend_next_steps(replace(good_run, **get_changes(good_run)))
    assert last_step == video_check
    assert expected_figure in step.reason and expected_arguments in ' '.join(step.commands)
    for command in step.commands + video_check.commands:
        _, name, *arguments = shlex.split(command)
        parser = argparse.ArgumentParser()
        import_module(f'mmpolyp.cli.{COMMANDS[name][0]}').add_arguments(parser)
        args = parser.parse_args(arguments)
        if name == 'fit':
            assert (args.from_run, args.labelled[:2]) == ('run', ['my labels', 'more'])
            assert args.classes == ['a b=c', 'd=']


def test_report_shows_both_models_and_validation_thresholds(tmp_path):
    [frame], _ = generate_negative_frames()
    (tmp_path / 'data').mkdir()
    for split, pattern in {'train': 'H', 'val': 'HHHm', 'test': 'Hm'}.items():
        ground_truth = convert_to_stills(build_dataset(pattern)[0])
        for image, box, outcome in zip(
            ground_truth['images'], ground_truth['annotations'], pattern, strict=True
        ):
            image['file_name'], box['bbox'] = f'{split}{image["id"]}.jpg', [100, 80, 60, 60]
            pixels = draw_marker(frame, (100, 80, 160, 140)) if outcome == 'H' else frame
            (tmp_path / 'data' / image['file_name']).write_bytes(encode_jpeg(pixels))
        save_coco(tmp_path / 'data' / f'{split}.json', ground_truth)
    for name, threshold in {'model': 0.5, 'large_model': 0.95}.items():
        metadata, weights = load_model(write_marker_model(tmp_path / name))
        metadata = replace(metadata, threshold=threshold, checks={'threshold': 'A reason.'})
        save_model(tmp_path / name, metadata, weights)
    records = [make_loss_record(10, 2), {'lesion/AP': 0.4, 'step': 1}]
    write_log(tmp_path / 'stages/student', '20270101_000000', records)
    inputs, stages = FitInputs(labelled=tmp_path / 'data'), [Stage('Student', 0.4)]
    write_fit_report(tmp_path, inputs, stages, [], used_pool=False)

    metrics, page = read_json(tmp_path / 'metrics.json'), (tmp_path / 'report.html').read_text()
    small, large = metrics['models']
    assert (small['name'], small['measures']['frame_sensitivity']) == ('model', 0.5)
    assert (large['name'], large['measures']['frame_sensitivity']) == ('large_model', 0)
    assert small['frames_per_second'] > 0 and small['device'].endswith('OpenVINO, fp32')
    rows = {row['threshold']: row['lesion_sensitivity'] for row in metrics['validation_thresholds']}
    assert len(rows) == 7 and rows[0.5] == 0.75
    assert metrics['curves'] == [{'stage': 'student', 'loss': [[10, 2]], 'ap': [[10, 0.4]]}]
    for text in ('large_model/', 'OpenVINO', 'Training loss', metrics['next_steps'][0]['title']):
        assert text in page
