"""A hook for distributed tests, which configs load through ``custom_imports``."""

import os
import signal
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from mmpolyp.plugin.ppg import PPGHook


@HOOKS.register_module()
class RankStateHook(Hook):
    """A hook that saves each rank's final model and PPG state as ``rank{N}.pth``.

    Args:
        kill_rank: The rank that sends itself SIGKILL after its first step, if any.
    """

    priority = 'LOWEST'

    def __init__(self, kill_rank=None):
        self.kill_rank = kill_rank

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.rank == self.kill_rank:
            os.kill(os.getpid(), signal.SIGKILL)

    def after_train(self, runner):
        state = dict(runner.model.module.state_dict())
        for hook in runner.hooks:
            if isinstance(hook, PPGHook):
                state.update(hook.memory.state_dict(), record_count=torch.tensor(len(hook.records)))
        torch.save(state, Path(runner.work_dir, f'rank{runner.rank}.pth'))
