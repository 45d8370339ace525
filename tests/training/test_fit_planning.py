"""Recipes, and the plans and stage configs that ``fit`` derives from them. Nothing is trained."""

import math
import shutil
import time
from pathlib import Path

import pytest
import safetensors.torch

from helpers.recipes import TINY_VIT_OVERRIDES, write_recipe
from mmpolyp.inference.model_directory import ModelMetadata, save_model
from mmpolyp.plugin.compat import weights
from mmpolyp.structures.coco_sets import load_coco_with_absolute_paths
from mmpolyp.training import jobs
from mmpolyp.training.fit import planning, stage_configs
from mmpolyp.training.fit.context import RunContext
from mmpolyp.training.fit.deadline import Deadline
from mmpolyp.training.fit.detector_configs import build_model, load_detector_config
from mmpolyp.training.fit.input_size import choose_input_size
from mmpolyp.training.fit.inputs import FitInputs, InitialWeights
from mmpolyp.training.fit.previous_run import PreviousRun
from mmpolyp.training.fit.recipe import (
    DEFAULT_RECIPE,
    TIMED_RECIPES,
    list_shipped_recipes,
    load_recipe,
)
from mmpolyp.training.fit.workflow import get_missing_class_notes
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import read_json, write_json

IMAGE_COUNTS = dict(train=100, val=0, test=0, clean=100, unlabelled=100)
PRETRAINED_TEACHER = dict(overrides={})  # with DINOv2's weights


@pytest.fixture
def make_context(labelled, tmp_path, set_gpu_count, monkeypatch):
    """A function that returns the context of a run on which a step takes one second."""
    monkeypatch.setattr(jobs, 'measure_step_seconds', lambda cfg: 1)
    shutil.copytree(labelled.parent, tmp_path / 'data')
    shutil.copy(labelled, tmp_path / 'data/train.json')

    def create_context(counts=None, **arguments):
        inputs = FitInputs(labelled=labelled, unlabelled=labelled, **arguments)
        return RunContext(tmp_path, inputs, IMAGE_COUNTS | (counts or {}))

    return create_context


@pytest.fixture
def make_plan(make_context, tmp_path):
    """A function that plans a run of the tiny recipe with ``changes``."""

    def plan_run(changes=None, seconds=math.inf, **arguments):
        recipe = write_recipe(tmp_path / 'tiny.py', **changes or {})
        context = make_context(**{'recipe': recipe} | arguments)
        return planning.make_plan(context, Deadline(time.monotonic() + seconds))

    return plan_run


def get_steps(plan):
    return {name: stage.steps for name, stage in plan.recipe.stages.items()}


def test_shipped_recipes_load_and_name_detectors():
    assert {DEFAULT_RECIPE, *TIMED_RECIPES} <= list_shipped_recipes().keys()
    stages = [
        stage
        for recipe in map(load_recipe, list_shipped_recipes())
        for stage in filter(None, (recipe.teacher, recipe.student))
    ]
    for detector in {stage.detector for stage in stages}:
        assert load_detector_config(detector, {}).model.bbox_head
    assert all(stage.size % 56 == 0 for stage in stages if 'dinov2' in stage.detector)


@pytest.mark.parametrize(
    ('changes', 'message'),
    [(dict(step=5), 'unknown field `step`'), (dict(steps=0), r'>= 1 - at `\$.student.steps`')],
)
def test_invalid_recipe_is_rejected_by_setting(tmp_path, changes, message):
    with pytest.raises(MMPolypError, match=f'mine.py: invalid recipe: .*{message}'):
        load_recipe(write_recipe(tmp_path / 'mine.py', student=changes))


def test_unknown_recipe_lists_shipped_ones(labelled):
    with pytest.raises(MMPolypError, match=f'lung: no such recipe.*{DEFAULT_RECIPE}'):
        FitInputs(labelled=labelled, recipe='lung').compute_run_key()


def test_run_key_covers_recipe_content_but_not_its_path(labelled, tmp_path):
    def compute_key(name, **changes):
        recipe = write_recipe(tmp_path / name, **changes)
        return FitInputs(labelled=labelled, recipe=recipe).compute_run_key()

    assert compute_key('a.py') == compute_key('b.py') != compute_key('a.py', student={'steps': 9})


@pytest.mark.parametrize(('image_count', 'expected'), [(1, 20), (100, 40), (400, 80), (9000, 120)])
def test_steps_follow_label_count(make_plan, image_count, expected):
    scaling = dict(reference_images=100, exponent=0.5, min_factor=0.5, max_factor=3)
    changes = dict(step_scaling=scaling, teacher=dict(steps=10), student=dict(steps=40))
    plan = make_plan(changes, counts={'train': image_count})
    assert get_steps(plan) == {'teacher': expected / 4, 'student': expected}


def test_steps_and_total_batch_do_not_depend_on_gpus(make_plan, make_context, set_gpu_count):
    for gpu_count, expected_processes in {0: 1, 1: 1, 2: 2, 3: 2, 8: 5}.items():
        set_gpu_count(gpu_count)
        plan = make_plan(dict(student=dict(steps=3000, batch_size=20)))
        cfg = stage_configs.build_student_config(make_context(), plan.recipe, {})
        loader = cfg.train_dataloader
        assert (cfg.processes, loader.batch_size * cfg.processes) == (expected_processes, 20)
        assert (cfg.train_cfg.max_epochs, loader.sampler.epoch_size) == (30, 100 * 20)


def test_max_epochs_counts_passes_and_scales_all_stages(make_plan, make_context):
    options = {'train_cfg.max_epochs': 2, 'param_scheduler.0.warmup': 0.3}
    options |= {'default_hooks.ppg.rounds': 2, 'default_hooks.distillation.loss_weight': 1}
    changes = dict(teacher=dict(steps=300), student=dict(steps=900, batch_size=20))
    plan = make_plan(changes, cfg_options=options)
    assert get_steps(plan) == {'teacher': 10, 'student': 30}  # 2 * (3 * 100) / 20
    cfg = stage_configs.build_student_config(make_context(cfg_options=options), plan.recipe, {})
    # Without pseudo-labels, a pass has 100 labelled images and 100 negatives.
    assert (cfg.train_cfg.max_epochs, cfg.train_dataloader.sampler.epoch_size) == (2, 200)
    assert cfg.param_scheduler[0].warmup == 0.3
    assert not cfg.default_hooks.keys() & {'ppg', 'distillation'}


@pytest.mark.parametrize(
    ('seconds', 'expected_name', 'expected_steps', 'expected_size'),
    [
        (99000, 'large', 16000, 256),  # max_factor
        (9005, 'large', 7200, 256),  # the teacher takes a fifth of the time
        (4005, 'small', 2000, 256),
        (605, 'small', 600, 256),
        (405, 'small', 615, 192),  # a step at 192 px takes 0.65 s
        (15, 'small', 15, 192),
    ],
)
def test_minutes_picks_and_scales_recipe(
    make_plan, tmp_path, monkeypatch, seconds, expected_name, expected_steps, expected_size
):
    student = dict(size=256, distillation=None)
    large = dict(teacher=dict(steps=2000, export=False), student=student | dict(steps=8000))
    small = dict(teacher=None, student=student | dict(steps=1000, min_size=192))
    recipes = [
        write_recipe(tmp_path / f'{name}.py', **changes)
        for name, changes in dict(large=large, small=small).items()
    ]
    monkeypatch.setattr(planning, 'TIMED_RECIPES', list(map(str, recipes)))
    plan = make_plan(recipe=None, seconds=seconds)
    assert (plan.recipe_name, plan.recipe.student.size) == (expected_name, expected_size)
    assert plan.recipe.student.steps == pytest.approx(expected_steps, abs=5)


def test_minutes_only_shortens_a_given_recipe(make_plan):
    changes = dict(teacher=None, student=dict(steps=1000))
    assert get_steps(make_plan(changes, seconds=9000)) == {'student': 1000}
    assert get_steps(make_plan(changes, seconds=205))['student'] == pytest.approx(200, abs=5)


def test_time_limit_caps_labelled_pool_frames(make_plan):
    changes = dict(student=dict(steps=1000), pool_labels=dict(max_frames=20000))
    plan = make_plan(changes, seconds=2000, counts={'unlabelled': 50000})
    assert plan.durations.other['labelling'] == pytest.approx(2000 / 4, rel=0.01)
    assert plan.recipe.pool_labels.max_frames < 20000


@pytest.mark.parametrize(
    ('export', 'distillation', 'pool_count', 'expected'),
    [(False, None, 0, False), (False, None, 9, True), (True, None, 0, True), (False, {}, 0, True)],
)
def test_teacher_is_trained_only_if_used(make_plan, export, distillation, pool_count, expected):
    changes = dict(teacher=dict(export=export), student=dict(distillation=distillation))
    plan = make_plan(changes, counts={'unlabelled': pool_count})
    assert ('teacher' in plan.recipe.stages) == expected


@pytest.mark.parametrize(
    ('kind', 'reason'), [('imagenet', 'could not be downloaded'), ('random', 'downloads nothing')]
)
def test_run_without_teacher_weights_says_so(make_plan, monkeypatch, kind, reason):
    def fail_download(repo_id):
        assert kind != 'random'
        raise OSError('no route')

    monkeypatch.setattr(weights, 'download_hub_weights', fail_download)
    plan = make_plan(dict(teacher=PRETRAINED_TEACHER), weights=InitialWeights(kind))
    student, [note] = plan.recipe.student, plan.notes
    assert reason in note and 'teacher' not in plan.recipe.stages
    assert student.distillation is None and not student.pseudo_labels_ratio


def test_options_apply_to_student_and_seed_to_all_stages(make_plan, make_context):
    options = {'randomness.seed': 7, 'optim_wrapper.optimizer.lr': 0.5}
    arguments = dict(detector='realtime_n', size=96, cfg_options=options, pretrain='hsl')
    recipe, context = make_plan(**arguments).recipe, make_context(**arguments)
    pretrain = stage_configs.build_pretrain_config(context, recipe)
    teacher = stage_configs.build_teacher_config(context, recipe)
    student = stage_configs.build_student_config(context, recipe, {'teacher': Path('epoch_1.pth')})
    assert [cfg.randomness.seed for cfg in (pretrain, teacher, student)] == [7] * 3
    learning_rates = [cfg.optim_wrapper.optimizer.lr for cfg in (pretrain, teacher, student)]
    assert [rate == 0.5 for rate in learning_rates] == [False, False, True]
    assert teacher.model.backbone.embed_dim == TINY_VIT_OVERRIDES['model.backbone.embed_dim']
    assert (recipe.teacher.size, recipe.student.size, student.model.neck.type) == (112, 96, 'FPN')
    assert (pretrain.model.type, student.default_hooks.distillation.loss_weight) == ('HSL', 4)


def test_recipe_overrides_replace_stage_settings(make_plan, make_context):
    overrides = {
        'train_cfg.val_interval': 7,
        'train_dataloader.num_workers': 3,
        'train_dataloader.dataset.extra_sources.negatives.ratio': 2,
        'default_hooks.distillation.loss_weight': 1,
    }
    stages = dict(teacher=TINY_VIT_OVERRIDES | overrides, student=overrides)
    recipe = make_plan({name: dict(overrides=value) for name, value in stages.items()}).recipe
    teacher = stage_configs.build_teacher_config(make_context(), recipe)
    context = make_context(cfg_options={'train_cfg.val_interval': 9})
    student = stage_configs.build_student_config(context, recipe, {'teacher': Path('epoch_1.pth')})
    assert (teacher.train_cfg.val_interval, student.train_cfg.val_interval) == (7, 9)
    assert student.default_hooks.distillation.loss_weight == 1
    for loader in teacher.train_dataloader, student.train_dataloader:
        assert (loader.num_workers, loader.dataset.extra_sources.negatives.ratio) == (3, 2)


@pytest.mark.parametrize(
    ('stage', 'settings', 'message'),
    [
        ('teacher', dict(detector='ppg_centernet_r50'), 'reads images outside the splits'),
        ('pretrain', dict(overrides={'train_dataloader.dataset.data_root': '.'}), 'data only from'),
        ('student', dict(overrides={'optim_wraper.optimizer.lr': 1}), 'must start with'),
        ('student', dict(overrides={'train_cfg.max_epochs': 1}), 'set steps and batch_size'),
    ],
)
def test_recipe_cannot_bypass_splits_or_be_ignored(make_plan, stage, settings, message):
    with pytest.raises(MMPolypError, match=message):
        make_plan({stage: dict(overrides={}) | settings}, weights=InitialWeights('random'))


def test_continued_teacher_needs_no_download(make_plan, tmp_path, monkeypatch):
    def fail_download(repo_id):
        raise OSError('no route')

    overrides = {key: value for key, value in TINY_VIT_OVERRIDES.items() if value is not None}
    metadata = ModelMetadata(['polyp'], [64, 64], keep_ratio=False, threshold=0.5, runtime='torch')
    detectors = dict(model=('realtime_t', {}), large_model=('dinov2_s', overrides))
    for name, arguments in detectors.items():
        model = build_model(load_detector_config(*arguments))
        (directory := tmp_path / 'previous' / name).mkdir(parents=True)
        save_model(directory, metadata, safetensors.torch.save(model.state_dict()))
    monkeypatch.setattr(weights, 'download_hub_weights', fail_download)
    previous_run = PreviousRun(directory.with_name('model'), directory.parent, metadata)
    plan = make_plan(dict(teacher=dict(overrides=overrides)), previous_run=previous_run, size=64)
    assert plan.recipe.teacher and not plan.notes


def test_other_detector_keeps_its_size_and_batch(make_plan):
    student = make_plan(detector='retinanet_mobilenetv2').recipe.student
    assert (student.size, student.batch_size) == (480, 2)


def test_small_lesions_increase_input_size(labelled):
    def make_train_set(box_size):
        image = load_coco_with_absolute_paths(labelled)['images'][0]
        box = {'image_id': 1, 'bbox': [0, 0, box_size, box_size]}
        return {'images': [image | dict(id=1, width=1000, height=1000)], 'annotations': [box]}

    sizes = [choose_input_size(make_train_set(box_size), 256, 448) for box_size in (400, 100, 10)]
    assert sizes == [256, 320, 448]


def test_pretraining_is_automatic_only_from_random_weights(make_plan):
    arguments = dict(weights=InitialWeights('random'))
    assert make_plan(**arguments).recipe.pretrain and not make_plan().recipe.pretrain
    arguments.update(cfg_options={'load_from': 'a.pth'})
    assert not make_plan(**arguments).recipe.pretrain
    with pytest.raises(MMPolypError, match='load_from would replace'):
        make_plan(**arguments, pretrain='hsl')


def test_report_lists_classes_missing_from_validation(labelled, tmp_path):
    val = read_json(labelled)
    val['categories'].append(dict(id=9, name='adenoma'))
    write_json(tmp_path / 'val.json', val)
    assert 'adenoma' in get_missing_class_notes(tmp_path / 'val.json')[0]
