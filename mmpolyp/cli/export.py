"""The ``mmpolyp export`` command."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of ``mmpolyp export``."""
    add = parser.add_argument
    add('checkpoint', metavar='CHECKPOINT', help="a detector's checkpoint, as training saved it")
    add('--out', metavar='DIR', required=True, help='the model directory to write')
    add(
        '--val',
        metavar='VAL.json',
        help='validation images (never test images), to fit the threshold and to try int8',
    )
    add('--threshold', type=float, help='the min score of a detection (default: fitted on --val)')
    add(
        '--false-positive-rate',
        type=float,
        default=0.08,
        metavar='RATE',
        help='the max fraction of negative frames with a detection (default: %(default)s)',
    )
    add('--no-int8', action='store_true', help='keep fp32, and skip int8 quantisation')
    add(
        '--runtime',
        choices=['onnx', 'torch'],
        help='default: onnx for one-stage, torch for two-stage detectors',
    )
    add('--overwrite', action='store_true', help='replace a previous model in DIR')


def run(args: Namespace) -> None:
    """Write the model directory, and print what was checked."""
    from mmpolyp.export.exporter import export_model

    metadata = export_model(
        args.checkpoint,
        args.out,
        val=args.val,
        threshold=args.threshold,
        false_positive_rate=args.false_positive_rate,
        int8=not args.no_int8,
        runtime=args.runtime,
        overwrite=args.overwrite,
    )
    checks = metadata.checks
    if 'box_error' in checks:
        count, error = checks['boxes_compared'], checks['box_error']
        print(f"ONNX gives {count} of PyTorch's boxes to within {error:.3f} pixels.")
    for name in 'cropped', 'whole', 'fp32', 'int8':
        if (ap := checks.get(f'AP_{name}')) is not None:
            print(f'Validation AP, {name}: {100 * ap:.1f}')
    print(checks['threshold'])
    if metadata.float_threshold is not None:
        print(f'The threshold of the float graph is {metadata.float_threshold:.3f}.')
    backend = f'{metadata.runtime}, {metadata.precision}'
    print(f'Wrote {args.out}: {backend}, threshold {metadata.threshold:.3f}')
