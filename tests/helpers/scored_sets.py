"""Synthetic ground truth and detections for the evaluation tests."""

import contextlib
import copy
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

LESION_BOX, BACKGROUND_BOX = [10, 10, 40, 40], [200, 200, 30, 30]


def generate_random_dataset(
    seed, video_count=4, frame_count=12, class_count=2, has_crowds=False, has_ties=False
):
    """Generate ground truth and a results list, for ``video_count`` videos of equal length.

    They have boxes of every size, near misses, wrong classes, duplicates and negative frames.
    """
    rng = np.random.default_rng(seed)
    ground_truth = {
        'videos': [{'id': v, 'name': f'v{v}', 'fps': 25} for v in range(video_count)],
        'categories': [{'id': 9 - 2 * k, 'name': f'class {k}'} for k in range(class_count)],
        'images': [],
        'annotations': [],
    }
    results = []

    def sample_box():
        return [*rng.integers(0, 120, 2).tolist(), *rng.choice([16, 32, 60, 96, 130], 2).tolist()]

    def sample_category_id():
        return 9 - 2 * int(rng.integers(class_count))

    def add_detection(image_id, box, category_id):
        score = round(rng.uniform(0.05, 1), 1 if has_ties else 12)
        results.append(
            {'image_id': image_id, 'category_id': category_id, 'bbox': box, 'score': score}
        )

    for index, image_id in enumerate((rng.permutation(video_count * frame_count) + 1).tolist()):
        video_id, frame_id = divmod(index, frame_count)
        file_name = f'v{video_id}_{frame_id}.jpg'
        ground_truth['images'].append(
            {'id': image_id, 'file_name': file_name, 'video_id': video_id, 'frame_id': frame_id}
        )
        for instance_id in range(rng.integers(4)):
            box, category_id = sample_box(), sample_category_id()
            ground_truth['annotations'].append(
                {
                    'id': len(ground_truth['annotations']) + 1,
                    'image_id': image_id,
                    'category_id': category_id,
                    'bbox': box,
                    'area': box[2] * box[3],
                    'iscrowd': int(has_crowds and rng.random() < 0.15),
                    'instance_id': instance_id,
                    'unique_id': f'v{video_id}_{instance_id}',
                }
            )
            for _ in range(rng.integers(3)):
                jittered = (box + rng.integers(-6, 7, 4) * rng.integers(2)).tolist()
                predicted_id = category_id if rng.random() < 0.8 else sample_category_id()
                add_detection(image_id, jittered, predicted_id)
        for _ in range(rng.integers(3)):
            add_detection(image_id, sample_box(), sample_category_id())
    return ground_truth, results


def build_dataset(*patterns, fps=10):
    """Build ground truth and a results list, with a video per pattern and a frame per character.

    The characters are: '.' a negative frame, 'F' a negative frame with a false positive, 'm' a
    missed lesion, 'H' a detected lesion, 'w' a missed lesion with a false positive, and ' ' an
    unlabelled frame. Every detection scores 0.9.
    """
    ground_truth = {
        'videos': [{'id': v, 'name': f'v{v}.mp4', 'fps': fps} for v in range(len(patterns))],
        'categories': [{'id': 1, 'name': 'polyp'}],
        'images': [],
        'annotations': [],
    }
    results = []
    for video_id, pattern in enumerate(patterns):
        for frame_id, outcome in enumerate(pattern):
            if outcome == ' ':
                continue
            image_id, file_name = len(ground_truth['images']) + 1, f'v{video_id}.mp4'
            ground_truth['images'].append(
                {'id': image_id, 'file_name': file_name, 'video_id': video_id, 'frame_id': frame_id}
            )
            annotation = {'image_id': image_id, 'category_id': 1, 'bbox': LESION_BOX}
            if outcome in 'mHw':
                ground_truth['annotations'].append({**annotation, 'instance_id': 1})
            if outcome in 'FHw':
                box = LESION_BOX if outcome == 'H' else BACKGROUND_BOX
                results.append({**annotation, 'bbox': box, 'score': 0.9})
    return ground_truth, results


def convert_to_stills(ground_truth):
    """Replace each video frame with a still image named after its id."""
    images = [{'id': i['id'], 'file_name': f'{i["id"]}.jpg'} for i in ground_truth['images']]
    return {**ground_truth, 'videos': [], 'images': images}


def build_detections_json(ground_truth, results, **extra_fields):
    """Build what ``mmpolyp detect`` writes: the same files and class names, under other ids."""
    return {
        'videos': ground_truth['videos'],
        'images': [{**image, 'id': -image['id']} for image in reversed(ground_truth['images'])],
        'categories': [{**c, 'id': -c['id']} for c in ground_truth['categories']],
        'annotations': [
            {**box, 'image_id': -box['image_id'], 'category_id': -box['category_id']}
            for box in results
        ],
        **extra_fields,
    }


def run_cocoeval(ground_truth, results):
    """Run pycocotools' box evaluation, and return its ``COCOeval``."""
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {'info': {}, **copy.deepcopy(ground_truth)}
        coco.createIndex()
        evaluator = COCOeval(coco, coco.loadRes(copy.deepcopy(results)), 'bbox')
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator
