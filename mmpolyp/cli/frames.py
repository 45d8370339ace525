"""The ``mmpolyp frames`` command."""

import argparse
from pathlib import Path

from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import describe_sources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``mmpolyp frames``."""
    add = parser.add_argument
    add(
        'src', metavar='SRC', nargs='+', help='recordings, or directories of them, frames or stills'
    )
    add('--out', metavar='DIR', required=True, help='the pool; one that exists is added to')
    add('--size', type=int, metavar='PIXELS', help='the max edge length of a frame (640)')
    add(
        '--gap',
        type=float,
        metavar='SECONDS',
        help='the typical interval between kept frames (0.4)',
    )
    add(
        '--keep',
        action='append',
        choices=('near-copy', 'blurred', 'washed-out', 'blank', 'outside'),
        help='keep frames that would be dropped for this reason; may be repeated',
    )
    add(
        '--no-crop',
        dest='crop',
        action='store_const',
        const=False,
        help="keep the full frame, and printed text, with any patient's name",
    )
    add('--fps', type=float, help='the frame rate of directories of frames (25)')
    add(
        '--minutes', type=float, help='stop after this time, shared among the recordings; resumable'
    )
    add('--workers', type=int, help='recordings read in parallel (one for each core)')
    add('--overwrite', action='store_true', help='empty the pool first')


def run(args: argparse.Namespace) -> None:
    """Build or extend the pool, and print its summary."""
    from mmpolyp.data.curation.extraction import ExtractionSettings
    from mmpolyp.data.curation.pool_builder import make_pool
    from mmpolyp.data.curation.summary import format_pool_summary

    options = {name: getattr(args, name) for name in ('size', 'gap', 'crop', 'fps')}
    options['keep'] = args.keep and tuple(sorted(set(args.keep)))
    overrides = {name: value for name, value in options.items() if value is not None}
    summary = make_pool(
        args.src,
        args.out,
        ExtractionSettings(**overrides) if overrides else None,
        seconds=None if args.minutes is None else 60 * args.minutes,
        workers=args.workers,
        overwrite=args.overwrite,
    )
    print(format_pool_summary(summary))
    if not summary['kept']:
        raise MMPolypError(f'{describe_sources(args.src)}: no frame was kept')
    print(f'see what was kept and dropped in {Path(args.out) / "sheet.jpg"}')
