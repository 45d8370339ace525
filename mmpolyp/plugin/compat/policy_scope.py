"""The policy scope: the calls in which patches that change upstream behaviour are enabled.

The policies are safe checkpoint I/O, strict loading of pre-trained weights, portable resuming,
config completion, the batch size check, and the use of the CPU instead of Apple's MPS. They apply
in mmpolyp's commands, and wherever a config or a model uses a plugin component. Every bundled
config uses one, so none needs an explicit flag.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import mmengine.registry
from mmengine.config import Config
from mmengine.config.lazy import LazyAttr, LazyObject
from mmengine.device import utils as device_utils
from mmengine.registry import Registry
from torch import nn
from torch.utils.data import DataLoader

from mmpolyp.plugin.compat.cuda_devices import find_unsupported_gpus

TIMM_SCHEME = 'timm://'
PLUGIN_MODULE_PREFIX = 'mmpolyp.plugin.'
ROOT_REGISTRIES = [
    value for value in vars(mmengine.registry).values() if isinstance(value, Registry)
]

_in_policy_scope = ContextVar('mmpolyp_policies', default=False)


def is_in_policy_scope() -> bool:
    """Return whether the policies are enabled in the current context."""
    return _in_policy_scope.get()


@contextmanager
def enter_policy_scope(enabled: bool = True) -> Iterator[None]:
    """Enable the policies for a ``with`` block. ``enabled=False`` keeps the enclosing state."""
    token = _in_policy_scope.set(enabled or _in_policy_scope.get())
    previous_device = device_utils.DEVICE
    # mmengine's InstanceData rejects MPS index tensors, so every detector's predict() fails.
    if enabled and (previous_device == 'mps' or 0 in find_unsupported_gpus()):
        device_utils.DEVICE = 'cpu'
    try:
        yield
    finally:
        device_utils.DEVICE = previous_device
        _in_policy_scope.reset(token)


def make_scoped_patch(
    replacement: Callable[..., Any], original: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a function that calls ``replacement`` in the policy scope, and else ``original``."""

    @wraps(original)
    def dispatch_call(*args: Any, **kwargs: Any) -> Any:
        function = replacement if is_in_policy_scope() else original
        return function(*args, **kwargs)

    return dispatch_call


def iter_config_dicts(config: Any) -> Iterator[dict]:
    """Yield every dict in a nested config, in pre-order."""
    if isinstance(config, dict):
        yield config
    if isinstance(config, dict | list | tuple):
        for child in config.values() if isinstance(config, dict) else config:
            yield from iter_config_dicts(child)


def is_plugin_component(component: Any) -> bool:
    """Return whether a class, function or instance is defined in or inherits from the plugin."""
    component_class = component if isinstance(component, type) else type(component)
    return any(
        str(getattr(definition, '__module__', None)).startswith(PLUGIN_MODULE_PREFIX)
        for definition in (component, *component_class.__mro__)
    )


def is_plugin_type_name(type_name: str, scope: str | None) -> bool:
    """Return whether a config's ``type`` resolves to a plugin component, importing nothing.

    Args:
        type_name: A registered name, optionally with a scope prefix, or a dotted import path.
        scope: The registry scope for a name that has no prefix.
    """
    if type_name.startswith(PLUGIN_MODULE_PREFIX):
        return True
    prefix, _, name = type_name.rpartition('.')
    for root in ROOT_REGISTRIES:
        # As in mmengine, a name in the scope's registry shadows the same name in the root.
        child = root.children.get(prefix or scope, root)
        if is_plugin_component(child.module_dict.get(name) or root.module_dict.get(name)):
            return True
    return False


def uses_plugin(value: Any, scope: str | None = None) -> bool:
    """Return whether a config or a built object contains a plugin component or a ``timm://`` URI.

    Args:
        value: A config, any value in one, or a built model, hook or data loader.
        scope: The registry scope that ``value`` inherits from its enclosing config.
    """
    if isinstance(value, Config):
        value = value._cfg_dict
    if isinstance(value, LazyObject | LazyAttr):
        try:
            return is_plugin_component(value.build())
        except ImportError:  # a pure-Python config may import a name that it never uses
            return False
    if isinstance(value, dict):
        entries = dict(dict.items(value))  # ConfigDict's own methods would import lazy values
        scope = entries.get('_scope_') or entries.get('default_scope') or scope
        scope = scope if isinstance(scope, str) else None
        type_name = entries.get('type')
        if isinstance(type_name, str) and is_plugin_type_name(type_name, scope):
            return True
        return uses_plugin(list(entries.values()), scope)
    if isinstance(value, list | tuple):
        return any(uses_plugin(item, scope) for item in value)
    if isinstance(value, str):
        return value.startswith(TIMM_SCHEME)
    if isinstance(value, nn.Module):
        return has_policy_flag(value) or any(map(is_plugin_component, value.modules()))
    if isinstance(value, DataLoader):
        return is_plugin_component(value.dataset) or is_plugin_component(value.sampler)
    return is_plugin_component(value)


def set_policy_flag(runner_or_model: Any) -> None:
    """Flag an object as built in the policy scope, so that its later calls enter that scope too."""
    runner_or_model._mmpolyp_policies = True


def has_policy_flag(runner_or_model: Any) -> bool:
    """Return whether ``set_policy_flag`` was called on this object."""
    return getattr(runner_or_model, '_mmpolyp_policies', False)
