"""``num_workers='auto'``: the number of data loader workers that suits this machine."""

import cv2
import torch
from mmengine.config import Config
from mmengine.device import get_device

from mmpolyp.plugin.compat.entry_points import CONFIG_STEPS

MAX_WORKERS_PER_GPU = 12
CPU_CORES_PER_WORKER = 8  # without a GPU, the network needs most of the cores


def get_loader_worker_count() -> int:
    """Return ``num_workers`` for each training process."""
    core_count = cv2.getNumberOfCPUs()  # respects the affinity mask and cgroup limits
    if get_device() != 'cuda':
        return core_count // CPU_CORES_PER_WORKER
    return max(0, min(MAX_WORKERS_PER_GPU, core_count // torch.cuda.device_count() - 1))


def resolve_worker_counts(cfg: Config) -> None:
    """Replace ``num_workers='auto'`` in each data loader of ``cfg``."""
    for split in ('train', 'val', 'test'):
        loader_cfg = cfg.get(f'{split}_dataloader')
        if isinstance(loader_cfg, dict) and loader_cfg.get('num_workers') == 'auto':
            loader_cfg['num_workers'] = get_loader_worker_count()


CONFIG_STEPS.append(resolve_worker_counts)
