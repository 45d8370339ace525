"""Safe loading of PyTorch and safetensors checkpoints."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from mmengine.logging import HistoryBuffer
from safetensors.torch import load_file

from mmpolyp.checkpoints.unpickling import RESTRICTED_PICKLE_MODULE, Placeholder
from mmpolyp.utils.errors import MMPolypError, check_version, summarise_exception
from mmpolyp.utils.files import PathLike

CHECKPOINT_FORMAT_VERSION = 1  # stored as meta['mmpolyp_version']


def read_checkpoint(filename: PathLike, map_location: Any = 'cpu') -> dict[str, Any]:
    """Load the tensors and plain data of a checkpoint or safetensors file, executing no code.

    Any other pickled object is replaced by a ``Placeholder``.

    Raises:
        MMPolypError: If the file is missing, corrupt or TorchScript, or has a newer format version.
    """
    path = Path(filename).expanduser()
    if not path.is_file():
        raise MMPolypError(f'{path}: no such checkpoint')
    try:
        if path.suffix == '.safetensors':
            return load_file(path)
        if _is_torchscript(path):
            raise ValueError('it is a TorchScript archive')
        checkpoint = torch.load(
            path, map_location, pickle_module=RESTRICTED_PICKLE_MODULE, weights_only=False
        )
        meta = checkpoint.get('meta', {})
        meta.pop('config', None)  # Runner.resume would execute it
        if 'message_hub' in checkpoint:
            _restore_log_history(checkpoint)
    except Exception as error:
        cause = summarise_exception(error, 100) or type(error).__name__
        raise MMPolypError(f'{path}: not a checkpoint, or corrupt ({cause})') from None
    check_version(
        meta.get('mmpolyp_version', CHECKPOINT_FORMAT_VERSION), CHECKPOINT_FORMAT_VERSION, path
    )
    return checkpoint


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith('constants.pkl') for name in archive.namelist())


def _restore_log_history(checkpoint: dict[str, Any]) -> None:
    """Rebuild the message hub's ``HistoryBuffer`` objects in place.

    mmengine's checkpoints hold them as pickled objects, and ours as tensors under ``log_history``.
    """
    message_hub, buffers = checkpoint['message_hub'], {}
    for name, placeholder in message_hub.get('log_scalars', {}).items():
        if isinstance(placeholder, Placeholder) and '_log_history' in (placeholder.state or ()):
            state = placeholder.state
            buffers[name] = HistoryBuffer(state['_log_history'], state['_count_history'])
    for name, (values, counts) in checkpoint.pop('log_history', {}).items():
        buffers[name] = HistoryBuffer(values.cpu().numpy(), counts.cpu().numpy())
    message_hub['log_scalars'] = buffers
