"""Policy: resume in a renamed or copied work directory, and with a different world size.

mmengine stores absolute checkpoint paths, and restores the iteration count as if the total batch
size were unchanged.
"""

import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from mmengine.hooks import CheckpointHook
from mmengine.runner import EpochBasedTrainLoop, Runner
from mmengine.runner import runner as runner_module

from mmpolyp.plugin.compat.entry_points import is_plugin_runner, wrap_in_policy_scope
from mmpolyp.plugin.compat.policy_scope import make_scoped_patch

CHECKPOINT_NAME_PATTERN = re.compile(r'(?:epoch|iter)_(\d+)\.pth')

original_find_latest_checkpoint = runner_module.find_latest_checkpoint
original_resume = Runner.resume


def get_basename(path: str) -> str:
    """Return the last component of a POSIX or Windows path."""
    return PureWindowsPath(path).name


def find_latest_checkpoint(work_dir: str) -> str | None:
    """Return the latest checkpoint in ``work_dir``, even if the directory has been moved.

    mmengine follows the absolute path in ``last_checkpoint``. Here that path is followed only if
    ``work_dir`` has no checkpoints, as with ``CheckpointHook(out_dir=...)``.
    """
    # A killed process or a full disk can leave last_checkpoint empty.
    recorded_path = original_find_latest_checkpoint(work_dir) or ''
    local_path = Path(work_dir, get_basename(recorded_path))
    if local_path.is_file():
        return str(local_path)
    matches = filter(None, map(CHECKPOINT_NAME_PATTERN.fullmatch, os.listdir(work_dir)))
    if latest := max(matches, key=lambda match: int(match[1]), default=None):
        return str(Path(work_dir, latest[0]))
    return recorded_path or None


def relocate_best_checkpoints(runner: Runner) -> None:
    """Point the restored ``best_ckpt`` paths at this run's checkpoint directory.

    mmengine deletes that file when the score improves, so a copy would delete the original's.
    """
    checkpoint_directory = runner.work_dir
    for hook in runner.hooks:
        if isinstance(hook, CheckpointHook) and hook.out_dir not in (None, runner.work_dir):
            checkpoint_directory = os.path.join(hook.out_dir, Path(runner.work_dir).name)
    runtime_info = runner.message_hub.runtime_info
    for key in [key for key in runtime_info if key.startswith('best_ckpt')]:
        name = get_basename(str(runtime_info[key]))
        is_best = name.startswith('best_')
        runtime_info[key] = os.path.join(checkpoint_directory, name) if is_best else None


def rescale_iteration(runner: Runner) -> None:
    """Rescale the restored iteration, and the schedulers' position, to the current epoch length."""
    loop, runtime_info = runner.train_loop, runner.message_hub.runtime_info
    if not (isinstance(loop, EpochBasedTrainLoop) and runtime_info.get('max_iters')):
        return
    completed_epochs = loop.iter * runtime_info['max_epochs'] / runtime_info['max_iters']
    loop._iter = round(completed_epochs * len(loop.dataloader))
    schedulers = runner.param_schedulers
    for scheduler in schedulers if isinstance(schedulers, list) else ():
        if hasattr(scheduler, 'set_global_step') and not scheduler.by_epoch:
            scheduler.set_global_step(loop.iter)


def resume(runner: Runner, *args: Any, **kwargs: Any) -> None:
    """Call ``Runner.resume``, then adapt its state to this work directory and total batch size."""
    original_resume(runner, *args, **kwargs)
    relocate_best_checkpoints(runner)
    rescale_iteration(runner)


runner_module.find_latest_checkpoint = make_scoped_patch(
    find_latest_checkpoint, original_find_latest_checkpoint
)
Runner.resume = wrap_in_policy_scope(make_scoped_patch(resume, original_resume), is_plugin_runner)
