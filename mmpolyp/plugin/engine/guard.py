"""Sanity checks for training and testing: NaN loss, and mismatched weights or classes."""

import math
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmpolyp.checkpoints.contents import (
    describe_normalisation_mismatch,
    extract_prefixed_weights,
    extract_state_dict,
    get_normalisation,
    get_preprocessor_cfg,
)
from mmpolyp.plugin.compat.weights import describe_weight_mismatch, find_added_layer_keys
from mmpolyp.plugin.engine.precision import unwrap_model
from mmpolyp.plugin.models.collapse import CollapseMonitor
from mmpolyp.utils.errors import MMPolypError


def check_classes(model_classes: Any, dataset: Any) -> None:
    """Raise ``MMPolypError`` if both class lists are known, and differ in names or order."""
    if isinstance(dataset.metainfo, list):  # mmdet's ConcatDataset of different files
        for part in dataset.datasets:
            check_classes(model_classes, part)
        return
    dataset_classes = dataset.metainfo.get('classes')
    if model_classes and dataset_classes and list(model_classes) != list(dataset_classes):
        source = getattr(dataset, 'source', 'the dataset')
        raise MMPolypError(
            f'{source} has the classes {list(dataset_classes)}, but the model has '
            f'{list(model_classes)}'
        )


@HOOKS.register_module()
class GuardHook(Hook):
    """A hook that stops on a non-finite loss, or mismatched weights, normalisation or classes.

    It also stops if a logged ``spread`` shows collapse. Training may start from a checkpoint with a
    different head or normalisation. Testing and resuming may not.
    """

    priority = 'HIGHEST'

    def __init__(self) -> None:
        self.test_error: str | None = 'there is no checkpoint to test'  # raised in before_test
        self.checkpoint_classes = None
        self.collapse_monitor = CollapseMonitor()

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        model, weights = unwrap_model(runner.model), extract_state_dict(checkpoint)
        source = runner._load_from or 'the last checkpoint'
        backbone_weights = extract_prefixed_weights('backbone.', weights)
        added_keys = find_added_layer_keys(model.backbone)
        if mismatch := describe_weight_mismatch(
            model.backbone, backbone_weights, optional_keys=added_keys
        ):
            raise MMPolypError(
                f'{source} does not match the backbone: {mismatch}. Pass weights from mmpolyp '
                'convert as model.backbone.init_cfg.checkpoint'
            )
        mismatch = describe_weight_mismatch(model, weights)
        mismatch = mismatch or describe_normalisation_mismatch(checkpoint, runner.cfg)
        self.test_error = mismatch and f'{source} does not match the model: {mismatch}'
        if self.test_error and runner._resume:
            raise MMPolypError(self.test_error)
        self.checkpoint_classes = checkpoint.get('meta', {}).get('dataset_meta', {}).get('classes')

    def before_test(self, runner: Runner) -> None:
        check_classes(self.checkpoint_classes, runner.test_dataloader.dataset)
        if self.test_error:
            raise MMPolypError(self.test_error)

    def before_train(self, runner: Runner) -> None:
        self.test_error, self.checkpoint_classes = None, None
        expected = getattr(unwrap_model(runner.model).backbone, 'pretrained_normalisation', None)
        actual = get_normalisation(get_preprocessor_cfg(runner.cfg))
        if expected and expected != actual:
            raise MMPolypError(
                f'the backbone was pre-trained on pixels normalised as {expected}, but '
                f'model.data_preprocessor has {actual}; set it to the same values'
            )
        if runner.val_loop:
            train_classes = runner.train_dataloader.dataset.metainfo.get('classes')
            check_classes(train_classes, runner.val_dataloader.dataset)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not math.isfinite(outputs['loss'].item()):
            loss_names = [name for name, value in outputs.items() if not torch.isfinite(value)]
            raise MMPolypError(
                f'the loss is not finite at step {runner.iter + 1} ({", ".join(loss_names)}); '
                "lower the learning rate, or set optim_wrapper.precision='fp32'"
            )
        if 'spread' in outputs:
            self.collapse_monitor.update(outputs['spread'].item())
