"""Patches to config loading and formatting, including ``_base_ = 'mmpolyp::NAME.py'``."""

import copy
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.runner import Runner

from mmpolyp.utils.errors import MMPolypError

BASE_CONFIG_PREFIX = 'mmpolyp::'

original_get_cfg_path = Config._get_cfg_path
original_build_dataloader = Runner.build_dataloader
original_pretty_text = Config.pretty_text.fget
_pretty_text_cache: dict[str, str] = {}  # at most one entry


def get_config_directory() -> Path:
    """Return the directory of bundled configs: in the package, or beside it in a checkout."""
    package_directory = Path(__file__).parents[2]
    installed_directory = package_directory / 'configs'
    if installed_directory.is_dir():
        return installed_directory
    return package_directory.parent / 'configs'


def get_cfg_path(base: str, filename: str) -> tuple[str, str | None]:
    """Resolve a ``_base_`` entry of the config ``filename`` to a path and a registry scope.

    mmengine's ``Config._get_cfg_path`` resolves ``PACKAGE::`` only for OpenMMLab's own packages.
    """
    if not base.startswith(BASE_CONFIG_PREFIX):
        return original_get_cfg_path(base, filename)
    path = get_config_directory() / base.removeprefix(BASE_CONFIG_PREFIX)
    if not path.is_file():
        raise MMPolypError(f'{filename}: _base_ {base} does not exist in {get_config_directory()}')
    return str(path), None  # plugin components are visible in every scope


def build_dataloader(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    """Call ``Runner.build_dataloader`` without ``_scope_`` in the loader's function configs.

    mmengine adds that key to a base config from another package, and then passes it to
    ``collate_fn`` and ``worker_init_fn``, which do not accept it.
    """
    if isinstance(dataloader, dict):
        dataloader = copy.copy(dataloader)
        for key in ('collate_fn', 'worker_init_fn'):
            if isinstance(function_cfg := dataloader.get(key), dict):
                dataloader[key] = {
                    name: function_cfg[name] for name in function_cfg if name != '_scope_'
                }
    return original_build_dataloader(dataloader, *args, **kwargs)


def get_cached_pretty_text(cfg: Config) -> str:
    """Return ``Config.pretty_text``, cached for the most recent config.

    A Runner formats the same config with yapf five times at start-up, and at every checkpoint.
    """
    key = repr((cfg.to_dict(), cfg._format_python_code))
    if key not in _pretty_text_cache:
        _pretty_text_cache.clear()
        _pretty_text_cache[key] = original_pretty_text(cfg)
    return _pretty_text_cache[key]


Config._get_cfg_path = staticmethod(get_cfg_path)
Config.pretty_text = property(get_cached_pretty_text)
Runner.build_dataloader = staticmethod(build_dataloader)
