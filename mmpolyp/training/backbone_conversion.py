"""Extracting the backbone's weights from a pre-training checkpoint: ``mmpolyp convert``."""

from pathlib import Path

import torch

from mmpolyp.checkpoints.contents import (
    extract_prefixed_weights,
    extract_state_dict,
    get_normalisation,
    get_preprocessor_cfg,
    parse_checkpoint_config,
)
from mmpolyp.checkpoints.reader import CHECKPOINT_FORMAT_VERSION, read_checkpoint
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike, check_overwrite, write_atomically


def convert_to_backbone_file(
    checkpoint_path: PathLike, output_path: PathLike, overwrite: bool = False
) -> int:
    """Write the backbone of an mmpolyp, mmselfsup or mmpretrain checkpoint to ``output_path``.

    The file also records the input normalisation, which fine-tuning checks.

    Returns:
        The number of tensors written.
    """
    if Path(output_path).resolve() == Path(checkpoint_path).resolve():
        raise MMPolypError(f'{output_path} is the checkpoint itself; choose another output path')
    if Path(output_path).suffix == '.safetensors':
        raise MMPolypError(f'{output_path}: the output is a PyTorch file; use the suffix .pth')
    check_overwrite(output_path, overwrite)
    checkpoint = read_checkpoint(checkpoint_path)
    weights = extract_prefixed_weights('backbone.', extract_state_dict(checkpoint))
    weights = extract_prefixed_weights('timm_model.', weights) or weights
    if not weights:
        raise MMPolypError(
            f'{checkpoint_path}: no tensor is named backbone.*; it may be converted already'
        )
    if non_finite := [name for name, tensor in weights.items() if not tensor.isfinite().all()]:
        raise MMPolypError(f'{checkpoint_path}: {non_finite[0]} is not finite; training diverged')
    preprocessor = get_preprocessor_cfg(parse_checkpoint_config(checkpoint))
    normalisation = get_normalisation(preprocessor) if preprocessor.get('mean') else None
    metadata = {'pixels': normalisation, 'mmpolyp_version': CHECKPOINT_FORMAT_VERSION}
    with write_atomically(output_path) as temporary_path, temporary_path.open('wb') as file:
        torch.save({'state_dict': weights, 'meta': metadata}, file)
    return len(weights)
