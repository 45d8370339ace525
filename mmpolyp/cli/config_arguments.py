"""The arguments that ``train`` and ``test`` share with OpenMMLab's tools."""

import argparse
import os
from pathlib import Path
from typing import Any

from mmpolyp.utils.errors import MMPolypError


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the config and its options, under the names that OpenMMLab's tools use."""
    parser.add_argument('config', help='a config file, or the name of a shipped one')
    parser.add_argument('--work-dir', help='for logs and checkpoints (default: work_dirs/CONFIG)')
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help='settings to override, such as train_cfg.max_epochs=1',
    )
    parser.add_argument('--launcher', choices=['none', 'pytorch', 'slurm', 'mpi'], default='none')
    parser.add_argument('--local_rank', '--local-rank', type=int, default=0, help=argparse.SUPPRESS)


def parse_options(pairs: list[str]) -> dict[str, Any]:
    """Parse ``KEY=VALUE`` pairs into a dict, as OpenMMLab parses ``--cfg-options``."""
    from mmengine.config import DictAction

    if malformed := [pair for pair in pairs if '=' not in pair]:
        raise MMPolypError(f'{malformed[0]}: an option is written KEY=VALUE')
    parsed = argparse.Namespace()
    DictAction([], 'options')(None, parsed, pairs)
    return parsed.options


def read_config(args: argparse.Namespace) -> Any:
    """Load ``args.config``, and apply the options, launcher and work directory in ``args``."""
    from mmpolyp.training.configs import load_config

    os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    cfg = load_config(args.config, parse_options(args.cfg_options))
    cfg.launcher = args.launcher
    cfg.work_dir = args.work_dir or cfg.get('work_dir') or f'work_dirs/{Path(args.config).stem}'
    return cfg
