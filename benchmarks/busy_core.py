"""Time a step of realtime_n in tools/train.py, with and without another process on one core.

python benchmarks/busy_core.py
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import time_process

from mmpolyp import write_clips

ROOT = Path(__file__).resolve().parents[1]
STEP_COUNT = 20  # timed steps, after as many warm-up steps
BATCH_SIZE = 16  # as in configs/realtime_n.py


def measure_step_seconds(gt_path: Path, work_directory: Path, *overrides: str) -> float:
    """Train for one epoch, and return the mean time of the last ``STEP_COUNT`` steps."""
    options = [
        f'train_dataloader.dataset.ann_file={gt_path}',
        f'log_processor.window_size={STEP_COUNT}',
        'train_cfg.max_epochs=1',
        'model.backbone.init_cfg=None',
        *overrides,
    ]
    command = ROOT / 'tools/train.py', ROOT / 'configs/realtime_n.py', '--no-validate'
    time_process(*command, '--work-dir', work_directory, '--cfg-options', *options)
    [log_path] = work_directory.glob('*/vis_data/scalars.json')
    return json.loads(log_path.read_text().splitlines()[-1])['time']


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        gt_path = write_clips(
            directory / 'clips', BATCH_SIZE, 2 * STEP_COUNT, (256, 256), jpeg=True
        )
        baseline_seconds = measure_step_seconds(gt_path, directory / 'baseline')
        busy_process = subprocess.Popen([sys.executable, '-c', 'while True: pass'])
        try:
            adaptive_seconds = measure_step_seconds(gt_path, directory / 'adaptive')
            fixed_seconds = measure_step_seconds(
                gt_path, directory / 'fixed', 'randomness.deterministic=True'
            )
        finally:
            busy_process.kill()
    print(f'no other load: {baseline_seconds:.3f} s')
    for thread_policy, seconds in ('adaptive', adaptive_seconds), ('fixed', fixed_seconds):
        print(
            f'one busy core, {thread_policy} thread count: '
            f'{seconds:.3f} s, {seconds / baseline_seconds:.2f}x'
        )


if __name__ == '__main__':
    main()
