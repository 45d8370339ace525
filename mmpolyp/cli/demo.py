"""The ``mmpolyp demo`` command."""

import argparse
import time
from pathlib import Path

from mmpolyp.cli import startup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``mmpolyp demo``."""
    parser.add_argument('--out', default='demo', metavar='DIR', help='default: demo')
    parser.add_argument('--minutes', type=float, metavar='N', help='a time limit (default: none)')


def run(args: argparse.Namespace) -> None:
    """Run the demo, and print its metrics."""
    started = time.monotonic()
    print('The clips are synthetic: the figures show that training works, and nothing clinical.')
    startup.preload_module('mmpolyp.training.demo')
    from mmpolyp.cli.metrics_table import print_metrics
    from mmpolyp.training.demo import CONTACT_SHEET_FILE, run_demo

    print_metrics(run_demo(args.out, args.minutes, started))
    print(f'See {Path(args.out, CONTACT_SHEET_FILE)} and {Path(args.out, "run", "report.html")}')
