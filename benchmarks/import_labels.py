"""Time ``mmpolyp import`` on a full-size LDPolypVideo tree, against a minimal conversion script.

    python benchmarks/import_labels.py all-boxes.csv STILLS TREE

The first run builds TREE (2 GB, about a minute). The labels are real, and each video is a pan
across one image from STILLS.
"""

import argparse
import csv
import json
import math
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import cv2
from PIL import Image

from mmpolyp.data.io.directories import find_files
from mmpolyp.data.io.images import read_image
from mmpolyp.structures.coco import load_coco

WIDTH, HEIGHT = 560, 480


def build_dataset(csv_path, stills_directory, dataset_directory):
    """Write generated frames and the boxes of ``csv_path`` in LDPolypVideo's directory layout."""
    videos = defaultdict(lambda: defaultdict(list))
    with open(csv_path, newline='') as file:
        for row in csv.DictReader(file):
            _, video_id, frame_id = Path(row['image_filename']).stem.split('_')
            boxes = videos[int(video_id)][frame_id]
            if row['label']:
                x, y, w, h = (float(row[key]) for key in ('cx', 'cy', 'bw', 'bh'))
                corners = (x - w / 2, y - h / 2, x + w / 2, y + h / 2)
                pairs = zip(corners, (WIDTH, HEIGHT) * 2, strict=True)
                boxes.append(' '.join(str(round(value * size)) for value, size in pairs))
    still_names = find_files(stills_directory)
    for (video_id, frames), still_name in zip(videos.items(), still_names, strict=False):
        still = cv2.resize(read_image(stills_directory / still_name), (WIDTH + 200, HEIGHT + 200))
        split_directory = dataset_directory / ('TrainValid' if video_id <= 100 else 'Test')
        image_directory = split_directory / f'Images/{video_id}'
        label_directory = split_directory / f'Annotations/{video_id}'
        image_directory.mkdir(parents=True)
        label_directory.mkdir(parents=True)
        for frame_id, boxes in frames.items():
            x, y = (round(100 + 100 * math.sin(int(frame_id) / period)) for period in (23, 37))
            crop = still[y : y + HEIGHT, x : x + WIDTH]
            image_path = image_directory / f'{frame_id}.jpg'
            cv2.imwrite(str(image_path), crop, [cv2.IMWRITE_JPEG_QUALITY, 90])
            label_text = '\n'.join([str(len(boxes)), *boxes]) + '\n'
            (label_directory / f'{frame_id}.txt').write_text(label_text)


def convert_without_checks(dataset_directory, output_directory):
    """Convert to COCO with no input checks, duplicate search or validation split: the baseline."""
    for directory_name, split in (('TrainValid', 'train'), ('Test', 'test')):
        split_directory = dataset_directory / directory_name
        images, annotations = [], []
        for index, path in enumerate(sorted(split_directory.glob('Images/*/*.jpg'))):
            with Image.open(path) as image:
                size = {'width': image.width, 'height': image.height}
            images.append({'id': index, 'file_name': str(path), **size})
            label_path = split_directory / 'Annotations' / path.parent.name / f'{path.stem}.txt'
            for line in label_path.read_text().splitlines()[1:]:
                x1, y1, x2, y2 = map(int, line.split())
                box = [x1, y1, x2 - x1, y2 - y1]
                annotations.append({'image_id': index, 'category_id': 1, 'bbox': box})
        coco = {'images': images, 'annotations': annotations}
        coco['categories'] = [{'id': 1, 'name': 'polyp'}]
        (output_directory / f'{split}.json').write_text(json.dumps(coco))


def run_import_command(dataset_directory, output_directory):
    arguments = ['import', dataset_directory, '--out', output_directory]
    command = [sys.executable, '-m', 'mmpolyp', *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, help_text in {
        'csv': 'boxes, with the columns image_filename, label, cx, cy, bw, bh',
        'stills': 'directory with at least one image for each video in CSV',
        'tree': 'dataset directory, built if it does not exist',
    }.items():
        parser.add_argument(name, type=Path, metavar=name.upper(), help=help_text)
    args = parser.parse_args()
    if not args.tree.exists():
        build_dataset(args.csv, args.stills, args.tree)
    for path in args.tree.glob('*/*/*/*'):  # warm the page cache for both converters
        path.read_bytes()
    converters = {'minimal script': convert_without_checks, 'mmpolyp import': run_import_command}
    for name, convert_dataset in converters.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            output_directory = Path(temporary_directory)
            start = time.perf_counter()
            convert_dataset(args.tree, output_directory)
            seconds = time.perf_counter() - start
            splits = {
                path.stem: load_coco(path) for path in sorted(output_directory.glob('*.json'))
            }
        frame_counts = ', '.join(
            f'{split} {len(coco["images"]):,}' for split, coco in splits.items()
        )
        box_count = sum(len(coco['annotations']) for coco in splits.values())
        print(f'{name:<15}{seconds:5.1f} s   {frame_counts}; {box_count:,} boxes')
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(f'mmpolyp import: {cpu_seconds:.1f} CPU s, peak RSS {usage.ru_maxrss / 1024:.0f} MB')


if __name__ == '__main__':
    main()
