"""Device and precision selection, with mocked GPUs. The fp16 tests run unmocked on the CPU."""

import os

import pytest
import torch
from mmengine.device import get_device
from mmengine.device import utils as device_utils
from mmengine.runner import Runner

from helpers.references import pool_reference_pyramid
from helpers.training import build_tiny_config, get_logged_values, load_weights_only, run_training
from mmpolyp.plugin.compat import distributed
from mmpolyp.plugin.compat.cuda_devices import count_usable_gpus, has_kernels
from mmpolyp.plugin.compat.policy_scope import enter_policy_scope
from mmpolyp.plugin.engine import precision as precision_module
from mmpolyp.plugin.engine.precision import FastOptimWrapper, has_bf16, select_training_precision
from mmpolyp.plugin.fpsiam import FPSiamNeck
from mmpolyp.training import environment_check
from mmpolyp.utils.errors import MMPolypError

requires_cpu_fp16 = pytest.mark.skipif(
    torch.__version__ < '2.3', reason='torch < 2.3 has fp16 AMP only on a GPU'
)


def test_gpus_with_outdated_driver_are_excluded_and_reported(monkeypatch):
    def raise_driver_error():
        raise RuntimeError('The NVIDIA driver on your system is too old (found version 11040).')

    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 2)  # the driver's count
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: False)
    monkeypatch.setattr(torch.cuda, 'init', raise_driver_error)
    assert count_usable_gpus() == 0
    cuda, cpu = environment_check.check_training()
    assert 'too old' in cuda.result and 'update the NVIDIA driver' in cuda.fix
    assert cpu.name == 'cpu' and not cpu.fix


def test_doctor_reports_conflicting_onnx_runtime_builds(monkeypatch):
    monkeypatch.setattr(
        environment_check,
        'get_installed_version',
        lambda name: '1.21' if 'onnxruntime' in name else None,
    )
    *_, cpu, gpu, conflict = environment_check.check_versions()
    assert (cpu.name, gpu.name) == ('onnxruntime', 'onnxruntime-gpu')
    assert 'pip uninstall onnxruntime onnxruntime-gpu' in conflict.fix


def test_policy_scope_replaces_mps_with_cpu(labelled, tmp_path, monkeypatch):
    monkeypatch.setattr(device_utils, 'DEVICE', 'mps')
    runner = Runner.from_cfg(build_tiny_config('realtime_n', labelled, tmp_path))
    assert next(runner.model.parameters()).device.type == 'cpu'
    assert get_device() == 'mps'  # restored outside the policy scope


@pytest.mark.parametrize(('capability', 'precision'), [((7, 5), 'fp16'), ((8, 0), 'bf16')])
def test_auto_precision_depends_on_cuda_capability(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, 'get_device_capability', lambda _: capability)
    has_bf16.cache_clear()
    assert select_training_precision(torch.device('cuda')) == precision
    has_bf16.cache_clear()


@requires_cpu_fp16
def test_loss_scaling_prevents_underflow_and_skips_overflow():
    weight = torch.nn.Parameter(torch.zeros(1))
    wrapper = FastOptimWrapper('fp16', optimizer=torch.optim.SGD([weight], lr=1))
    for gradient in (2**-30, 2**4):  # underflows in fp16 unless scaled; overflows once scaled
        wrapper.update_params(weight.half().float().sum() * gradient)
    assert weight.item() == -(2**-30) and wrapper.scaler.get_scale() == 2**15
    for precision in ('fp16', 'fp32'):
        resumed = FastOptimWrapper(precision, optimizer=torch.optim.SGD([weight], lr=1))
        resumed.load_state_dict(wrapper.state_dict())
        assert precision == 'fp32' or resumed.scaler.get_scale() == 2**15


@requires_cpu_fp16
def test_fused_pyramid_does_not_overflow_fp16():
    torch.manual_seed(0)
    neck = FPSiamNeck([2, 2], 2, hid_channels=2, out_channels=2)
    maps = [torch.rand(1, 2, size, size) * 100 for size in (56, 28)]  # sums exceed fp16
    with torch.autocast('cpu', torch.float16):
        vectors = neck.pool([level.half() for level in maps])
    torch.testing.assert_close(vectors, pool_reference_pyramid(neck, maps), atol=0.1, rtol=0.01)


@requires_cpu_fp16
@pytest.mark.parametrize('name', ['fpsiam_r50', 'hsl_r50', 'realtime_n'])
def test_fp16_loss_matches_fp32(labelled, tmp_path, name):
    losses = []
    for precision in ('fp32', 'fp16'):
        options = {'optim_wrapper.precision': precision}
        options['train_dataloader.sampler'] = dict(type='VideoBalancedSampler', epoch_size=8)
        options['optim_wrapper.optimizer.lr'] = 0  # a skipped fp16 step would change the loss
        losses.append(
            get_logged_values(
                run_training(build_tiny_config(name, labelled, tmp_path / precision, options)),
                'loss',
            )
        )
    assert losses[1] == pytest.approx(losses[0], rel=0.03, abs=0.01)
    assert load_weights_only(tmp_path / 'fp16/epoch_1.pth')['optimizer']['loss_scaler']['scale'] > 1


@pytest.mark.parametrize(
    ('capability', 'expected'),
    [((6, 1), False), ((7, 0), False), ((8, 9), True), ((10, 0), False), ((13, 0), True)],
)
def test_gpu_support_follows_cuda_compatibility_rules(capability, expected):
    assert has_kernels(capability, ['sm_75', 'sm_80', 'sm_90a', 'compute_120']) == expected


def test_ranks_with_mixed_cards_agree_on_fp16(monkeypatch):
    monkeypatch.setattr(precision_module, 'all_gather_object', lambda _: ['bf16', 'fp16'])
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)
    assert FastOptimWrapper(optimizer=optimizer).precision == 'fp16'


@pytest.mark.parametrize('launcher', ['slurm', 'pytorch', 'mpi'])
def test_launcher_outside_its_environment_is_refused(labelled, tmp_path, launcher):
    with pytest.raises(MMPolypError, match=f'--launcher {launcher}: start this command with'):
        Runner.from_cfg(build_tiny_config('realtime_n', labelled, tmp_path, {'launcher': launcher}))


def test_slurm_jobs_get_different_ports(monkeypatch):
    ports = []
    monkeypatch.setattr(
        distributed, 'original_init_dist', lambda *_, **__: ports.append(os.environ['MASTER_PORT'])
    )
    for job_id in ('4711', '4712'):
        monkeypatch.setattr(os, 'environ', {'SLURM_PROCID': '0', 'SLURM_JOB_ID': job_id})
        with enter_policy_scope():
            distributed.init_dist('slurm')
    assert len(set(ports)) == 2
