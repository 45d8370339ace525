"""The ``mmpolyp fit`` command."""

import argparse
import time
from pathlib import Path
from typing import Any

from mmpolyp.cli import startup
from mmpolyp.cli.config_arguments import parse_options
from mmpolyp.cli.import_ import add_classes_argument, parse_classes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``mmpolyp fit``."""

    def add_source(name: str, help: str, **options: Any) -> None:
        parser.add_argument(name, metavar='SRC', action='append', help=help, **options)

    parser.epilog = 'Each option that takes a SRC may be repeated.'
    add_source('--labelled', 'labelled images, in any form that import reads', required=True)
    add_source('--unlabelled', 'recordings, images or a pool, for pre-training and pseudo-labels')
    add_source('--clean', 'negative recordings or images: known to show no lesion')
    add_source('--test', 'labelled images for the report (default: a part of --labelled)')
    add = parser.add_argument
    add('--out', required=True, metavar='DIR', help='run again with the same directory to resume')
    add('--minutes', type=float, metavar='N', help='the time limit: picks and scales a recipe')
    add('--recipe', metavar='NAME', help='long, standard, medium, short, ppg or a file')
    add(
        '--patient',
        metavar='REGEX',
        help='extracts the patient id from names; "none" disables that',
    )
    add_classes_argument(parser)
    add('--from', dest='from_run', metavar='RUN', help='continue this run or model directory')
    add('--weights', default='imagenet', help="the backbone's: imagenet, random or a checkpoint")
    add('--pretrain', default='auto', choices=['auto', 'none', 'fpsiam', 'hsl'])
    add('--detector', metavar='CONFIG', help="a config's file, or the name of a shipped one")
    add('--size', type=int, metavar='PIXELS', help="the edge length of the detector's input")
    add(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help="settings for the student's config",
    )


def run(args: argparse.Namespace) -> None:
    """Train and export a model, and print its test metrics."""
    started = time.monotonic()  # loading torch counts too
    startup.preload_module('mmpolyp.training.fit.workflow')
    from mmpolyp.cli.metrics_table import print_metrics
    from mmpolyp.training.fit.workflow import fit

    options = {key: value for key, value in vars(args).items() if key != 'command'}
    options.update(classes=parse_classes(args.classes), cfg_options=parse_options(args.cfg_options))
    print_metrics(fit(**options, started=started))
    print(f'The model is {Path(args.out, "model")}, and the report {Path(args.out, "report.html")}')
