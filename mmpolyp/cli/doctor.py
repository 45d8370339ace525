"""The ``mmpolyp doctor`` command."""

import argparse

from mmpolyp.utils.errors import MMPolypError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare no arguments: ``mmpolyp doctor`` has none."""


def run(args: argparse.Namespace) -> None:
    """Print each check, and fail if any needs a fix."""
    from mmpolyp.training.environment_check import check_environment

    checks = check_environment()
    for name, result, fix in checks:
        print(f'{"FIX" if fix else "ok ":3} {name:24} {result}')
        if fix:
            print(f'    {fix}')
    if failed_checks := [check for check in checks if check.fix]:
        raise MMPolypError(f'{len(failed_checks)} to fix')
