"""Run a module on a simulated GPU: ``python -m helpers.simulated_gpu MODULE [ARGUMENT ...]``.

All tensors stay in host memory, but those that were moved to 'cuda' report that device, and follow
its rules: they do not mix with CPU tensors, do not convert to NumPy, and cannot be copied to or
from the host in a graph capture. A graph replays the recorded operators on the recorded tensors.
This finds placement errors. It says nothing about kernels, streams, memory or speed.
"""

import runpy
import sys
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CPU, GPU = torch.device('cpu'), torch.device('cuda:0')
DEVICE_ATTRIBUTES = {'device': GPU, 'is_cuda': True, 'is_cpu': False, 'get_device': 0}
CROSS_DEVICE_FUNCTIONS = {'copy_', '_has_compatible_shallow_copy_type', '__set__'}
MATRIX_FUNCTIONS = {'conv2d', 'linear', 'matmul', 'baddbmm'}
HOST_READS = {'item', 'tolist', 'nonzero', '__bool__', '__float__', '__int__', '__index__'}


def list_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if type(leaf) in (Tensor, torch.nn.Parameter)]


def get_storage(tensor):
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def is_on_gpu(tensor):
    return getattr(get_storage(tensor), 'is_on_gpu', False)


def mark_as_on_gpu(result):
    for tensor in list_tensors(result):
        get_storage(tensor).is_on_gpu = True
    return result


def compute_matrix_product(function, args, kwargs):
    """Call ``function``, in fp32 if its result is bf16, which many CPUs emulate very slowly."""
    dtypes = {tensor.dtype for tensor in list_tensors(args)}
    if not (torch.is_autocast_enabled('cpu') or dtypes == {torch.bfloat16}):
        return function(*args, **kwargs)
    with torch.autocast('cpu', enabled=False):
        return function(*tree_map_only(Tensor, Tensor.float, args), **kwargs).bfloat16()


class PlacementMode(TorchFunctionMode):
    """Tracks the device of each tensor, and raises the errors that CUDA would."""

    is_capturing = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, '__name__', '')
        name = function.__self__.__name__ if name == '__get__' else name
        if name in ('to', 'cuda', 'cpu', 'type_as') and list_tensors(args[0]):
            return self.convert_tensor(name, *args, **kwargs)
        tensors = list_tensors(args[0] if name == 'new_tensor' else (args, kwargs))
        has_gpu_input = any(map(is_on_gpu, tensors))
        if has_gpu_input and name in DEVICE_ATTRIBUTES:
            return DEVICE_ATTRIBUTES[name]
        if name in CROSS_DEVICE_FUNCTIONS or function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs)
        if has_gpu_input:
            self.check_operands(name, tensors)
        has_gpu_output = has_gpu_input
        if kwargs.get('device') is not None:
            has_gpu_output = torch.device(kwargs['device']).type == 'cuda'
            kwargs['device'] = CPU if has_gpu_output else kwargs['device']
        if has_gpu_output and name in ('tensor', 'as_tensor', 'new_tensor'):
            self.check_not_capturing(name)
        if name in MATRIX_FUNCTIONS:
            result = compute_matrix_product(function, args, kwargs)
        else:
            result = function(*args, **kwargs)
        return mark_as_on_gpu(result) if has_gpu_output else result

    def convert_tensor(self, name, tensor, *args, **kwargs):
        if name in ('cuda', 'cpu'):
            return self.convert_tensor('to', tensor, name)
        if args and isinstance(args[0], Tensor):
            args = GPU if is_on_gpu(args[0]) else args[0].device, args[0].dtype
        should_copy = kwargs.pop('copy', False)
        device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        has_gpu_output = device.type == 'cuda' if device else is_on_gpu(tensor)
        if is_transfer := has_gpu_output != is_on_gpu(tensor):
            self.check_not_capturing(name)
        result = tensor.to(
            CPU if has_gpu_output else device,
            dtype,
            copy=should_copy or is_transfer,
            memory_format=memory_format or torch.preserve_format,
        )
        return mark_as_on_gpu(result) if has_gpu_output else result

    def check_operands(self, name, tensors):
        if name in ('numpy', '__array__'):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in HOST_READS:
            self.check_not_capturing(name)
        if any(tensor.ndim and not is_on_gpu(tensor) for tensor in tensors):
            self.check_not_capturing(name)
            if not (name in ('__getitem__', '__setitem__') and is_on_gpu(tensors[0])):
                raise RuntimeError(f'{name}: expected all tensors to be on the same device')

    def check_not_capturing(self, name):
        if self.is_capturing:
            raise RuntimeError(f'{name}: operation not permitted when stream is capturing')


class SimulatedGraph(TorchDispatchMode):
    """Records operators, in place of ``torch.cuda.CUDAGraph``."""

    def __init__(self):
        super().__init__()
        self.calls, self.initial_contents = [], {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            for tensor in list_tensors(args, kwargs):
                if (storage := tensor.untyped_storage()) not in self.initial_contents:
                    self.initial_contents[storage] = storage.clone()
            outputs = operator(*args, **(kwargs or {}))
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if operator.namespace == 'aten' and not is_view:
            self.calls.append((operator, args, kwargs or {}, outputs))
        return outputs

    @contextmanager
    def capture(self, pool=None, stream=None, capture_error_mode='global'):
        """Record the block. As in CUDA, its operators take effect only in a replay."""
        try:
            with self, mock.patch.object(PlacementMode, 'is_capturing', True):
                yield
        finally:
            with torch._C.DisableTorchFunction():
                for storage, content in self.initial_contents.items():
                    storage.copy_(content)

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for operator, args, kwargs, outputs in self.calls:
                results = list_tensors(operator(*args, **kwargs))
                for output, result in zip(list_tensors(outputs), results, strict=True):
                    output.copy_(result)


def restore_storage(storage, location):
    """Mark a storage that ``torch.load`` maps to a GPU. Return None for any other location."""
    if location.startswith('cuda'):
        storage.is_on_gpu = True
        return storage


def patch_cuda_api():
    """Replace the functions of ``torch.cuda`` that would need a driver."""
    return_values = dict(
        is_available=True,
        device_count=1,
        current_device=0,
        get_device_name='Simulated GPU',
        get_device_capability=(9, 0),
        get_arch_list=['sm_90'],
        mem_get_info=(2**30, 2**30),
        memory_reserved=0,
        max_memory_allocated=0,
        get_rng_state=None,
        stream=nullcontext(),
    )
    stream = mock.Mock()
    return_values.update(Stream=stream, current_stream=stream)
    no_ops = 'init synchronize graph_pool_handle reset_peak_memory_stats set_rng_state'
    for name, value in (return_values | dict.fromkeys(no_ops.split())).items():
        setattr(torch.cuda, name, lambda *args, value=value, **kwargs: value)
    torch.cuda.default_generators = (mock.Mock(),)
    torch.accelerator.current_accelerator = lambda check_available=False: None  # no pinning
    torch.cuda.CUDAGraph, torch.cuda.graph = SimulatedGraph, SimulatedGraph.capture
    torch.serialization.register_package(0, lambda storage: None, restore_storage)
    group_tensors = torch.optim.Optimizer._group_tensors_by_device_and_dtype
    torch.optim.Optimizer._group_tensors_by_device_and_dtype = staticmethod(
        lambda *args, **kwargs: {
            (GPU, dtype): group for (_, dtype), group in group_tensors(*args, **kwargs).items()
        }
    )
    autocast = torch.autocast.__init__
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: autocast(
        self, 'cpu', *args, **kwargs
    )


if __name__ == '__main__':
    patch_cuda_api()
    sys.argv.pop(0)
    with PlacementMode():
        runpy.run_module(sys.argv[0], run_name='__main__', alter_sys=True)
