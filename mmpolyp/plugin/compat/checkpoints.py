"""Policy: safe checkpoint loading and atomic checkpoint saving.

mmengine unpickles checkpoints without restriction, which executes any code in them, and overwrites
them in place, so that an interrupted write leaves a truncated file.
"""

from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import numpy as np
import torch
from mmengine.runner import CheckpointLoader
from mmengine.runner import checkpoint as checkpoint_module
from mmengine.runner import runner as runner_module
from mmengine.utils import apply_to

from mmpolyp.checkpoints.reader import CHECKPOINT_FORMAT_VERSION, read_checkpoint
from mmpolyp.plugin.compat.policy_scope import make_scoped_patch
from mmpolyp.utils.files import PathLike, write_atomically

original_save_checkpoint = runner_module.save_checkpoint


def load_url(
    url: str, model_dir: str | None = None, map_location: Any = None, progress: bool = False
) -> dict[str, Any]:
    """Download ``url`` into torch hub's cache, unless it is cached, and load it safely."""
    cache_directory = Path(model_dir or Path(torch.hub.get_dir(), 'checkpoints'))
    path = cache_directory / Path(urlparse(url).path).name
    if not path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), progress=progress)
    return read_checkpoint(path, map_location)


def save_checkpoint(checkpoint: dict[str, Any], filename: PathLike, **kwargs: Any) -> None:
    """Save a checkpoint atomically, as plain data that ``torch.load(weights_only=True)`` accepts.

    The message hub's ``HistoryBuffer`` objects are stored as tensors under ``log_history``.
    ``kwargs`` are passed to mmengine's ``save_checkpoint``.
    """
    checkpoint.setdefault('meta', {})['mmpolyp_version'] = CHECKPOINT_FORMAT_VERSION
    if message_hub := checkpoint.get('message_hub'):
        log_history = {
            name: [torch.as_tensor(column) for column in buffer.data]
            for name, buffer in message_hub['log_scalars'].items()
        }
        message_hub = apply_to(
            {**message_hub, 'log_scalars': {}},
            lambda value: isinstance(value, np.generic),
            np.generic.item,
        )
        checkpoint = {**checkpoint, 'message_hub': message_hub, 'log_history': log_history}
    if '://' in str(filename):
        return original_save_checkpoint(checkpoint, filename, **kwargs)
    with write_atomically(filename) as temporary_path:
        original_save_checkpoint(checkpoint, str(temporary_path), **kwargs)


load_from_local = make_scoped_patch(read_checkpoint, CheckpointLoader._schemes[''])
CheckpointLoader.register_scheme('', load_from_local, force=True)
checkpoint_module.load_url = make_scoped_patch(load_url, checkpoint_module.load_url)
runner_module.save_checkpoint = make_scoped_patch(save_checkpoint, original_save_checkpoint)
