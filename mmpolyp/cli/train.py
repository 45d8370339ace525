"""The ``mmpolyp train`` command."""

import argparse

from mmpolyp.cli import startup
from mmpolyp.cli.config_arguments import add_config_arguments, read_config
from mmpolyp.utils.errors import MMPolypError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``mmpolyp train``."""
    add_config_arguments(parser)
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        help="resume from a checkpoint (default: the work directory's last)",
    )
    parser.add_argument(
        '--overwrite', action='store_true', help='start again in a used work directory'
    )
    parser.add_argument('--no-validate', action='store_true', help='train without validation data')
    parser.add_argument('--amp', action='store_true', help='mixed precision; on in our configs')
    parser.add_argument(
        '--auto-scale-lr', action='store_true', help='scale rates to the batch; on in our configs'
    )


def run(args: argparse.Namespace) -> None:
    """Train with any config, with the plugin's policies (safe loading, strict weights) on."""
    startup.preload_module('mmpolyp.training.runner')
    from mmpolyp.training.runner import remove_loops, run_training

    cfg = read_config(args)
    if args.resume:
        cfg.resume = True
        cfg.load_from = None if args.resume == 'auto' else args.resume
    if args.no_validate:
        remove_loops(cfg, 'val')
    if args.amp and cfg.optim_wrapper.get('type', 'OptimWrapper') == 'OptimWrapper':
        cfg.optim_wrapper.type = 'FastOptimWrapper'
    if args.auto_scale_lr:
        if 'base_batch_size' not in cfg.get('auto_scale_lr', {}):
            raise MMPolypError(
                f'{args.config}: --auto-scale-lr needs auto_scale_lr.base_batch_size'
            )
        cfg.auto_scale_lr.enable = True
    run_training(cfg, args.overwrite)
