"""The hook that schedules the linear probe during pre-training, and logs its AP."""

import time
from typing import Any

from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmpolyp.checkpoints.contents import get_normalisation, get_preprocessor_cfg
from mmpolyp.plugin.engine.precision import unwrap_model
from mmpolyp.plugin.probe.dataset import ProbeDataset

MAX_PROBE_COUNT = 100  # in one run, besides the first and the last


@HOOKS.register_module()
class ProbeHook(Hook):
    """A hook that logs ``probe/AP``, a linear probe's AP for lesion against background.

    ``probe/start_AP`` is the value for the initial weights. It is stored in checkpoints, so a
    resumed run logs it if the hook was present from the start. The probe runs before the first step
    and after the last, and between them as often as ``time_share`` allows. It does not affect
    training.

    Args:
        labelled: A COCO file. Use the training split, never the test split.
        images: The maximum number of images. Only images with a lesion are used.
        size: The edge length of the images, in pixels.
        time_share: The maximum fraction of the run's time for probing, including the first and
            the last probe.
    """

    def __init__(
        self,
        labelled: str = 'data/labelled/train.json',
        images: int = 100,
        size: int = 224,
        time_share: float = 0.04,
    ) -> None:
        self.start_time = time.monotonic()
        self.dataset = ProbeDataset(labelled, images, size)
        self.max_time_fraction = time_share
        self.total_probe_seconds = time.monotonic() - self.start_time
        self.last_probe_seconds = 0.0
        self.initial_ap: float | None = None

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self.initial_ap = checkpoint.get('probe_start_AP') if runner._resume else None

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint['probe_start_AP'] = self.initial_ap

    @master_only
    def before_train(self, runner: Runner) -> None:
        self._run_probe(runner, runner.iter)

    @master_only
    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        step = runner.iter + 1
        budget_seconds = self.max_time_fraction * (time.monotonic() - self.start_time)
        # Reserve time for two probes: this one, and the one after the last step.
        is_within_budget = self.total_probe_seconds + 2 * self.last_probe_seconds <= budget_seconds
        is_due = step - self.last_probe_step >= runner.max_iters / MAX_PROBE_COUNT
        if step == runner.max_iters or (is_within_budget and is_due):
            self._run_probe(runner, step)

    def _run_probe(self, runner: Runner, step: int) -> None:
        """Evaluate the backbone after ``step`` training steps, and log the result."""
        probe_start_time = time.monotonic()
        backbone = unwrap_model(runner.model).backbone
        backbone.eval()
        ap = self.dataset.evaluate_backbone(
            backbone, get_normalisation(get_preprocessor_cfg(runner.cfg))
        )
        backbone.train()
        if step == 0:
            self.initial_ap = ap
        scalars, initial_ap_text = {'probe/AP': ap}, 'not probed'
        if self.initial_ap is not None:  # None if the hook was added to a resumed run
            scalars['probe/start_AP'] = self.initial_ap
            initial_ap_text = f'{100 * self.initial_ap:.1f}'
        runner.visualizer.add_scalars(scalars, step=step)
        runner.logger.info(
            f'Probe at step {step}: AP {100 * ap:.1f}, initial weights {initial_ap_text}'
        )
        self.last_probe_step, self.last_probe_seconds = step, time.monotonic() - probe_start_time
        self.total_probe_seconds += self.last_probe_seconds
