"""The ``mmpolyp test`` command."""

import argparse

from mmpolyp.cli import startup
from mmpolyp.cli.config_arguments import add_config_arguments, read_config
from mmpolyp.utils.errors import MMPolypError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``mmpolyp test``."""
    add_config_arguments(parser)
    parser.add_argument('checkpoint')
    parser.add_argument('--out', help="a .pkl file for the predictions, as mmdet's tools read them")
    parser.add_argument(
        '--show-dir', help='a directory, inside the work directory, for drawn images'
    )


def run(args: argparse.Namespace) -> None:
    """Evaluate a checkpoint on the config's test data."""
    startup.preload_module('mmpolyp.training.runner')
    from mmpolyp.training.runner import run_testing

    cfg = read_config(args)
    if not cfg.get('test_dataloader'):
        raise MMPolypError(
            f'{args.config} has no test data; a pre-trained backbone is scored by fine-tuning'
        )
    cfg.load_from = args.checkpoint
    if args.out:
        metrics = cfg.test_evaluator
        if not isinstance(metrics, list):
            metrics = [metrics]
        cfg.test_evaluator = [*metrics, dict(type='DumpDetResults', out_file_path=args.out)]
    if args.show_dir:
        hook = dict(type='DetVisualizationHook', draw=True, test_out_dir=args.show_dir)
        cfg.default_hooks.visualization = hook
    run_testing(cfg)
