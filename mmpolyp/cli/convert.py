"""The ``mmpolyp convert`` command."""

import argparse

from mmpolyp.cli import startup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``mmpolyp convert``."""
    parser.add_argument('checkpoint', help="from pre-training: ours, mmselfsup's or mmpretrain's")
    parser.add_argument('out', help='the .pth file to write')
    parser.add_argument('--overwrite', action='store_true')


def run(args: argparse.Namespace) -> None:
    """Write a checkpoint's backbone, and print the option that loads it."""
    startup.preload_module('mmpolyp.training.backbone_conversion')
    from mmpolyp.training.backbone_conversion import convert_to_backbone_file

    tensor_count = convert_to_backbone_file(args.checkpoint, args.out, args.overwrite)
    print(
        f'Wrote {tensor_count} tensors. Use them with model.backbone.init_cfg.checkpoint={args.out}'
    )
