"""The ``mmpolyp gradcam`` command."""

import argparse

from mmpolyp.cli import startup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``mmpolyp gradcam``."""
    parser.add_argument('images', nargs='+', help='a row for each')
    parser.add_argument('--checkpoints', nargs='+', required=True, help='detectors; a column each')
    parser.add_argument('--truth', help='a COCO file with the ground truth of the images')
    parser.add_argument('--out', required=True, help='the .jpg or .png to write')
    parser.add_argument('--overwrite', action='store_true')


def run(args: argparse.Namespace) -> None:
    """Write the sheet of heat maps."""
    startup.preload_module('mmpolyp.analysis.gradcam')
    from mmpolyp.analysis.gradcam import write_gradcam_sheet

    write_gradcam_sheet(args.images, args.checkpoints, args.out, args.truth, args.overwrite)
    print(f'Wrote {args.out}')
