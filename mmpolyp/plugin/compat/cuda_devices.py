"""Detection of GPUs that the installed torch cannot use. ``is_available`` is true for them too."""

from functools import cache

import torch


def has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Return whether a build for ``architectures``, such as 'sm_80', runs on ``capability``.

    Machine code runs on its major version from its minor one, and PTX on every later GPU.
    """
    for architecture in architectures:
        kind, _, version = architecture.partition('_')
        built = divmod(int(version.rstrip('af')), 10)
        if built <= capability and (kind == 'compute' or built[0] == capability[0]):
            return True
    return False


@cache
def find_unsupported_gpus() -> list[int]:
    """Return the indices of the visible NVIDIA GPUs for which torch has no kernels."""
    if not (torch.version.cuda and torch.cuda.is_available()):
        return []
    architectures = torch.cuda.get_arch_list()
    return [
        index
        for index in range(torch.cuda.device_count())
        if not has_kernels(torch.cuda.get_device_capability(index), architectures)
    ]


def count_usable_gpus() -> int:
    """Count the GPUs before the first unsupported one, since rank K trains on GPU K."""
    visible_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return min(find_unsupported_gpus(), default=visible_count)
