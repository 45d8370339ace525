"""The ``mmpolyp calibrate`` command."""

import sys
from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of ``mmpolyp calibrate``."""
    add = parser.add_argument
    add('model', metavar='MODEL', help='a run of fit, or a model directory')
    add(
        'negatives',
        metavar='SRC',
        nargs='+',
        help='negative recordings (no lesion), or directories of them',
    )
    add('--out', metavar='DIR', required=True, help='the new model directory')
    add(
        '--alarms-per-minute',
        type=float,
        default=1.0,
        metavar='RATE',
        help='the max rate (default: 1)',
    )
    add(
        '--false-alarm-time',
        type=float,
        default=0.02,
        metavar='FRACTION',
        help='the max fraction of the time with a box drawn (default: %(default)s)',
    )
    add('--overwrite', action='store_true', help='replace a previous model in DIR')


def run(args: Namespace) -> None:
    """Write the calibrated model, and print its alarm counts."""
    from mmpolyp.inference.calibration.model_calibration import calibrate

    result = calibrate(**{key: value for key, value in vars(args).items() if key != 'command'})
    for warning in result.warnings:
        print(f'warning: {warning}', file=sys.stderr)
    print(
        f'Alarms in {result.minutes:.1f} minutes: {result.alarms_before} as exported, and '
        f'{result.alarms} at the new threshold, {result.threshold:.3f}.'
    )
    print(
        f'Time with a box drawn: {result.false_alarm_time_before:.1%} as exported, and '
        f'{result.false_alarm_time:.1%} now.'
    )
    if result.float_threshold is not None:
        print(f'The threshold of the float graph is {result.float_threshold:.3f}.')
    print(f'Wrote {args.out}')
    print('A higher threshold also misses more lesions: check that with detect and evaluate.')
