"""Strict loading of pre-trained weights (a policy), and the ``timm://NAME`` checkpoint scheme.

mmengine's ``Pretrained`` loads the tensors that match and only logs the others, so a wrong file
silently trains from random weights. In the policy scope a mismatch is an error.
"""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import huggingface_hub
import timm
from mmcv.cnn import ConvAWS2d
from mmengine.logging import print_log
from mmengine.model import PretrainedInit, update_init_info
from mmengine.runner import CheckpointLoader, load_state_dict
from torch import Tensor, nn

from mmpolyp.checkpoints.contents import extract_prefixed_weights, extract_state_dict
from mmpolyp.plugin.compat.policy_scope import (
    TIMM_SCHEME,
    enter_policy_scope,
    is_in_policy_scope,
    uses_plugin,
)
from mmpolyp.plugin.compat.timm_normalisation import IMAGENET_NORMALISATION, get_timm_normalisation
from mmpolyp.utils.errors import MMPolypError, summarise_exception

HUB_FILENAME = 'model.safetensors'
# The child modules that deformable convolution (DCN) and DetectoRS add to a residual block.
ADDED_LAYER_NAMES = ('conv_offset', 'rfp_conv')
# The attributes in which mmdet's residual blocks list their ``plugins``, such as GCNet's.
BLOCK_PLUGIN_ATTRIBUTES = (
    'after_conv1_plugin_names',
    'after_conv2_plugin_names',
    'after_conv3_plugin_names',
)

original_init_pretrained = PretrainedInit.__init__
original_load_pretrained = PretrainedInit.__call__


def download_hub_weights(repo_id: str) -> str:
    """Return the local path of a Hugging Face repository's weights, downloading them if needed.

    A cached file is returned without network access.
    """
    cached_path = huggingface_hub.try_to_load_from_cache(repo_id, HUB_FILENAME)
    if isinstance(cached_path, str):
        return cached_path
    return huggingface_hub.hf_hub_download(repo_id, HUB_FILENAME)


@CheckpointLoader.register_scheme(prefixes=TIMM_SCHEME)
def load_from_timm(filename: str, map_location: Any = None) -> dict[str, Tensor]:
    """Load the state dict of ``timm://NAME``, without its classifier.

    Raises:
        MMPolypError: If the name is unknown or the download fails.
    """
    name = filename.removeprefix(TIMM_SCHEME)
    # timm would warn about the classifier's weights, which a backbone does not use.
    logging.getLogger('timm').setLevel(logging.ERROR)
    try:
        repo_id = timm.get_pretrained_cfg(name, allow_unregistered=False).hf_hub_id
        overlay = {'file': download_hub_weights(repo_id)}
        model = timm.create_model(name, True, pretrained_cfg_overlay=overlay, features_only=True)
        return model.state_dict()
    except Exception as error:
        cause, normalisation = summarise_exception(error), get_timm_normalisation(filename)
        normalisation_hint = ''
        if normalisation and normalisation != IMAGENET_NORMALISATION:
            normalisation_hint = (
                f'. The file does not record its normalisation: set mean={normalisation["mean"]} '
                f'and std={normalisation["std"]} in model.data_preprocessor'
            )
        raise MMPolypError(
            f'{filename}: cannot download the weights ({cause}). Without a network, copy the file '
            f'from huggingface.co/timm/{name}, and pass it to fit as --weights, or to a config '
            f'as model.backbone.init_cfg.checkpoint{normalisation_hint}'
        ) from None


def find_added_layer_keys(backbone: nn.Module) -> set[str]:
    """Return the state dict keys that ``plugins``, ``dcn`` and ``sac`` add to a plain backbone."""
    keys: set[str] = set()
    for layer_name, layer in backbone.named_modules():
        prefix = f'{layer_name}.' if layer_name else ''
        plugin_names = [
            name for attribute in BLOCK_PLUGIN_ATTRIBUTES for name in getattr(layer, attribute, ())
        ]
        for child_name, child in layer.named_children():
            if child_name in (*plugin_names, *ADDED_LAYER_NAMES):
                keys.update(child.state_dict(prefix=f'{prefix}{child_name}.'))
        if isinstance(layer, ConvAWS2d):  # the base class of switchable atrous convolution (SAC)
            keys.update(prefix + key for key in layer.state_dict().keys() - {'weight', 'bias'})
    return keys


def describe_weight_mismatch(
    module: nn.Module, weights: Mapping[str, Tensor], optional_keys: Collection[str] = ()
) -> str | None:
    """Describe the first kind of mismatch between ``weights`` and ``module``'s state dict.

    Keys of a top-level child that ``module`` lacks, such as a classifier, are not a mismatch.

    Args:
        optional_keys: Keys that may be missing from ``weights``.

    Returns:
        Text for an error message, or None if the weights match.
    """
    expected = module.state_dict()
    child_names = {key.partition('.')[0] for key in expected}
    keys_by_mismatch = {
        'are missing': [key for key in expected if key not in weights and key not in optional_keys],
        'have a different shape': [
            key for key in expected if key in weights and weights[key].shape != expected[key].shape
        ],
        'are unexpected': [
            key for key in weights if key not in expected and key.partition('.')[0] in child_names
        ],
    }
    for mismatch, keys in keys_by_mismatch.items():
        keys = [key for key in keys if not key.endswith('num_batches_tracked')]
        if keys:
            return f'{len(keys)} tensors {mismatch}, such as {keys[0]}'
    return None


def init_pretrained(self: Any, *args: Any, strict: bool | None = None, **kwargs: Any) -> None:
    """Initialise a ``PretrainedInit``, with the additional parameter ``strict``.

    Args:
        strict: True rejects a partial match, and False accepts it. None rejects it only in the
            policy scope.
    """
    original_init_pretrained(self, *args, **kwargs)
    self.strict = strict


def load_pretrained(self: Any, module: nn.Module) -> None:
    """Apply a ``Pretrained`` init_cfg to ``module``. This replaces ``PretrainedInit.__call__``.

    A strict load also sets ``module.pretrained_normalisation``, which ``GuardHook`` checks.
    """
    if not (is_in_policy_scope() or self.strict or uses_plugin([module, self.checkpoint])):
        return original_load_pretrained(self, module)
    with enter_policy_scope():
        checkpoint = CheckpointLoader.load_checkpoint(self.checkpoint, self.map_location)
    weights = extract_state_dict(checkpoint)
    if self.prefix:
        weights = extract_prefixed_weights(self.prefix.rstrip('.') + '.', weights)
    weights = extract_prefixed_weights('timm_model.', weights) or weights
    target = getattr(module, 'timm_model', module)
    if self.strict is False:
        if not weights:
            raise MMPolypError(f'{self.checkpoint}: no weights are named {self.prefix or ""}*')
        load_state_dict(target, weights, strict=False, logger='current')
    else:
        error_prefix = f'{self.checkpoint} does not match this {type(module).__name__}'
        _load_strictly(target, weights, error_prefix)
        stored_normalisation = checkpoint.get('meta', {}).get('pixels')
        module.pretrained_normalisation = (
            get_timm_normalisation(self.checkpoint) or stored_normalisation
        )
    if hasattr(module, '_params_init_info'):
        update_init_info(module, init_info=self._get_init_info())


def _load_strictly(module: nn.Module, weights: dict[str, Tensor], error_prefix: str) -> None:
    added_keys = find_added_layer_keys(module)
    if mismatch := describe_weight_mismatch(module, weights, optional_keys=added_keys):
        if any(key.startswith('backbone.') for key in weights):
            remedy = 'it contains a whole model, so run mmpolyp convert on it'
        else:
            remedy = 'if that is intended, add strict=False to the init_cfg'
        raise MMPolypError(f'{error_prefix}: {mismatch}; {remedy}')
    module.load_state_dict(weights, strict=False)
    if missing_keys := sorted(added_keys - weights.keys()):
        print_log(
            f'{len(missing_keys)} tensors of added layers are not in the checkpoint and keep their '
            f'initial values, such as {missing_keys[0]}',
            'current',
        )


PretrainedInit.__init__ = init_pretrained
PretrainedInit.__call__ = load_pretrained
