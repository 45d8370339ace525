"""Measure the time and memory of ``suggest`` and ``detect`` on a pool, and on a tenth of it.

    python benchmarks/large_pool.py MODEL IMAGES [--frames N]

The frames are random crops of IMAGES, resized to 256 px.
"""

import argparse
import random
import tempfile
from pathlib import Path

from timing import time_process

from mmpolyp.data.io.directories import find_files
from mmpolyp.data.io.images import read_image, write_image
from mmpolyp.utils.files import write_json
from mmpolyp.utils.resizing import resize_image

IMAGE_SIZE = 256
MAX_MARGIN = int(0.3 * IMAGE_SIZE)  # pixels cropped from each edge


def write_crops(source_directory: Path, output_directory: Path, crop_count: int) -> list[dict]:
    """Write random crops, and return their image entries for a COCO file in the same directory."""
    rng, source_names, entries = random.Random(0), list(find_files(source_directory)), []
    size = IMAGE_SIZE, IMAGE_SIZE
    for source_index, source_name in enumerate(source_names):
        image = resize_image(read_image(source_directory / source_name), size)
        for image_id in range(source_index, crop_count, len(source_names)):
            top, bottom, left, right = (rng.randint(1, MAX_MARGIN) for _ in range(4))
            name = f'{rng.getrandbits(64):x}.jpg'
            crop = resize_image(image[top:-bottom, left:-right], size)
            write_image(output_directory / name, crop)
            entries.append(dict(id=image_id, file_name=name, width=IMAGE_SIZE, height=IMAGE_SIZE))
    return sorted(entries, key=lambda entry: entry['id'])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('model', metavar='MODEL', help='model directory')
    parser.add_argument('images', type=Path, metavar='IMAGES', help='directory of source images')
    parser.add_argument(
        '--frames',
        type=int,
        default=20000,
        metavar='N',
        help='size of the larger pool (default: %(default)s)',
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        entries = write_crops(args.images, Path(directory), args.frames)
        for frame_count in args.frames // 10, args.frames:
            pool_path = Path(directory, f'{frame_count}.json')
            write_json(pool_path, dict(images=entries[:frame_count], annotations=[], categories=[]))
            for command, option in ('detect', '--no-draw'), ('suggest', '--count=100'):
                output_directory = Path(directory, f'{command}{frame_count}')
                arguments = args.model, pool_path, option, '--out', output_directory
                result = time_process('-m', 'mmpolyp', command, *arguments)
                print(f'{frame_count:7,} frames, {command:8}{result}', flush=True)


if __name__ == '__main__':
    main()
