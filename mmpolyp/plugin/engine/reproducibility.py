"""Random seeding that makes a run resumed at an epoch boundary equal an uninterrupted run."""

import random

import numpy as np
import torch
from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.registry import FUNCTIONS, HOOKS
from mmengine.runner import Runner


@FUNCTIONS.register_module()
def keep_torch_seed(worker_id: int) -> None:
    """Do nothing, as a ``worker_init_fn``, so that workers keep torch's per-epoch seeds.

    mmengine's default function would give a worker the same seed in every epoch.
    """


@HOOKS.register_module()
class RepeatableHook(Hook):
    """A hook that derives each epoch's seed from the run's seed, so that no RNG state is saved.

    Data loader workers are reproducible too if they are not persistent and use ``keep_torch_seed``.
    """

    priority = 'VERY_HIGH'

    def before_train_epoch(self, runner: Runner) -> None:
        seed_sequence = np.random.SeedSequence([runner.seed, runner.rank, runner.iter])
        seed = int(seed_sequence.generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def after_train_epoch(self, runner: Runner) -> None:
        # Without SyncBN, BatchNorm statistics differ between ranks, and only rank 0's are saved.
        for buffer in runner.model.buffers() if runner.distributed else ():
            broadcast(buffer)
