import pytest

from mmpolyp.plugin.compat import cuda_devices


@pytest.fixture
def set_gpu_count(monkeypatch):
    """A function that sets how many GPUs the workflows detect. The count starts at 0."""

    def set_count(count):
        monkeypatch.setattr(cuda_devices, 'count_usable_gpus', lambda: count)

    set_count(0)
    return set_count
