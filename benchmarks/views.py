"""Time loading a JPEG and augmenting it into two views on one core, against mmselfsup's pipeline.

python benchmarks/views.py JPEGS
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

import cv2
import torch
from mmengine.dataset import Compose

from mmpolyp.data.io.directories import find_files

sys.path.append(str(Path(__file__).parents[1] / 'tests'))
from helpers.references import build_mmselfsup_pipeline

MAX_IMAGE_COUNT = 600
CHUNK_SIZE = 50


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        'jpegs',
        type=Path,
        metavar='JPEGS',
        help=f'directory of JPEG images, of which the first {MAX_IMAGE_COUNT} are used',
    )
    args = parser.parse_args()
    warnings.simplefilter('ignore')
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    paths = [str(args.jpegs / name) for name in find_files(args.jpegs)][:MAX_IMAGE_COUNT]
    pipelines = {
        'mmselfsup': build_mmselfsup_pipeline(),
        'ours': Compose([dict(type='LoadFrame'), dict(type='TwoViews')]),
        'decoding only': Compose([dict(type='LoadFrame')]),
    }
    total_seconds = dict.fromkeys(pipelines, 0.0)
    # Interleaved, so that background load affects all pipelines equally.
    for offset in range(0, len(paths), CHUNK_SIZE):
        for name, pipeline in pipelines.items():
            start = time.perf_counter()
            for path in paths[offset : offset + CHUNK_SIZE]:
                pipeline({'img_path': path})
            total_seconds[name] += time.perf_counter() - start
    for name, seconds in total_seconds.items():
        ratio = total_seconds['mmselfsup'] / seconds
        print(f'{name}: {len(paths) / seconds:.0f} images/s, {ratio:.2f}x')


if __name__ == '__main__':
    main()
