"""Compare training on suggested frames with training on random ones, using withheld labels.

    python benchmarks/suggest.py kvasir-train-80.json polypgen-dev.json cp-child-a/ \\
        polypgen-test.json --out DIR

An initial model is trained on START. It is then fine-tuned on START plus 100 suggested, 100 random
or 200 random frames, and evaluated on TEST. There are two pools: "plain" is POOL itself, and
"hospital" has simulated recordings made from POOL and NEGATIVES. Repeat the command to resume.
"""

import argparse
import random
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean

import cv2
import numpy as np

import mmpolyp.plugin  # before mmdet, which needs its patches
from mmpolyp.data.fov.field_of_view import detect_fov_box
from mmpolyp.data.io.images import read_image, write_image
from mmpolyp.export.exporter import export_model
from mmpolyp.structures.coco_sets import (
    load_coco_with_absolute_paths,
    merge_coco_datasets,
    save_coco_with_relative_paths,
    select_coco_subset,
)
from mmpolyp.training import configs, jobs
from mmpolyp.training.result_cache import run_cached
from mmpolyp.training.runner import remove_loops

SUGGESTION_COUNT = 100
PATIENT_COUNT, SCENES_PER_PATIENT = 100, 10
LESION_SCENE_FRACTION = 0.12
MEAN_FRAMES_PER_SCENE = 4
POOL_FPS = 2.5
FRAME_SIZE = 320


def sample_negative_window(image, boxes, rng):
    """Return a large xyxy window in the field of view that overlaps none of ``boxes``, or None."""
    x1, y1, x2, y2 = detect_fov_box(image)
    for fraction in np.linspace(0.7, 0.45, 40):
        width, height = fraction * (x2 - x1), fraction * (y2 - y1)
        left, top = rng.uniform(x1, x2 - width), rng.uniform(y1, y2 - height)
        if not any(
            x < left + width and left < x + w and y < top + height and top < y + h
            for x, y, w, h in boxes
        ):
            return left, top, left + width, top + height
    return None


def generate_frames(image, window, boxes, rng):
    """Yield near-duplicate (frame, boxes) pairs, by jittering ``window`` and the brightness."""
    corners = np.reshape(window, (2, 2)).astype(float)
    window_size = corners[1] - corners[0]
    frame_size = FRAME_SIZE, FRAME_SIZE
    for _ in range(rng.geometric(1 / MEAN_FRAMES_PER_SCENE)):
        start, end = corners + window_size * rng.uniform(0, 0.05, (2, 2)) * [[1], [-1]]
        (x1, y1), (x2, y2) = start.astype(int), end.astype(int)
        frame = cv2.resize(image[y1:y2, x1:x2], frame_size, interpolation=cv2.INTER_AREA)
        scale = FRAME_SIZE / np.array([x2 - x1, y2 - y1])
        frame_boxes = []
        for x, y, width, height in boxes:
            box = np.array([[x, y], [x + width, y + height]])
            top_left, bottom_right = ((box - (x1, y1)) * scale).clip(0, FRAME_SIZE)
            box_size = bottom_right - top_left
            if min(box_size) > 3:
                frame_boxes.append([*top_left.tolist(), *box_size.tolist()])
        yield cv2.convertScaleAbs(frame, alpha=rng.uniform(0.92, 1.08)), frame_boxes


def sample_scenes(stills, negatives_directory, rng):
    """Yield (image, window, boxes) for each scene. Each lesion appears in at most one scene."""
    gt_boxes = defaultdict(list)
    for annotation in stills['annotations']:
        gt_boxes[annotation['image_id']].append(annotation['bbox'])
    positives = iter(
        rng.permutation([entry for entry in stills['images'] if gt_boxes[entry['id']]])
    )
    # The stills count twice, so that most negative scenes are from the same endoscopes as lesions.
    negatives = [{'id': None, 'file_name': path} for path in sorted(negatives_directory.iterdir())]
    backgrounds = iter(rng.permutation(2 * stills['images'] + negatives))
    while True:
        if rng.random() < LESION_SCENE_FRACTION:
            entry = next(positives)
            image = read_image(entry['file_name'])
            yield image, detect_fov_box(image), gt_boxes[entry['id']]
            continue
        for entry in backgrounds:
            image, boxes = read_image(entry['file_name']), gt_boxes[entry['id']]
            window = sample_negative_window(image, boxes, rng) if boxes else detect_fov_box(image)
            if window:
                yield image, window, []
                break


def build_hospital_pool(stills, negatives_directory, output_directory, seed):
    """Return a COCO dataset of recordings whose frames are mostly negative and near-duplicates.

    Each image entry has a ``scene`` key. A dataset already in ``output_directory`` is reused.
    """
    gt_path = output_directory / 'ground_truth.json'
    if gt_path.exists():
        return load_coco_with_absolute_paths(gt_path)
    rng = np.random.default_rng(seed)
    scenes = sample_scenes(stills, negatives_directory, rng)
    pool = {'categories': stills['categories'], 'videos': [], 'images': [], 'annotations': []}
    category_id = stills['categories'][0]['id']
    for patient_id in range(PATIENT_COUNT):
        pool['videos'].append({'id': patient_id, 'name': f'case{patient_id}', 'fps': POOL_FPS})
        frames = (
            (scene_index, frame)
            for scene_index in range(SCENES_PER_PATIENT)
            for frame in generate_frames(*next(scenes), rng=rng)
        )
        for frame_id, (scene_index, (image, boxes)) in enumerate(frames):
            path = output_directory / f'case{patient_id}' / f'frame_{frame_id:04}.jpg'
            write_image(path, image, 92)
            image_id = len(pool['images'])
            entry = dict(id=image_id, file_name=str(path), width=FRAME_SIZE, height=FRAME_SIZE)
            scene = f'{patient_id}/{scene_index}'
            pool['images'].append(dict(entry, video_id=patient_id, frame_id=frame_id, scene=scene))
            pool['annotations'] += [
                dict(image_id=image_id, category_id=category_id, bbox=box) for box in boxes
            ]
    save_coco_with_relative_paths(gt_path, pool)
    return pool


def train_detector(directory, labels, step_count, seed, initial_checkpoint=None):
    """Train ``realtime_n`` on ``labels``, and return its config and checkpoint."""
    cfg = configs.load_config('realtime_n', {'randomness.seed': seed})
    cfg.train_dataloader.dataset.ann_file = str(
        save_coco_with_relative_paths(directory / 'train.json', labels)
    )
    remove_loops(cfg, 'val')
    configs.set_training_length(cfg, 1, step_count)
    if initial_checkpoint:
        cfg.load_from, cfg.model.backbone.init_cfg = str(initial_checkpoint), None
    return cfg, jobs.train_or_resume(directory / 'training', cfg)


def compute_ap(cfg, checkpoint, gt_path):
    """Return the AP of ``checkpoint`` on ``gt_path``, from 0 to 100."""
    metrics, _ = jobs.evaluate_checkpoint(cfg, checkpoint, gt_path)
    return 100 * metrics['AP']


def select_suggested_images(model_directory, pool, labelled_path, directory):
    """Return the image entries that ``suggest`` selects from ``pool``, without its annotations."""

    def run_suggest():
        unlabelled_path = save_coco_with_relative_paths(
            directory / 'pool.json', {**pool, 'annotations': []}
        )
        suggestions = mmpolyp.suggest(
            model_directory,
            unlabelled_path,
            directory / 'out',
            count=SUGGESTION_COUNT,
            labelled=labelled_path,
            overwrite=True,
        )
        return [str(frame.source_file) for frame in suggestions.frames]

    suggested_paths = set(run_cached(directory, run_suggest))
    return [entry for entry in pool['images'] if entry['file_name'] in suggested_paths]


def count_lesion_scenes(coco):
    """Count the scenes with an annotation. An image without a ``scene`` key counts as one scene."""
    positive_ids = {annotation['image_id'] for annotation in coco['annotations']}
    positives = (entry for entry in coco['images'] if entry['id'] in positive_ids)
    return len({entry.get('scene', entry['id']) for entry in positives})


def resolve_path(text):
    return Path(text).resolve()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, help_text in {
        'start': 'COCO file to train the initial model on',
        'pool': 'COCO file of still images, whose labels are withheld until they are selected',
        'negatives': 'directory of negative frames',
        'test': 'COCO file of the test set',
    }.items():
        parser.add_argument(name, type=resolve_path, metavar=name.upper(), help=help_text)
    parser.add_argument(
        '--out', type=resolve_path, required=True, metavar='DIR', help='output directory'
    )
    parser.add_argument(
        '--steps', type=int, default=250, help='fine-tuning steps (default: %(default)s)'
    )
    parser.add_argument(
        '--seeds', type=int, default=3, help='number of seeds (default: %(default)s)'
    )
    args = parser.parse_args()
    initial_labels = load_coco_with_absolute_paths(args.start)
    stills = load_coco_with_absolute_paths(args.pool)
    model_directory = args.out / 'model'
    cfg, initial_checkpoint = train_detector(args.out / 'start', initial_labels, 250, seed=0)
    if not (model_directory / 'model.json').exists():
        export_model(initial_checkpoint, model_directory)
    print(f'initial model: AP {compute_ap(cfg, initial_checkpoint, args.test):.1f}')

    results = defaultdict(list)
    for pool_name in 'hospital', 'plain':
        for seed in range(args.seeds):
            directory = args.out / pool_name / f'seed{seed}'
            pool = stills
            if pool_name == 'hospital':
                pool = build_hospital_pool(stills, args.negatives, directory / 'pool', seed)
            random_images = random.Random(seed).sample(pool['images'], 2 * SUGGESTION_COUNT)
            suggested_images = select_suggested_images(
                model_directory, pool, args.start, directory / 'suggest'
            )
            images_by_strategy = {
                f'{SUGGESTION_COUNT} suggested': suggested_images,
                f'{SUGGESTION_COUNT} random': random_images[:SUGGESTION_COUNT],
                f'{2 * SUGGESTION_COUNT} random': random_images,
            }
            for strategy, images in images_by_strategy.items():
                selection = select_coco_subset(pool, images)
                labels = merge_coco_datasets([initial_labels, selection])
                work_directory = directory / f'{strategy.replace(" ", "_")}_{args.steps}_steps'
                cfg, checkpoint = train_detector(
                    work_directory, labels, args.steps, seed, initial_checkpoint
                )
                ap = compute_ap(cfg, checkpoint, args.test)
                results[pool_name, strategy].append((ap, count_lesion_scenes(selection)))
                print(f'{pool_name}, seed {seed}, {strategy}: AP {ap:.1f}', flush=True)
    for (pool_name, strategy), seed_results in results.items():
        aps, scene_counts = zip(*seed_results, strict=True)
        formatted_aps = ', '.join(f'{ap:.1f}' for ap in aps)
        print(
            f'{pool_name}, {strategy}: AP {mean(aps):.1f} ({formatted_aps}); '
            f'lesion scenes {mean(scene_counts):.0f}'
        )
    print(f'CPU minutes: {time.process_time() / 60:.1f}')


if __name__ == '__main__':
    main()
