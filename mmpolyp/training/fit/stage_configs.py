"""Building the mmengine config of each stage of a recipe."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from mmpolyp.checkpoints.contents import (
    extract_prefixed_weights,
    extract_state_dict,
    get_preprocessor_cfg,
)
from mmpolyp.checkpoints.reader import read_checkpoint
from mmpolyp.data.splits.assignment import SPLITS
from mmpolyp.plugin.compat import cuda_devices
from mmpolyp.plugin.compat.timm_normalisation import apply_timm_normalisation
from mmpolyp.plugin.compat.weights import describe_weight_mismatch
from mmpolyp.plugin.datasets.lesions import MAX_EXTRA_REPEAT_FACTOR
from mmpolyp.structures.coco import load_coco
from mmpolyp.training import configs, jobs
from mmpolyp.training.backbone_conversion import convert_to_backbone_file
from mmpolyp.training.fit.context import RunContext
from mmpolyp.training.fit.detector_configs import (
    BATCH_SIZE_KEY,
    MAX_EPOCHS_KEY,
    apply_cfg_options,
    build_model,
    load_detector_config,
)
from mmpolyp.training.fit.initial_weights import remap_class_weights
from mmpolyp.training.fit.previous_run import PreviousRun
from mmpolyp.training.fit.recipe import DetectorStage, Recipe, StudentStage, TrainingStage

MIN_EPOCH_STEPS, MAX_EPOCH_STEPS = 5, 100
MIN_EPOCH_COUNT = 10  # an epoch is the unit of checkpoints, and of the time limit
GPU_CHECKPOINT_INTERVAL = 20  # in epochs
VALIDATION_COUNT = 4  # in each stage, for the training curves
MIN_PROCESS_BATCH_SIZE = 4  # BatchNorm is unreliable in a smaller batch
SEED_KEY = 'randomness.seed'
# A stage derives its settings from these options, so they are not applied a second time.
CONSUMED_OPTION_PREFIXES = (MAX_EPOCHS_KEY, BATCH_SIZE_KEY, 'model', 'load_from')
# A stage writes to these parts of its config, so a recipe's overrides for them are applied again.
STAGE_SETTING_PREFIXES = ('train_dataloader', 'test_dataloader', 'train_cfg', 'default_hooks')


def count_processes(batch_size: int) -> int:
    """Return the largest number of GPUs that can share a batch equally, and at least 1."""
    max_count = min(cuda_devices.count_usable_gpus(), batch_size // MIN_PROCESS_BATCH_SIZE)
    return max((count for count in range(1, max_count + 1) if batch_size % count == 0), default=1)


def divide_into_epochs(steps: int) -> tuple[int, int]:
    """Return the number of epochs, and the steps of each, whose product is about ``steps``."""
    epoch_steps = min(max(steps // MIN_EPOCH_COUNT, MIN_EPOCH_STEPS), MAX_EPOCH_STEPS, steps)
    return round(steps / epoch_steps), epoch_steps


def count_steps_per_pass(
    context: RunContext, student: StudentStage, pseudo_label_count: int
) -> int:
    """Count the steps of one pass over the labels, whose batches include the other sources."""
    labelled_count = context.image_counts['train']
    sources = (
        (student.negatives_ratio, context.image_counts['clean']),
        (student.pseudo_labels_ratio, pseudo_label_count),
    )
    extra_count = sum(
        min(ratio * labelled_count, MAX_EXTRA_REPEAT_FACTOR * count) for ratio, count in sources
    )
    return math.ceil((labelled_count + extra_count) / student.batch_size)


def build_pretrain_config(context: RunContext, recipe: Recipe) -> Config:
    """Pre-train the student's backbone on the pool."""
    assert recipe.pretrain
    cfg = configs.load_pretraining_config(
        _load_student_config(context, recipe),
        f'short/{recipe.pretrain.method}',
        context.data_directory / 'unlabelled.json',
    )
    apply_cfg_options(cfg, {**recipe.pretrain.overrides, **_get_seed_option(context)})
    _set_schedule(cfg, recipe.pretrain, *divide_into_epochs(recipe.pretrain.steps))
    return cfg


def find_previous_teacher(context: RunContext, cfg: Config) -> PreviousRun | None:
    """Return the large model of ``--from``, if its weights match the model of ``cfg``."""
    previous_run = context.inputs.previous_run
    if not (teacher := previous_run and previous_run.open_large_model()):
        return None
    model = build_model(cfg, len(teacher.metadata.classes))
    return None if describe_weight_mismatch(model, teacher.load_weights()) else teacher


def build_teacher_config(context: RunContext, recipe: Recipe) -> Config:
    """Train the teacher on the labels and the negatives. It continues a previous large model."""
    teacher = recipe.teacher
    assert teacher
    cfg = load_detector_config(teacher.detector, {**teacher.overrides, **_get_seed_option(context)})
    if previous_teacher := find_previous_teacher(context, cfg):
        _init_from_previous_run(cfg, context, recipe, previous_teacher, 'teacher_start.pth')
    _set_data(cfg, context, teacher)
    _set_schedule(cfg, teacher, *divide_into_epochs(teacher.steps))
    return cfg


def build_student_config(
    context: RunContext,
    recipe: Recipe,
    checkpoints: Mapping[str, Path],
    pseudo_labels_path: Path | None = None,
) -> Config:
    """Train the student on all its sources.

    Args:
        checkpoints: The results of the previous stages, by name.
        pseudo_labels_path: The COCO file in which the teacher has labelled the pool.
    """
    cfg, student = _load_student_config(context, recipe), recipe.student
    if 'pretrain' in checkpoints:
        configs.set_backbone_weights(cfg, jobs.ensure_backbone_file(checkpoints['pretrain']))
    _set_data(cfg, context, student)
    if pseudo_labels_path:
        source = dict(ann_file=str(pseudo_labels_path), ratio=student.pseudo_labels_ratio)
        cfg.train_dataloader.dataset.extra_sources.pseudo_labels = source
    if student.distillation is not None and 'teacher' in checkpoints:
        cfg.default_hooks.distillation = dict(
            type='DetectorDistillationHook',
            config=str(checkpoints['teacher'].with_name(jobs.CONFIG_FILE)),
            checkpoint=str(checkpoints['teacher']),
            **student.distillation,
        )
    if student.ppg is not None:
        pool_path = str(context.data_directory / 'unlabelled.json')
        cfg.default_hooks.ppg = dict(type='PPGHook', unlabelled=pool_path, **student.ppg)

    options = context.inputs.cfg_options
    if pass_count := options.get(MAX_EPOCHS_KEY):
        frame_count = len(load_coco(pseudo_labels_path)['images']) if pseudo_labels_path else 0
        _set_schedule(cfg, student, pass_count, count_steps_per_pass(context, student, frame_count))
    else:
        _set_schedule(cfg, student, *divide_into_epochs(student.steps))
    apply_cfg_options(  # the user's options override the stage's settings
        cfg, {key: options[key] for key in options if not key.startswith(CONSUMED_OPTION_PREFIXES)}
    )
    return cfg


def _get_seed_option(context: RunContext) -> dict[str, Any]:
    return {key: value for key, value in context.inputs.cfg_options.items() if key == SEED_KEY}


def _load_student_config(context: RunContext, recipe: Recipe) -> Config:
    """Load the student's config, with its backbone and its initial weights."""
    inputs, student = context.inputs, recipe.student
    options = {**student.overrides, **inputs.cfg_options}
    cfg = load_detector_config(inputs.detector or student.detector, options)
    if student.backbone:
        configs.set_backbone(cfg, student.backbone)
    if inputs.previous_run:
        _init_from_previous_run(cfg, context, recipe, inputs.previous_run, 'start.pth')
    elif inputs.weights.kind != 'imagenet':
        path = inputs.weights.path
        configs.set_backbone_weights(cfg, path and _prepare_backbone_file(context, path))
    return cfg


def _prepare_backbone_file(context: RunContext, weights_path: Path) -> Path:
    """Return ``weights_path``, or the extracted backbone if it is a whole model's checkpoint."""
    if not extract_prefixed_weights('backbone.', extract_state_dict(read_checkpoint(weights_path))):
        return weights_path
    backbone_path = context.data_directory / 'backbone.pth'
    convert_to_backbone_file(weights_path, backbone_path, overwrite=True)
    return backbone_path


def _init_from_previous_run(
    cfg: Config, context: RunContext, recipe: Recipe, previous_run: PreviousRun, file_name: str
) -> None:
    """Load a whole previous detector, with a reduced learning rate against forgetting.

    Its weights, with the outputs for the new classes, are written to ``data/file_name``.
    """
    changes, metadata = context.inputs.class_changes, previous_run.metadata
    old_classes = [previous_run.rename_class(name, changes) for name in metadata.classes]
    weights = remap_class_weights(previous_run.load_weights(), old_classes, context.classes, cfg)
    checkpoint = context.data_directory / file_name
    torch.save({'state_dict': weights}, checkpoint)
    apply_timm_normalisation(cfg)  # while ``init_cfg`` still names the backbone's original weights
    cfg.load_from, cfg.model.backbone.init_cfg = str(checkpoint), None
    get_preprocessor_cfg(cfg).update(metadata.normalisation)
    cfg.optim_wrapper.optimizer.lr *= recipe.continued.lr_factor


def _set_data(cfg: Config, context: RunContext, stage: DetectorStage) -> None:
    """Set the splits, the input size and the negatives."""
    cfg.labelled = str(context.data_directory)
    configs.set_image_size(cfg, stage.size)
    source = dict(ann_file=str(context.data_directory / 'clean.json'), ratio=stage.negatives_ratio)
    cfg.train_dataloader.dataset.extra_sources = dict(negatives=source)


def _set_schedule(cfg: Config, stage: TrainingStage, epoch_count: int, epoch_steps: int) -> None:
    """Set the length of training, and the share of the batch for each of ``cfg.processes``.

    Call it last: it also restores the stage's ``overrides`` for ``STAGE_SETTING_PREFIXES``.
    """
    cfg.processes = count_processes(stage.batch_size)
    cfg.train_dataloader.batch_size = stage.batch_size // cfg.processes
    for loader in filter(None, (cfg.get(f'{split}_dataloader') for split in SPLITS)):
        loader.num_workers = 'auto'
    configs.set_training_length(cfg, epoch_count, epoch_steps, cfg.processes)
    cfg.train_cfg.val_interval = math.ceil(epoch_count / VALIDATION_COUNT)
    cfg.default_hooks.checkpoint.interval = (
        GPU_CHECKPOINT_INTERVAL if cuda_devices.count_usable_gpus() else 1
    )
    keys = (key for key in stage.overrides if key.startswith(STAGE_SETTING_PREFIXES))
    apply_cfg_options(cfg, {key: stage.overrides[key] for key in keys})
