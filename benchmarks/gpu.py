"""Check mmpolyp on this machine's GPU: the GPU tests, a short fit, and the training benchmarks.

    python benchmarks/gpu.py [COCO]

It needs no network, and prints a Markdown table. By default the benchmarks use synthetic frames.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from timing import time_process
from train_command import DEFAULTS, ROOT, compare_throughput

from mmpolyp.data.synthetic.clip_writer import write_clips

# The other tests hide the GPU, or do not train.
GPU_TESTS = ('fast_loop', 'ops', 'learning', 'fpsiam', 'hsl')


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('coco', nargs='?', type=Path, metavar='COCO', help='labelled JPEG images')
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit('torch finds no GPU; mmpolyp doctor may show why')
    print(f'| {torch.cuda.get_device_name()}, torch {torch.__version__} | result |\n|---|---|')
    test_paths = [ROOT / f'tests/plugin/test_{name}.py' for name in GPU_TESTS]
    tests = time_process('-m', 'pytest', '-rf', *test_paths)
    print(f'| GPU tests | {tests.output.splitlines()[-1]} |', flush=True)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        demo = time_process('-m', 'mmpolyp', 'demo', '--out', directory / 'demo')
        ap = json.loads((directory / 'demo/run/metrics.json').read_text())['AP']
        print(f'| fit on synthetic clips | {100 * ap:.1f} AP in {demo.seconds:.0f} s |', flush=True)
        coco_path = args.coco or write_clips(directory / 'clips', 8, 100, jpeg=True, every=4)
        for task, (batch_size, step_count) in DEFAULTS.items():
            stock, ours = compare_throughput(task, coco_path, batch_size, step_count)
            result = f'{ours:,.0f} images/s against {stock:,.0f}: {ours / stock:.1f}x'
            print(f'| {task} training, against the stock stack | {result} |', flush=True)


if __name__ == '__main__':
    main()
