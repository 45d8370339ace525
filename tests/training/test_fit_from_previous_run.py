"""``fit`` with several sources, with ``--from``, and with a custom detector or weights."""

import shutil

import pytest
import torch
from msgspec.structs import replace

import mmpolyp
from helpers.label_sets import BOX, make_random_image, make_voc_xml, write_files
from helpers.recipes import write_recipe
from mmpolyp.checkpoints.reader import read_checkpoint
from mmpolyp.data.sources.frame_list import list_frames
from mmpolyp.plugin.compat.checkpoints import save_checkpoint
from mmpolyp.plugin.datasets import LesionDataset, VideoBalancedSampler
from mmpolyp.structures.coco_sets import (
    load_coco_with_absolute_paths,
    save_coco_with_relative_paths,
    select_coco_subset,
)
from mmpolyp.training import configs, jobs
from mmpolyp.training.fit.context import RunContext
from mmpolyp.training.fit.data_preparation import prepare_data
from mmpolyp.training.fit.detector_configs import build_model
from mmpolyp.training.fit.detector_options import apply_detector_options
from mmpolyp.training.fit.directory_setup import prepare_run_directory
from mmpolyp.training.fit.initial_weights import find_matching_detector, remap_class_weights
from mmpolyp.training.fit.inputs import FitInputs, InitialWeights
from mmpolyp.training.fit.previous_run import PreviousRun
from mmpolyp.training.fit.recipe import load_recipe
from mmpolyp.training.fit.stage_configs import build_student_config
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import write_json

SHORT_RUN_OPTIONS = {
    'train_cfg.max_epochs': 1,
    'train_dataloader.batch_size': 4,
    'train_dataloader.sampler.epoch_size': 12,
}


def write_patients(directory, patient_ids, image_index=0, class_name='polyp'):
    """Write one image with a VOC label for each patient."""
    seeds = {f'patient{id_}_{image_index}': 100 * image_index + id_ for id_ in patient_ids}
    images = {f'{stem}.png': make_random_image(seed) for stem, seed in seeds.items()}
    return write_files(
        directory, images | {f'{stem}.xml': make_voc_xml(BOX, name=class_name) for stem in seeds}
    )


def list_patients_by_split(data_directory):
    return {
        name: {
            image['patient']
            for image in load_coco_with_absolute_paths(data_directory / f'{name}.json')['images']
        }
        for name in ('train', 'val', 'test', 'unlabelled')
    }


@pytest.fixture(scope='module')
def root(tmp_path_factory):
    """Contains ``run``, which used 20 ``old`` patients for train and val, and a ``test`` set."""
    directory = tmp_path_factory.mktemp('runs')
    labels = write_patients(directory / 'old', range(20))
    test = write_patients(directory / 'test', range(90, 93))
    recipe = write_recipe(directory / 'tiny.py', student=dict(max_size=448, distillation=None))
    mmpolyp.fit(labels, directory / 'run', test=test, weights='random', size=64, recipe=recipe)
    return directory


@pytest.fixture
def previous_run(root):
    return PreviousRun.from_path(root / 'run')


@pytest.fixture(scope='module')
def continued_metrics(root):
    """The metrics of ``root/run2``, which continues ``run`` with a new class and new patients."""
    new = write_patients(root / 'new', [*range(4), *range(20, 36)], 1, class_name='ulcer')
    sources = [root / 'old', root / 'test', new]
    recipe = write_recipe(
        root / 'frozen.py', continued=dict(lr_factor=1e-7), teacher=dict(export=False)
    )
    return mmpolyp.fit(sources, root / 'run2', from_run=root / 'run', recipe=recipe)


def test_continued_run_keeps_patient_splits(root, continued_metrics):
    before, after = (list_patients_by_split(root / name / 'data') for name in ('run', 'run2'))
    assert all(before[split] <= after[split] for split in before)
    assert sum(map(len, after.values())) == 39


def test_continued_run_loads_all_weights_and_reports_baseline(
    root, previous_run, continued_metrics
):
    for stage, model, steps in (
        ('student', previous_run, 2),
        ('teacher', previous_run.open_large_model(), 1),
    ):
        checkpoint = read_checkpoint(jobs.find_last_checkpoint(root / 'run2/stages' / stage))
        old, new = model.load_weights(), checkpoint['state_dict']
        for name in ('bbox_head.cls_convs.0.0.conv.weight', 'bbox_head.rtm_cls.0.weight'):
            assert torch.allclose(new[name][: len(old[name])], old[name], atol=1e-5)
        assert checkpoint['meta']['iter'] == steps  # half of the recipe's
    assert mmpolyp.Detector(root / 'run2/model').classes == ['polyp', 'ulcer']
    assert [part['name'] for part in continued_metrics['parts']] == ['All images', 'test', 'new']
    assert 'AP' in continued_metrics['parts'][0]['changes']
    assert 'Comparison with the previous detector' in (root / 'run2/report.html').read_text()


def test_model_directory_alone_restores_splits_of_all_runs(root, continued_metrics, tmp_path):
    model_directory = shutil.copytree(root / 'run2/model', tmp_path / 'model')
    previous_run = PreviousRun.from_path(model_directory)
    inputs = FitInputs(labelled=[root / 'old', root / 'test'], previous_run=previous_run)
    prepare_data(inputs, tmp_path / 'data', None)
    before, after = map(list_patients_by_split, (root / 'run/data', tmp_path / 'data'))
    assert after == before
    assert 'patient' not in (model_directory / 'seen.json').read_text()


def test_leakage_note_of_stored_run_is_inherited(root, previous_run, tmp_path):
    assert not previous_run.get_leakage_notes()
    stored_note = (  # as release 0.2.0 wrote it
        '--from: A model folder knows only the labelled files that it has seen. Other images of '
        'their patients, and its unlabelled frames, may be among the test images; its run would '
        'tell.'
    )
    run_directory = shutil.copytree(root / 'run', tmp_path / 'run')
    write_json(run_directory / 'metrics.json', {'notes': ['Another note.', stored_note]})
    assert PreviousRun.from_path(run_directory).get_leakage_notes() == [stored_note]


def test_previous_splits_filter_test_set_and_pool(root, previous_run, tmp_path):
    before = list_patients_by_split(root / 'run/data')
    other_images = write_patients(tmp_path / 'other', [*range(20), 90, 95], image_index=2)
    common = dict(
        labelled=write_patients(tmp_path / 'new', range(40, 50)), previous_run=previous_run
    )
    prepare_data(FitInputs(**common, test=other_images), tmp_path / 'a', None)
    test_patients = list_patients_by_split(tmp_path / 'a')['test']
    assert test_patients == {'patient90', 'patient95'} | before['val']
    pools = [other_images, write_patients(tmp_path / 'more', [96, 97], image_index=3)]
    prepare_data(FitInputs(**common, unlabelled=pools), tmp_path / 'b', None)
    pool_patients = list_patients_by_split(tmp_path / 'b')['unlabelled']
    assert pool_patients == before['train'] | {'patient95', 'patient96', 'patient97'}


def test_v1_pool_usage_is_inferred_without_checkpoints(root, tmp_path):
    model_directory = shutil.copytree(root / 'run/model', tmp_path / 'run/model')
    pool = list_frames(write_patients(tmp_path / 'pool', [60]))
    save_coco_with_relative_paths(tmp_path / 'run/data/unlabelled.json', pool)
    save_coco_with_relative_paths(tmp_path / 'run/data/train.json', select_coco_subset(pool, []))
    for stage_count, expected in ((1, []), (2, ['train'])):
        write_files(
            tmp_path / 'run', {'fit.json': {}, 'metrics.json': {'stages': [{}] * stage_count}}
        )
        image_sets = PreviousRun.from_path(model_directory).image_sets
        assert [split for split, _ in image_sets] == expected


@pytest.mark.parametrize('used_pool', [True, False])
def test_pool_counts_as_training_data_only_if_used(root, tmp_path, used_pool):
    run_directory = shutil.copytree(root / 'run', tmp_path / 'run')
    save_coco_with_relative_paths(
        run_directory / 'data/unlabelled.json',
        load_coco_with_absolute_paths(root / 'run/data/test.json'),
    )
    write_json(run_directory / 'metrics.json', {'stages': [{}, {}], 'used_unlabelled': used_pool})
    splits = [split for split, _ in PreviousRun.from_path(run_directory).image_sets]
    assert splits.count('train') == 1 + used_pool


def test_new_images_are_oversampled(root, previous_run, tmp_path):
    sources = [root / 'old', write_patients(tmp_path / 'new', [50, 51, 52], image_index=1)]
    prepare_data(FitInputs(labelled=sources, previous_run=previous_run), tmp_path / 'data', None)
    dataset = LesionDataset(ann_file=str(tmp_path / 'data/train.json'))
    sampler = VideoBalancedSampler(dataset, epoch_size=300)
    paths = [dataset.get_data_info(index)['img_path'] for index in sampler]
    assert sum('/new/' in path for path in paths) == pytest.approx(100, abs=3)


@pytest.mark.parametrize(
    ('has_new_image', 'box_size', 'size_option', 'expected_size'),
    [(True, 2, None, 128), (True, 40, None, 64), (False, 2, None, 64), (True, 2, 96, 96)],
)
def test_small_lesions_in_new_images_increase_input_size(
    root, previous_run, tmp_path, has_new_image, box_size, size_option, expected_size
):
    train_set = load_coco_with_absolute_paths(root / 'run/data/train.json')
    for box in train_set['annotations']:
        box['bbox'] = [0, 0, box_size, box_size]
    if has_new_image:
        image_path = write_patients(tmp_path, [77]) / 'patient77_0.png'
        train_set['images'][0]['file_name'] = str(image_path)
    save_coco_with_relative_paths(tmp_path / 'data/train.json', train_set)
    inputs = FitInputs(labelled=root / 'old', previous_run=previous_run, size=size_option)
    student = replace(load_recipe(root / 'tiny.py').student, size=256)
    assert apply_detector_options(student, RunContext(tmp_path, inputs, {})).size == expected_size


@pytest.mark.parametrize('name', ['retinanet_mobilenetv2', 'faster_rcnn_mobilenetv2'])
def test_remapping_keeps_outputs_of_existing_classes(name):
    cfg = configs.load_config(name)
    models = old_model, new_model = build_model(cfg, 2), build_model(cfg, 3)
    weights = remap_class_weights(old_model.state_dict(), ['a', 'b'], ['c', 'B', 'a'], cfg)
    new_model.load_state_dict(weights)
    with torch.no_grad():
        if 'faster' in name:
            features = torch.randn(1, 256, 7, 7)
            outputs = (model.roi_head.bbox_head(features) for model in models)
            (old_scores, old_boxes), (new_scores, new_boxes) = outputs
            assert torch.allclose(new_scores[:, 1:], old_scores[:, [1, 0, 2]], atol=1e-5)
            assert torch.allclose(new_boxes.view(3, 4)[1:], old_boxes.view(2, 4).flip(0), atol=1e-5)
        else:
            features = [torch.randn(1, 256, 1, 1)]
            old_scores, new_scores = (
                model.bbox_head(features)[0][0].view(9, -1) for model in models
            )
            assert torch.allclose(new_scores[:, 1:], old_scores.flip(1), atol=1e-5)


@pytest.fixture
def build_stage_config(root, tmp_path):
    """A function that returns the student's config for a ``FitInputs``."""
    train_set = load_coco_with_absolute_paths(root / 'run/data/train.json')
    save_coco_with_relative_paths(tmp_path / 'data/train.json', train_set)

    def build_config(inputs):
        context, recipe = RunContext(tmp_path, inputs, {}), load_recipe(root / 'tiny.py')
        student = apply_detector_options(recipe.student, context)
        return build_student_config(context, replace(recipe, student=student), {})

    return build_config


def test_pretraining_checkpoint_replaces_backbone(root, tmp_path, build_stage_config):
    pretraining_cfg, path = configs.load_config('fpsiam_r18'), tmp_path / 'epoch_1.pth'
    backbone = build_model(pretraining_cfg).backbone.state_dict()
    weights = {f'backbone.{name}': tensor for name, tensor in backbone.items()}
    save_checkpoint({'state_dict': weights, 'meta': {'cfg': pretraining_cfg.pretty_text}}, path)
    common = dict(labelled=root / 'old', weights=InitialWeights.from_argument(path), size=64)
    model = build_model(build_stage_config(FitInputs(**common)))
    model.backbone.init_weights()
    assert model.backbone.layer4[1].conv2.weight.equal(backbone['layer4.1.conv2.weight'])
    assert find_matching_detector(model.state_dict(), 1, None, {}, path)[1]['depth'] == 18
    with pytest.raises(MMPolypError, match='does not match the backbone of --detector'):
        build_stage_config(FitInputs(**common, detector='realtime_n'))


def test_fit_accepts_mmdet_config(root, tmp_path):
    config_path = tmp_path / 'custom.py'
    config_path.write_text(
        "_base_ = 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py'\n"
        'model = dict(neck=dict(out_channels=8), bbox_head=dict(in_channels=8, feat_channels=8))'
    )
    # Below 128 px, oneDNN's bf16 strided convolution can return NaN on a 1x1 feature map.
    options = dict(weights='random', size=128, cfg_options=SHORT_RUN_OPTIONS)
    metrics = mmpolyp.fit(root / 'old', tmp_path / 'run', detector=config_path, **options)
    assert 'student custom at 128 px' in metrics['notes'][0]
    assert mmpolyp.Detector(tmp_path / 'run/model').classes == ['polyp']


@pytest.mark.parametrize(
    'key',
    [
        'optimizer.lr',
        'train_dataloader.dataset.ann_file',
        'train_dataloader.dataset.extra_sources',
        'train_dataloader.dataset.extra_sources.negatives.ann_file',
        'default_hooks.ppg.unlabelled',
    ],
)
def test_fit_rejects_unused_or_data_options(tmp_path, key):
    with pytest.raises(MMPolypError, match=key):
        mmpolyp.fit(tmp_path, tmp_path / 'run', cfg_options={key: 1})


def test_fit_rejects_hook_that_loads_images(tmp_path, build_stage_config):
    with pytest.raises(MMPolypError, match='ppg_centernet_r50: its PPGHook reads images'):
        build_stage_config(FitInputs(labelled=tmp_path, detector='ppg_centernet_r50'))


def test_continued_model_keeps_normalisation(root, previous_run, tmp_path, build_stage_config):
    assert previous_run.metadata.normalisation['std'] == pytest.approx([58.395, 57.12, 57.375])
    previous_run.metadata.normalisation['std'] = [127.5] * 3
    cfg = build_stage_config(FitInputs(labelled=tmp_path, previous_run=previous_run))
    assert cfg.model.data_preprocessor.std == [127.5] * 3


def test_import_of_run_data_takes_only_clean_json_as_negatives(previous_run, tmp_path):
    inputs = FitInputs(
        labelled=write_patients(tmp_path / 'labelled', range(100, 110)),
        clean=write_patients(tmp_path / 'clean', range(110, 120)),
        unlabelled=write_patients(tmp_path / 'unlabelled', range(120, 125)),
        previous_run=previous_run,
    )
    for path in tmp_path.glob('clean/*.xml'):
        path.unlink()
    data_directory = tmp_path / 'data'
    image_counts = prepare_data(inputs, data_directory, None)['images']
    assert image_counts['clean'] and image_counts['unlabelled']
    expected = {'clean': image_counts['clean'], 'unlabelled': 0, 'history/train-0': 0}
    for index, (name, negative_count) in enumerate(expected.items()):
        source = tmp_path / f'renamed{index}'
        save_coco_with_relative_paths(
            source / 'a.json', load_coco_with_absolute_paths(data_directory / 'train.json')
        )
        save_coco_with_relative_paths(
            source / 'b.json', load_coco_with_absolute_paths(data_directory / f'{name}.json')
        )
        imported = mmpolyp.import_labels(source, tmp_path / f'out{index}', only='train')
        assert (
            len(load_coco_with_absolute_paths(imported.train)['images'])
            == image_counts['train'] + negative_count
        )


def test_import_rejects_empty_detections_as_negatives(root, tmp_path):
    detections = load_coco_with_absolute_paths(root / 'run/data/test.json') | {
        'annotations': [],
        'threshold': 0.4,
    }
    save_coco_with_relative_paths(
        tmp_path / 'source/train.json', load_coco_with_absolute_paths(root / 'run/data/train.json')
    )
    save_coco_with_relative_paths(tmp_path / 'source/result.json', detections)
    with pytest.raises(MMPolypError, match="result.json: these are a model's detections"):
        mmpolyp.import_labels(tmp_path / 'source', tmp_path / 'out')


def test_class_change_of_previous_run_is_not_reapplied(tmp_path):
    source = write_files(
        tmp_path / 'source', {'a.png': make_random_image(0), 'a.xml': make_voc_xml(BOX)}
    )
    changes, run_directory = {'polyp': 'lesion'}, tmp_path / 'run'
    inputs = FitInputs(labelled=source, class_changes=changes)
    prepare_run_directory(run_directory, inputs, None, print)
    previous_run = PreviousRun(run_directory / 'model', run_directory, None)
    assert previous_run.rename_class('polyp', changes) == 'polyp'
    assert previous_run.rename_class('lesion', changes | {'lesion': 'ulcer'}) == 'ulcer'


def test_run_without_data_directory_reports_possible_leakage(root, tmp_path):
    run_directory = shutil.copytree(root / 'run', tmp_path / 'run')
    shutil.rmtree(run_directory / 'data')
    [note] = PreviousRun.from_path(run_directory).get_leakage_notes()
    assert 'may be among the test images' in note
