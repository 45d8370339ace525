"""Time ``mmpolyp evaluate`` against pycocotools and true-colon, on LDPolypVideo's labels.

    python benchmarks/evaluate.py all-boxes.csv [--copies 10] [--no-peers] [--keep DIR]
    python benchmarks/evaluate.py --recording FRAMES [--boxes-per-frame 20] --no-peers

The detections are synthetic. Each evaluator runs in a separate process that reads the same two
JSON files.
"""

import argparse
import csv
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from timing import time_process

BOX_SCALE = np.array([560, 480, 560, 480])  # from normalised coordinates to pixels
PYCOCOTOOLS_SCRIPT = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
gt_coco = COCO(sys.argv[1])
evaluator = COCOeval(gt_coco, gt_coco.loadRes(sys.argv[2]), 'bbox')
evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
print(evaluator.stats[0])
"""
TRUE_COLON_SCRIPT = """
import sys, true_colon
evaluator = true_colon.create_evaluator(canonicalizer='stem_int_suffix', id_source='gt_integer')
print(evaluator.evaluate_paths(*sys.argv[1:]).coco.ap)
"""


def read_ground_truth(csv_path: Path, repeat_count: int) -> dict:
    """Return ``csv_path`` as a COCO dataset, with each video ``repeat_count`` times."""
    videos, images, annotations = {}, {}, []
    rows = list(csv.DictReader(csv_path.read_text().splitlines()))
    for repeat_index in range(repeat_count):
        for row in rows:
            file_name = f'{repeat_index}-{row["image_filename"]}'
            name, _, frame_id = Path(file_name).stem.rpartition('_')
            video = videos.setdefault(name, {'id': len(videos) + 1, 'name': name, 'fps': 25})
            image = {'file_name': file_name, 'video_id': video['id'], 'frame_id': int(frame_id)}
            image = images.setdefault(file_name, {'id': len(images) + 1, **image})
            if row['cx']:
                normalised_box = [float(row[key]) for key in ('cx', 'cy', 'bw', 'bh')]
                x, y, w, h = (BOX_SCALE * normalised_box).tolist()
                box = {'bbox': [x - w / 2, y - h / 2, w, h], 'area': w * h, 'iscrowd': 0}
                annotations.append(
                    {'id': len(annotations) + 1, 'image_id': image['id'], 'category_id': 1, **box}
                )
    return {
        'info': {},
        'videos': list(videos.values()),
        'images': list(images.values()),
        'annotations': annotations,
        'categories': [{'id': 1, 'name': 'polyp'}],
    }


def generate_detections(gt_coco: dict) -> list[dict]:
    """Simulate a detector with autocorrelated scores and about two false positives per frame."""
    rng, detections = np.random.default_rng(0), []
    image_id_limit = len(gt_coco['images']) + 1
    tp_drift, fp_drift = (
        np.convolve(rng.normal(size=image_id_limit), np.ones(25) / 5, 'same') for _ in range(2)
    )

    def add_detection(image_id: int, box: np.ndarray, logit: float) -> None:
        score = round(float(1 / (1 + np.exp(-logit))), 4)
        bbox = box.round(1).tolist()
        detections.append({'image_id': image_id, 'category_id': 1, 'bbox': bbox, 'score': score})

    for annotation in gt_coco['annotations']:
        if rng.random() < 0.95:
            image_id, gt_box = annotation['image_id'], annotation['bbox']
            jittered_box = gt_box + np.tile(gt_box[2:], 2) * rng.uniform(-0.15, 0.15, 4)
            add_detection(image_id, jittered_box, 1.5 * tp_drift[image_id] + rng.normal(0.3, 0.3))
    for image_id in range(1, image_id_limit):
        for _ in range(rng.integers(1, 4)):
            random_box = rng.uniform([0, 0, 20, 20], [440, 360, 120, 120])
            add_detection(image_id, random_box, fp_drift[image_id] + rng.normal(-2.7, 0.3))
    return detections


def generate_recording(frame_count: int, boxes_per_frame: int) -> tuple[dict, dict]:
    """Return ground truth and low-score detections for a video with a lesion in 10% of frames."""
    rng, size = np.random.default_rng(0), {'width': 560, 'height': 480}
    common_fields = {
        'videos': [{'id': 1, 'name': 'long.mp4', 'fps': 25}],
        'categories': [{'id': 1, 'name': 'polyp'}],
        'images': [
            {'id': i, 'file_name': 'long.mp4', 'video_id': 1, 'frame_id': i, 'time': i / 25, **size}
            for i in range(frame_count)
        ],
    }
    lesion = {'category_id': 1, 'bbox': [200, 150, 90, 90]}
    annotations = [{'image_id': i, **lesion} for i in range(frame_count) if i % 2500 < 250]
    box_count = frame_count * boxes_per_frame
    boxes = rng.uniform([0, 0, 20, 20], [440, 360, 120, 120], (box_count, 4)).round(2).tolist()
    scores = rng.beta(1, 15, box_count).round(6).tolist()
    detections = [
        {'id': i, 'image_id': i // boxes_per_frame, 'category_id': 1, 'bbox': box, 'score': score}
        for i, (box, score) in enumerate(zip(boxes, scores, strict=True))
    ]
    return common_fields | {'annotations': annotations}, common_fields | {'annotations': detections}


def write_inputs(args: argparse.Namespace, gt_path: Path, detections_path: Path) -> str:
    """Write the two JSON files, and return a description of their size."""
    if args.recording:
        gt_coco, detections = generate_recording(args.recording, args.boxes_per_frame)
    else:
        gt_coco = read_ground_truth(args.csv_path, args.copies)
        detections = generate_detections(gt_coco)
    gt_path.write_text(json.dumps(gt_coco))
    detections_path.write_text(json.dumps(detections))
    detections_mb = detections_path.stat().st_size / 1e6
    return f'{len(gt_coco["images"]):,} frames, {detections_mb:.0f} MB of detections'


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        'csv_path',
        type=Path,
        nargs='?',
        metavar='CSV',
        help='ground truth, with the columns image_filename, label, cx, cy, bw, bh',
    )
    parser.add_argument(
        '--recording',
        type=int,
        metavar='FRAMES',
        help='generate one video of this length instead of reading CSV',
    )
    parser.add_argument(
        '--boxes-per-frame',
        type=int,
        default=20,
        metavar='N',
        help='detections per frame of --recording (default: %(default)s)',
    )
    parser.add_argument(
        '--copies',
        type=int,
        default=1,
        metavar='N',
        help='number of copies of each video in CSV (default: %(default)s)',
    )
    parser.add_argument('--no-peers', action='store_true', help='skip pycocotools and true-colon')
    parser.add_argument(
        '--keep', type=Path, metavar='DIR', help='keep the inputs and the report in DIR'
    )
    args = parser.parse_args()
    if not (args.csv_path or args.recording):
        parser.error('either CSV or --recording is required')
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = args.keep or Path(temporary_directory)
        directory.mkdir(exist_ok=True)
        input_paths = directory / 'ground_truth.json', directory / 'results.json'
        # In a separate process, because a child inherits its parent's peak RSS.
        with ProcessPoolExecutor(1) as executor:
            print(executor.submit(write_inputs, args, *input_paths).result())
        command = '-m', 'mmpolyp', 'evaluate', *input_paths, '--out', directory, '--overwrite'
        for name, options in ('mmpolyp, no intervals', ['--resamples', 0]), ('mmpolyp', []):
            result = time_process(*command, *options)
            ap = json.loads((directory / 'metrics.json').read_text())['AP']
            print(f'{name:<24}{result}  AP {ap:.9f}')
        if not args.no_peers:
            peer_scripts = {'pycocotools': PYCOCOTOOLS_SCRIPT, 'true-colon': TRUE_COLON_SCRIPT}
            for name, script in peer_scripts.items():
                result = time_process('-c', script, *input_paths)
                print(f'{name:<24}{result}  AP {float(result.output.split()[-1]):.9f}')


if __name__ == '__main__':
    main()
