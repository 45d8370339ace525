"""Extraction of the state dict, the config and the input normalisation from a checkpoint."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor


def extract_prefixed_weights(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with ``prefix``, with the prefix removed."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in weights.items()
        if name.startswith(prefix)
    }


def extract_state_dict(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the tensors of a checkpoint or a bare state dict, without DDP's ``module.`` prefix."""
    state_dict = checkpoint.get('state_dict', checkpoint)
    return {
        str(name).removeprefix('module.'): value
        for name, value in state_dict.items()
        if isinstance(value, Tensor)
    }


class _DictCallTransformer(ast.NodeTransformer):
    """An AST transformer that rewrites ``dict(a=1)`` as ``{'a': 1}``."""

    def visit_Call(self, call: ast.Call) -> ast.AST:
        if getattr(call.func, 'id', None) != 'dict' or call.args:
            return call
        keys: list[ast.expr | None] = [ast.Constant(keyword.arg) for keyword in call.keywords]
        return ast.Dict(keys, [self.visit(keyword.value) for keyword in call.keywords])


def parse_config_literals(text: str) -> dict[str, Any]:
    """Parse the top-level literal assignments of a config file's source, without executing it.

    Other statements are ignored. The result is empty if ``text`` is not valid Python.
    """
    try:
        statements = ast.parse(text).body
    except (TypeError, ValueError, SyntaxError, RecursionError, MemoryError):
        return {}
    config = {}
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                with suppress(ValueError, TypeError, RecursionError):
                    config[name] = ast.literal_eval(_DictCallTransformer().visit(value))
    return config


def parse_checkpoint_config(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Parse the literals of the config in ``checkpoint['meta']``. Return ``{}`` if it has none."""
    return parse_config_literals(checkpoint.get('meta', {}).get('cfg', ''))


def get_normalisation(preprocessor_cfg: dict[str, Any]) -> dict[str, Any]:
    """Return the input normalisation of a data preprocessor config, in a comparable form.

    Returns:
        ``mean`` and ``std`` for each channel, on the 0-255 scale and rounded to one decimal, and
        ``rgb``, which is true if the preprocessor converts BGR to RGB. Converted backbone files
        store this dict.
    """
    return {
        'mean': [round(float(value), 1) for value in preprocessor_cfg.get('mean') or (0, 0, 0)],
        'std': [round(float(value), 1) for value in preprocessor_cfg.get('std') or (1, 1, 1)],
        'rgb': any(preprocessor_cfg.get(key) for key in ('to_rgb', 'bgr_to_rgb', 'rgb_to_bgr')),
    }


def get_preprocessor_cfg(config: Any) -> dict[str, Any]:
    """Return ``model.data_preprocessor``, or else the top-level one, or else ``{}``."""
    return config.get('model', {}).get('data_preprocessor') or config.get('data_preprocessor') or {}


def describe_normalisation_mismatch(checkpoint: dict[str, Any], config: Any) -> str | None:
    """Describe how the normalisation in ``config`` differs from that stored in ``checkpoint``.

    Returns:
        Text for an error message, or None if they are equal or the checkpoint records no mean.
    """
    stored_preprocessor_cfg = get_preprocessor_cfg(parse_checkpoint_config(checkpoint))
    if not stored_preprocessor_cfg.get('mean'):
        return None
    expected, actual = (
        get_normalisation(stored_preprocessor_cfg),
        get_normalisation(get_preprocessor_cfg(config)),
    )
    if expected == actual:
        return None
    return (
        f'it was trained on pixels normalised as {expected}, but data_preprocessor has {actual}; '
        'use the config and the options that it was trained with'
    )
