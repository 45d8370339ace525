"""The ``mmpolyp compare`` command."""

import argparse

from mmpolyp.cli import startup
from mmpolyp.cli.config_arguments import parse_options
from mmpolyp.utils.errors import MMPolypError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``mmpolyp compare``."""
    add = parser.add_argument
    add('grid', help='a grid file, or a shipped one such as grids/fpsiam_methods')
    add('--labelled', required=True, action='append', help='a directory that mmpolyp import wrote')
    add('--unlabelled', action='append', help='a pool, a directory of images or a COCO file')
    add(
        '--test',
        action='append',
        default=[],
        metavar='COCO',
        help='a further test set; may be repeated',
    )
    add('--out', required=True, help='run again with the same directory to resume')
    add('--rows', nargs='+', default=[], help='only these; the first is the baseline')
    add('--detector', help="a detector's config to replace the grid's")
    add('--seeds', type=int, default=3, help='runs of each row in each fold (default: 3)')
    add('--folds', type=int, default=1, help='split all images by patient into this many folds')
    add(
        '--fraction',
        type=float,
        nargs='+',
        default=[1.0],
        help='of the labels to keep, one or several; the rest join the pool',
    )
    add('--on', choices=['test', 'val'], default='test', help='the split to score; val for tuning')
    add('--metrics', nargs='+', default=[], help='keys of metrics.json (default: AP AP50 AP75)')
    add('--threshold', type=float, help='the min score for metrics other than AP (default: 0.3)')
    add('--jobs', type=int, default=1, help='parallel runs on one device')
    for name, config_kind in (
        ('--cfg-options', 'detector'),
        ('--pretrain-options', 'pre-training'),
    ):
        add(
            name, nargs='+', default=[], metavar='KEY=VALUE', help=f'for every {config_kind} config'
        )


def run(args: argparse.Namespace) -> None:
    """Run the grid, and print the comparison table."""
    startup.preload_module('mmpolyp.training.compare.workflow')
    from mmpolyp.training.compare.workflow import run_comparison

    for option, command in (('labelled', 'import'), ('unlabelled', 'frames')):
        first, *others = getattr(args, option) or [None]
        if others:
            raise MMPolypError(
                f'--{option} is given twice; join the sources with mmpolyp {command}'
            )
        setattr(args, option, first)
    overrides: dict = {
        'options': parse_options(args.cfg_options),
        'pretrain_options': parse_options(args.pretrain_options),
    }
    if args.detector:
        overrides['detector'] = args.detector
    names = ['unlabelled', 'test', 'rows', 'seeds', 'folds', 'fraction', 'on', 'jobs']
    names += ['metrics', 'threshold']
    options = {name: getattr(args, name) for name in names}
    print(run_comparison(args.grid, args.labelled, args.out, row_overrides=overrides, **options))
