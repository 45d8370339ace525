"""The parameter count and the frame rate of a trained detector, in PyTorch."""

from pathlib import Path

import torch
from mmengine import DefaultScope
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DATASETS, MODELS
from mmengine.runner.checkpoint import CheckpointLoader

from mmpolyp.evaluation.comparison.runs import ModelCost
from mmpolyp.plugin.compat.policy_scope import enter_policy_scope
from mmpolyp.plugin.engine.config_completion import infer_num_classes
from mmpolyp.training.speed import SAMPLE_FRAME_COUNT, describe_processor, measure_frame_rate


def measure_model_cost(cfg: Config, checkpoint: Path) -> ModelCost:
    """Count the parameters, and time ``test_step`` on single images from the config's test set.

    The duration of NMS depends on the weights, so a deleted ``checkpoint`` gives no frame rate.
    """
    is_gpu = torch.cuda.is_available()
    device = f'{describe_processor(is_gpu)}, PyTorch, fp32'
    infer_num_classes(cfg)
    with enter_policy_scope(), DefaultScope.overwrite_default_scope(cfg.default_scope):
        model = revert_sync_batchnorm(MODELS.build(cfg.model))
        model.eval()  # not chained: some of mmdet's detectors return None here
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        if not checkpoint.exists():
            return ModelCost(parameter_count, None, device)
        weights = CheckpointLoader.load_checkpoint(str(checkpoint), 'cpu')['state_dict']
        model.load_state_dict(weights, strict=False)
        model.to('cuda' if is_gpu else 'cpu')
        dataset = DATASETS.build(cfg.test_dataloader.dataset)
        indices = range(min(len(dataset), SAMPLE_FRAME_COUNT))
        batches = [pseudo_collate([dataset[index]]) for index in indices]
        with torch.no_grad():
            rate = measure_frame_rate(
                lambda batch: model.test_step(batch)[0].pred_instances.cpu(), batches
            )
    return ModelCost(parameter_count, rate, device)
