"""Prototype-based pseudo-label generation: Zhang et al., MICCAI 2023, section 2.2."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine.registry import HOOKS, MODELS
from mmengine.runner import Runner

from mmpolyp.plugin.engine.precision import unwrap_model
from mmpolyp.plugin.ppg.batch_inference import FLIP_AXES, BatchPredictor
from mmpolyp.plugin.ppg.extensions import PPGExtensions
from mmpolyp.plugin.ppg.features import build_feature_extractor
from mmpolyp.plugin.ppg.labeller import PseudoLabeller
from mmpolyp.plugin.ppg.memory_initialisation import fill_memory, gather_features
from mmpolyp.plugin.ppg.pipelines import get_inference_pipeline
from mmpolyp.plugin.ppg.rounds import PseudoLabelHook


@HOOKS.register_module()
class PPGHook(PseudoLabelHook):
    """PPG for any mmdet detector. It adds no parameters, so the weights load without it.

    After the warm-up, a memory bank holds features f of labelled lesions, whose mean is the
    prototype p_c of class c. The loss becomes ``L_det + lambda_cc * L_cc``, where L_cc pulls f to
    p_c. A detection in the pool with a score over tau_u takes the class of the most similar
    prototype, and becomes a pseudo-label if that similarity is over tau_s.

    Example:
        ``custom_hooks = [dict(type='PPGHook', unlabelled='my_frames/')]``

    Args:
        unlabelled, warmup, rounds, ratio, withheld: As in ``PseudoLabelHook``.
        score_thr: tau_u.
        similarity_thr: tau_s. None is the paper's ablation, without the memory bank and L_cc.
        loss_weight: lambda_cc.
        memory: Keyword arguments of ``PPGMemoryBank``.
        classifier: Name of the classification layer, whose input is the paper's f. By default, f is
            sampled from the input of the detector's head, which needs no layer name.
        extensions: Fields of ``PPGExtensions``, the settings that the paper does not have.
    """

    extensions: PPGExtensions

    def __init__(
        self,
        unlabelled: str,
        warmup: float = 1 / 3,
        rounds: int = 4,
        ratio: float = 1.0,
        score_thr: float = 0.5,
        similarity_thr: float | None = 0.5,
        loss_weight: float = 0.5,
        memory: dict | None = None,
        classifier: str | None = None,
        withheld: str | None = None,
        extensions: dict | None = None,
    ) -> None:
        settings = PPGExtensions.from_config(extensions or {})
        super().__init__(unlabelled, warmup, rounds, ratio, withheld, settings)
        self.selector = settings.build_selector(score_thr, similarity_thr)
        self.loss_weight, self.classifier_name = loss_weight, classifier
        self.memory_config = memory or {}
        self.memory: Any = None
        self.forward_hooks = ExitStack()

    def build_labeller(self, runner: Runner) -> PseudoLabeller:
        detector = unwrap_model(runner.model)
        self.predictor = BatchPredictor(
            detector=detector,
            pipeline=self.extensions.label_pipeline or get_inference_pipeline(runner.cfg),
            flip_count=len(FLIP_AXES) if self.extensions.flips else 1,
            worker_count=runner.train_dataloader.num_workers,
        )
        if self.selector.similarity_thr is not None:
            self.attach_memory(detector)
        return PseudoLabeller(
            classes=self.classes,
            predictors=[self.predictor],
            selector=self.selector,
            memory=self.memory,
            negative_ratio=self.extensions.clean_ratio,
        )

    def attach_memory(self, detector: Any) -> None:
        """Build the memory bank, and register the forward hooks that compute f and L_cc."""
        self.extract_features = build_feature_extractor(detector, self.classifier_name)
        self.predictor.feature_extractor = self.extract_features
        self.forward_hooks.callback(self.extract_features.close)
        [(_, features)] = self.predictor.extract_features({self.example_path: torch.zeros(0, 4)})
        sizes = dict(num_classes=len(self.classes), dim=features.shape[1])
        self.memory = MODELS.build({'type': 'PPGMemoryBank', **self.memory_config, **sizes})
        handle = detector.register_forward_hook(self.add_clustering_loss, with_kwargs=True)
        self.forward_hooks.enter_context(handle)

    def prepare_round(self, runner: Runner, rng: np.random.Generator) -> None:
        if self.memory and (self.extensions.refill or not self.current_round):
            fill_memory(self.memory, self.predictor, runner.train_dataloader.dataset, rng)

    def add_clustering_loss(self, detector: Any, args: tuple, kwargs: dict, losses: Any) -> None:
        """Add ``loss_cluster`` and update the memory bank, from ground-truth boxes only."""
        if kwargs.get('mode') != 'loss' or not self.current_round:
            return
        gt_instances = [
            sample.gt_instances[:0] if sample.get('pseudo') else sample.gt_instances
            for sample in kwargs['data_samples']
        ]
        gt_boxes = [get_box_tensor(instances.bboxes) for instances in gt_instances]
        gt_labels = torch.cat([instances.labels for instances in gt_instances])  # (N,)
        features = self.extract_features(gt_boxes)  # (N, D)
        losses['loss_cluster'] = self.loss_weight * self.memory.loss(features, gt_labels)
        self.memory.update(*gather_features(features, gt_labels))

    def after_train(self, runner: Runner) -> None:
        self.forward_hooks.close()

    def get_state(self) -> dict[str, Any]:
        if not self.memory:
            return super().get_state()
        memory_state = {'memory': self.memory.state_dict(), 'classifier': self.classifier_name}
        return super().get_state() | memory_state

    def load_state(self, runner: Runner, state: dict[str, Any]) -> None:
        super().load_state(runner, state)
        if not (self.memory and self.current_round):
            return
        if 'classifier' in state and state['classifier'] == self.classifier_name:
            self.memory.load_state_dict(state['memory'])
        else:  # the checkpoint's vectors are from another layer
            rng = np.random.default_rng(runner.seed)
            fill_memory(self.memory, self.predictor, runner.train_dataloader.dataset, rng)
