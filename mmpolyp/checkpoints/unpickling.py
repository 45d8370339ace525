"""A restricted unpickler for tensors, arrays, containers and numbers. It executes no pickled code.

``torch.load(weights_only=True)`` is not sufficient. It rejects mmengine's checkpoints, which
reference ``getattr``, and any file with a single unknown object, even if its weights are valid.
"""

import collections
import math
import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch

PLAIN_DTYPE_KINDS = 'biufcSU'  # dtype.kind of booleans, numbers and strings


class Placeholder:
    """An inert substitute for a disallowed object. It keeps the pickled ``args`` and ``state``."""

    args: tuple = ()
    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __reduce__(self) -> tuple:
        return collections.OrderedDict, ()  # so that a resumed run can be saved again

    def _ignore(self, *args: Any) -> None:
        pass

    __setitem__ = __call__ = append = extend = _ignore


def _rebuild_dtype(pickled_dtype: Placeholder) -> np.dtype:
    """Rebuild a dtype from its name and byte order only: its pickled flags can corrupt memory."""
    return np.dtype(str(pickled_dtype.args[0])).newbyteorder(pickled_dtype.state[1])


def _rebuild_scalar(pickled_dtype: Placeholder, data: bytes) -> Any:
    dtype = _rebuild_dtype(pickled_dtype)
    if dtype.kind not in PLAIN_DTYPE_KINDS:
        return Placeholder()
    return np.frombuffer(data, dtype)[0].item()


def _rebuild_array(data: bytes, pickled_dtype: Placeholder, shape: tuple, order: Any) -> Any:
    dtype = _rebuild_dtype(pickled_dtype)
    if dtype.kind not in PLAIN_DTYPE_KINDS:
        return Placeholder()
    return np.frombuffer(bytes(data), dtype).reshape(shape, order=order).copy(order)


ALLOWED_GLOBALS = {
    '_codecs.encode': lambda text, _: text.encode('latin1'),
    'builtins.bytearray': bytearray,
    'builtins.bytes': bytes,
    'builtins.complex': complex,
    'builtins.frozenset': frozenset,
    'builtins.range': range,
    'builtins.set': set,
    'builtins.slice': slice,
    'builtins.xrange': range,
    'collections.Counter': collections.Counter,
    'collections.OrderedDict': collections.OrderedDict,
    'collections.defaultdict': lambda *_: {},
    'collections.deque': collections.deque,
    'mmengine.config.config.ConfigDict': dict,
    'numpy._core.multiarray._reconstruct': lambda *_: np.empty(0),
    'numpy._core.multiarray.scalar': _rebuild_scalar,
    'numpy._core.numeric._frombuffer': _rebuild_array,
    'pathlib.PosixPath': Path,
    'pathlib.WindowsPath': Path,
    'torch.Size': torch.Size,
    'torch.device': torch.device,
    'torch._utils._rebuild_parameter': lambda tensor, *_: tensor,
    'torch._utils._rebuild_tensor': torch._utils._rebuild_tensor,
    'torch._utils._rebuild_tensor_v2': torch._utils._rebuild_tensor_v2,
}


class RestrictedUnpickler(pickle._Unpickler):
    """An unpickler that calls only ``ALLOWED_GLOBALS``, and maps other globals to ``Placeholder``.

    It extends the pure-Python unpickler, because the C one has no way to validate an array's state.
    """

    stack: list

    def find_class(self, module: str, name: str) -> Any:
        if module == 'torch' and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        module = module.replace('__builtin__', 'builtins').replace('numpy.core', 'numpy._core')
        constructor = ALLOWED_GLOBALS.get(f'{module}.{name}')
        # Return a new object on each call, because a pickle can set attributes on the result.
        if constructor is None:
            return type('Placeholder', (Placeholder,), {})
        return lambda *args: constructor(*args)

    def _load_build(self) -> None:
        """Handle the BUILD opcode, and validate the state if its target is an array."""
        target = self.stack[-2]
        if not isinstance(target, np.ndarray):
            return super().load_build()  # type: ignore[misc]
        *_, shape, pickled_dtype, is_fortran_order, data = self.stack.pop()
        dtype = _rebuild_dtype(pickled_dtype)
        is_object_array = dtype.kind == 'O' and type(data) is list and len(data) == math.prod(shape)
        if dtype.kind in PLAIN_DTYPE_KINDS or is_object_array:
            target.__setstate__((1, shape, dtype, is_fortran_order, data))
        else:
            self.stack[-1] = Placeholder()

    dispatch: ClassVar = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: _load_build}  # type: ignore[dict-item]


# The pickle_module argument of torch.load.
RESTRICTED_PICKLE_MODULE = SimpleNamespace(
    __name__='pickle',
    Unpickler=RestrictedUnpickler,
    load=lambda file, **options: RestrictedUnpickler(file, **options).load(),
)
