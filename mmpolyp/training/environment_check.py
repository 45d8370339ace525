"""Checking package versions, ops and devices: ``mmpolyp doctor``."""

from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from mmpolyp.utils.errors import summarise_exception


class EnvironmentCheck(NamedTuple):
    """The result of one check. ``fix`` is the remedy if the check failed, and otherwise None."""

    name: str
    result: str
    fix: str | None = None


def get_installed_version(name: str) -> str | None:
    """Return a distribution's version, or None if it is not installed."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


# For a required distribution, others that satisfy the requirement.
ALTERNATIVE_DISTRIBUTIONS = {
    'mmcv-lite': ('mmcv',),
    'mmengine': ('mmengine-lite',),  # conda-forge's
    'opencv-python-headless': ('opencv-python', 'opencv-contrib-python', 'opencv'),
}
COMPILED_MMCV_VERSIONS = SpecifierSet('>=2.0.1,<2.2')
ONNXRUNTIME_BUILDS = ('onnxruntime', 'onnxruntime-gpu')  # extras, for ``detect --device``


def check_versions() -> Iterator[EnvironmentCheck]:
    """Check that each required package is installed in a compatible version."""
    compiled_mmcv = get_installed_version('mmcv')
    for requirement in map(Requirement, metadata.requires('mmpolyp') or ()):
        if requirement.marker and not requirement.marker.evaluate({'extra': ''}):
            continue
        candidates = (*ALTERNATIVE_DISTRIBUTIONS.get(requirement.name, ()), requirement.name)
        name = next(filter(get_installed_version, candidates), requirement.name)
        version = get_installed_version(name)
        specifier = COMPILED_MMCV_VERSIONS if name == 'mmcv' else requirement.specifier
        is_compatible = version and specifier.contains(version, prereleases=True)
        if requirement.name == 'mmengine' and version and compiled_mmcv:
            is_compatible = True  # 0.10 works in an environment that has a compiled mmcv
        fix = None if is_compatible else f"pip install '{requirement.name}{requirement.specifier}'"
        yield EnvironmentCheck(name, version or 'missing', fix)
    if compiled_mmcv and get_installed_version('mmcv-lite'):
        fix = 'their files conflict: pip uninstall mmcv-lite mmcv, then reinstall mmcv'
        yield EnvironmentCheck('mmcv and mmcv-lite', 'both installed', fix)
    if version := get_installed_version('mmselfsup'):
        is_compatible = (compiled_mmcv or get_installed_version('mmcv-lite') or '').startswith(
            '2.0'
        )
        fix = None if is_compatible else 'mmselfsup requires mmcv 2.0: pip install mmcv-lite==2.0.1'
        yield EnvironmentCheck('mmselfsup', version, fix)
    builds = {
        name: version for name in ONNXRUNTIME_BUILDS if (version := get_installed_version(name))
    }
    for name, version in builds.items():
        yield EnvironmentCheck(name, version)
    if len(builds) > 1:
        fix = f'their files conflict: pip uninstall {" ".join(builds)}, then reinstall one'
        yield EnvironmentCheck('ONNX Runtime', 'two builds installed', fix)


def check_training() -> Iterator[EnvironmentCheck]:
    """Check that the plugin imports, and that NMS and RoIAlign run on each device."""
    try:
        import torch

        from mmpolyp.plugin.compat.cuda_devices import find_unsupported_gpus
        from mmpolyp.plugin.compat.ops import HAS_COMPILED_OPS
        from mmpolyp.plugin.engine.precision import select_training_precision
    except Exception as error:
        result = f'{type(error).__name__}: {error}'
        yield EnvironmentCheck('plugin', result, 'reinstall mmpolyp with its dependencies')
        return
    from mmcv.ops import nms, roi_align

    gpu_devices = [f'cuda:{index}' for index in range(torch.cuda.device_count())]
    try:
        if gpu_devices:  # the driver may list devices that CUDA cannot initialise
            torch.cuda.init()
    except RuntimeError as error:
        result = f'initialisation failed, so training uses the CPU: {summarise_exception(error)}'
        fix = f'update the NVIDIA driver for CUDA {torch.version.cuda}, or install an older torch'
        yield EnvironmentCheck('cuda', result, fix)
        gpu_devices = []
    for device in map(torch.device, ['cpu', *gpu_devices]):
        name = torch.cuda.get_device_name(device) if device.type == 'cuda' else 'CPU'
        if device.index in find_unsupported_gpus():
            result = f'{name}: this torch has no kernels for it, so it is not used'
            yield EnvironmentCheck(str(device), result, 'install a torch build that supports it')
            continue
        try:
            roi = torch.tensor([[0.0, 0, 0, 2, 2]], device=device)
            nms(roi[:, 1:], roi[:, 0], 0.5)
            roi_align(roi.new_ones(1, 1, 4, 4), roi, (1, 1))
        except Exception as error:
            package = 'mmcv' if HAS_COMPILED_OPS else 'torchvision'
            fix = f'install the {package} built for this torch'
            yield EnvironmentCheck(str(device), f'{name}: {error}', fix)
        else:
            precision = select_training_precision(device)
            ops_package = 'mmcv' if HAS_COMPILED_OPS else 'mmpolyp'
            result = f'{name}, trains in {precision}; ops from {ops_package}'
            yield EnvironmentCheck(str(device), result)


def check_environment() -> list[EnvironmentCheck]:
    """Run all checks: first the packages, then the devices."""
    return [*check_versions(), *check_training()]
