"""Resumable training and evaluation jobs, each with a work directory and a cached result."""

import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

from mmengine.config import Config

from mmpolyp.plugin.compat import cuda_devices
from mmpolyp.plugin.compat.timm_normalisation import apply_timm_normalisation
from mmpolyp.training import configs, runner
from mmpolyp.training.backbone_conversion import convert_to_backbone_file
from mmpolyp.training.result_cache import run_cached
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import write_atomically

CONFIG_FILE = 'config.py'
# A measurement has this many epochs, of one step on a CPU. A GPU needs more steps to warm up, and
# to empty its workers' queues.
MEASURED_EPOCHS, MEASURED_GPU_EPOCH_STEPS = 4, 25
MAX_CPU_MEASUREMENT_SECONDS = 15


@cache
def _open_devnull() -> TextIO:
    return open(os.devnull, 'w')


@contextmanager
def suppress_console_log(cfg: Config | None = None) -> Iterator[None]:
    """Discard standard output, so that the log of ``cfg`` goes only to its work directory."""
    if cfg is not None:
        cfg.experiment_name = uuid.uuid4().hex[:8]  # mmengine reuses loggers and state by this name
    with redirect_stdout(_open_devnull()):
        yield


def save_config(cfg: Config, path: Path) -> None:
    """Write a config that ``tools/train.py`` can run."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(cfg.pretty_text, encoding='utf-8')


def _launch_training(cfg: Config, process_count: int) -> None:
    """Train in this process, or with torchrun if ``process_count`` is over 1."""
    if process_count <= 1:
        with suppress_console_log(cfg):
            runner.run_training(cfg)
        return
    config_path = Path(cfg.work_dir, '.launched.py')
    save_config(cfg, config_path)
    torchrun = ['-m', 'mmpolyp.cli.launch', '--standalone', f'--nproc_per_node={process_count}']
    train_command = ['-m', 'mmpolyp', 'train', str(config_path), '--launcher=pytorch']
    process = subprocess.run([sys.executable, *torchrun, *train_command], stdout=_open_devnull())
    if process.returncode:
        raise MMPolypError(
            f'training failed with exit status {process.returncode}; see the log in {cfg.work_dir}'
        )


def train_or_resume(
    work_directory: Path,
    cfg: Config,
    process_count: int = 1,
    time_limit_seconds: float | None = None,
) -> Path:
    """Train ``cfg`` or resume it, unless it has finished, and return the last checkpoint.

    ``time_limit_seconds`` may shorten the schedule. The saved ``config.py`` then has the number of
    epochs that were run.
    """

    def train_model() -> str:
        apply_timm_normalisation(
            cfg
        )  # before saving: a resumed run no longer names its initial weights
        save_config(cfg, work_directory / CONFIG_FILE)
        resume = has_checkpoint(work_directory)
        launch_cfg = _copy_config(cfg, work_dir=str(work_directory), resume=resume)
        if resume:
            launch_cfg.load_from = str(find_last_checkpoint(work_directory))
            launch_cfg.model.backbone.init_cfg = None  # the initial weights may have moved since
        job_name = '/'.join(work_directory.parts[-2:])
        launch_cfg.default_hooks.progress = dict(type='ProgressHook', name=job_name)
        if time_limit_seconds is not None:
            launch_cfg.default_hooks.limit = dict(type='TimeLimitHook', seconds=time_limit_seconds)
        _launch_training(launch_cfg, process_count)
        checkpoint, final_cfg = find_last_checkpoint(work_directory), Config(cfg.to_dict())
        final_cfg.train_cfg.max_epochs = _parse_epoch(checkpoint)
        save_config(final_cfg, work_directory / CONFIG_FILE)
        return checkpoint.name

    return work_directory / run_cached(work_directory, train_model)


def measure_step_seconds(cfg: Config) -> float:
    """Train ``cfg`` briefly in this process, and return the time of a step. Nothing is saved."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as work_directory:
        cfg = _copy_config(cfg, work_dir=work_directory)
        cfg.default_hooks.checkpoint = None
        runner.remove_loops(cfg, 'val')
        if cuda_devices.count_usable_gpus():
            configs.set_training_length(cfg, MEASURED_EPOCHS, MEASURED_GPU_EPOCH_STEPS)
        else:
            configs.set_training_length(cfg, MEASURED_EPOCHS, 1)
            cfg.default_hooks.limit = dict(
                type='TimeLimitHook', seconds=MAX_CPU_MEASUREMENT_SECONDS
            )
        with suppress_console_log(cfg):
            step_times, _ = runner.run_training(cfg).message_hub.get_scalar('train/time').data
    return float(step_times[len(step_times) // 2 :].mean())  # the first half is the warm-up


def has_checkpoint(work_directory: Path) -> bool:
    """Return whether training has saved an epoch in ``work_directory``."""
    return any(work_directory.glob('epoch_*.pth'))


def _parse_epoch(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix('epoch_'))


def find_last_checkpoint(work_directory: Path) -> Path:
    """Return the checkpoint of the highest epoch. ``work_directory`` must contain one."""
    return max(work_directory.glob('epoch_*.pth'), key=_parse_epoch)


def ensure_backbone_file(checkpoint: Path) -> Path:
    """Return the ``backbone.pth`` beside a pre-training checkpoint, writing it if it is missing."""
    backbone_path = checkpoint.with_name('backbone.pth')
    if not backbone_path.exists():
        convert_to_backbone_file(checkpoint, backbone_path)
    return backbone_path


def evaluate_checkpoint(
    cfg: Config, checkpoint: Path, gt_path: Path
) -> tuple[dict[str, float], Path]:
    """Evaluate a finished run's checkpoint on the COCO file ``gt_path``, with a cached result.

    Returns:
        The metrics by name, and the path of the detections.
    """
    work_directory = checkpoint.parent / f'on_{gt_path.stem}'
    detections_path = work_directory / 'detections.json'

    def compute_metrics() -> dict[str, float]:
        test_cfg = _copy_config(
            cfg, work_dir=str(work_directory), load_from=str(checkpoint), labelled=None
        )
        test_cfg.test_dataloader.dataset.ann_file = str(gt_path)
        test_cfg.test_evaluator = dict(type='LesionMetric', outfile=str(detections_path))
        with suppress_console_log(test_cfg):
            metrics = runner.run_testing(test_cfg)
        return {name.removeprefix('lesion/'): value for name, value in metrics.items()}

    return run_cached(work_directory, compute_metrics), detections_path


def _copy_config(cfg: Config, **overrides: object) -> Config:
    return Config({**cfg.to_dict(), **overrides}, format_python_code=False)
