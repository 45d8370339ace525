"""Distributed training: DDP and SyncBN on CPUs with gloo, launchers, and gathering of results."""

import os
from typing import Any
from unittest import mock

import timm.layers
import torch
from mmengine.device import get_device
from mmengine.dist import dist as dist_module
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.runner import runner as runner_module

from mmpolyp.plugin.compat.policy_scope import is_in_policy_scope, make_scoped_patch
from mmpolyp.utils.errors import MMPolypError

# For each launcher, the program that starts the processes, and a variable that it sets.
LAUNCHERS = {
    'pytorch': ('tools/dist_train.sh or torchrun', 'RANK'),
    'slurm': ('tools/slurm_train.sh or srun', 'SLURM_PROCID'),
    'mpi': ('mpirun', 'OMPI_COMM_WORLD_RANK'),
}
SLURM_PORTS = range(20000, 30000)  # below Linux's ephemeral ports

original_init_dist = runner_module.init_dist
original_convert_sync_batchnorm = runner_module.convert_sync_batchnorm
original_collect_results_cpu = dist_module.collect_results_cpu
original_init_ddp = MMDistributedDataParallel.__init__


def init_dist(launcher: str, **kwargs: Any) -> None:
    """Initialise the process group, with gloo on a CPU, where mmengine would set a CUDA device."""
    program, variable = LAUNCHERS.get(launcher, (None, None))
    if variable and variable not in os.environ:
        raise MMPolypError(f'--launcher {launcher}: start this command with {program}')
    if launcher == 'slurm' and is_in_policy_scope():
        # mmengine's fixed default would collide with another job on the same node.
        job_port = SLURM_PORTS[int(os.environ.get('SLURM_JOB_ID', 0)) % len(SLURM_PORTS)]
        os.environ.setdefault('MASTER_PORT', str(job_port))
    if get_device() != 'cpu':
        return original_init_dist(launcher, **kwargs)
    with mock.patch.object(torch.cuda, 'set_device'):
        return original_init_dist(launcher, **{**kwargs, 'backend': 'gloo'})


def convert_sync_batchnorm(model: torch.nn.Module, implementation: str) -> torch.nn.Module:
    """Convert BatchNorm layers to SyncBN, except on a CPU, where SyncBN cannot run.

    The policy scope uses timm's conversion: mmengine's drops the activation of ``BatchNormAct2d``.
    """
    if get_device() == 'cpu':
        return model
    if implementation == 'torch' and is_in_policy_scope():
        return timm.layers.convert_sync_batchnorm(model)
    return original_convert_sync_batchnorm(model, implementation)


def init_ddp(self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """Initialise ``MMDistributedDataParallel``, on a CPU without ``device_ids`` and SyncBN.

    The Runner always passes ``device_ids``, and torch supports both only on a GPU.
    """
    if get_device() == 'cpu':
        module = revert_sync_batchnorm(module)
        kwargs['device_ids'] = None
    original_init_ddp(self, module, *args, **kwargs)


def gather_results(results: list, size: int, tmpdir: str | None = None) -> list | None:
    """Gather a metric's results through the process group, unless a ``tmpdir`` is given.

    mmengine's default exchanges files in the working directory, which nodes may not share.
    """
    if tmpdir:
        return original_collect_results_cpu(results, size, tmpdir)
    return dist_module.collect_results_gpu(results, size)  # despite its name, also with gloo


dist_module.collect_results_cpu = make_scoped_patch(gather_results, original_collect_results_cpu)
runner_module.init_dist = init_dist
runner_module.convert_sync_batchnorm = convert_sync_batchnorm
MMDistributedDataParallel.__init__ = init_ddp
