"""Training and testing a config with mmengine's Runner."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from mmpolyp.plugin.compat.policy_scope import enter_policy_scope
from mmpolyp.plugin.engine.config_completion import require_training_data
from mmpolyp.plugin.engine.precision import unwrap_model
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import lock_output_directory

LOOP_CONFIG_KEYS = {
    'train': ('train_dataloader', 'train_cfg', 'optim_wrapper', 'param_scheduler'),
    'val': ('val_dataloader', 'val_cfg', 'val_evaluator'),
}


def remove_loops(cfg: Config, *loop_names: str) -> None:
    """Remove the 'train' or 'val' loop from ``cfg``, in place, so that its data is not read."""
    cfg.update({key: None for name in loop_names for key in LOOP_CONFIG_KEYS[name]})


@contextmanager
def _open_runner(cfg: Config) -> Iterator[Runner]:
    """Build a Runner for any config, and enable mmpolyp's policies until the block ends."""
    try:
        with enter_policy_scope():
            runner = RUNNERS.build(cfg) if 'runner_type' in cfg else Runner.from_cfg(cfg)
            yield runner
    except MMPolypError as error:
        # A DataLoader worker prefixes the message with its traceback.
        raise MMPolypError(str(error).rpartition('MMPolypError: ')[2].strip()) from None
    if cfg.get('launcher', 'none') != 'none':
        _destroy_process_group(runner)


def _destroy_process_group(runner: Runner) -> None:
    """Stop gloo's threads now: one that frees a tensor at interpreter exit aborts the process."""
    torch.distributed.barrier()
    # The threads are joined only when nothing references the group, and DDP references it.
    runner.model = unwrap_model(runner.model)
    gc.collect()
    torch.distributed.destroy_process_group()


def run_training(cfg: Config, overwrite: bool = False) -> Runner:
    """Train ``cfg``, and return the Runner.

    Raises:
        MMPolypError: If ``cfg.work_dir`` has checkpoints, and neither ``cfg.resume`` nor
            ``overwrite`` is set.
    """
    require_training_data(cfg)
    with _open_runner(cfg) as runner:
        work_directory = Path(runner.work_dir)
        with lock_output_directory(work_directory, 'train') if runner.rank == 0 else nullcontext():
            has_previous_run = (work_directory / 'last_checkpoint').exists()
            if has_previous_run and not (cfg.get('resume') or overwrite):
                raise MMPolypError(
                    f'{work_directory} contains a previous run; pass --resume or --overwrite'
                )
            runner.train()
    return runner


def run_testing(cfg: Config) -> dict[str, Any]:
    """Evaluate the checkpoint ``cfg.load_from`` on the config's test data; return the metrics."""
    remove_loops(cfg, 'train', 'val')  # their data need not exist on this machine
    with _open_runner(cfg) as runner:
        return runner.test()
