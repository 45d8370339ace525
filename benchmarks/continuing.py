"""Compare ``fit --from`` on 50 images of a new hospital with the previous model and a new ``fit``.

    python benchmarks/continuing.py RUN kvasir-train.json kvasir-test.json polypgen/C5 \\
        --minutes 4 --out DIR

NEW_HOSPITAL is split by group: 50 images are for training, and the other groups are the test set.
Repeat the command to resume.
"""

import argparse
from pathlib import Path

from timing import time_process

import mmpolyp
from mmpolyp.data.splits.groups import (
    ImageFingerprints,
    find_duplicate_links,
    find_groups,
    find_scene_links,
)
from mmpolyp.structures.coco_sets import (
    load_coco_with_absolute_paths,
    save_coco_with_relative_paths,
    select_coco_subset,
)
from mmpolyp.utils.files import read_json
from mmpolyp.utils.hashing import hash_values

TRAIN_IMAGE_COUNT = 50


def split_by_group(source: Path, output_directory: Path) -> tuple[Path, Path]:
    """Write a training and a test COCO file with no group in common, and return their paths."""
    imported = mmpolyp.import_labels(source, output_directory / 'all', only='train', overwrite=True)
    coco = load_coco_with_absolute_paths(imported.train)
    fingerprints = ImageFingerprints(coco['images'])
    fingerprints.read(range(len(coco['images'])))
    links = find_duplicate_links(fingerprints) + find_scene_links(fingerprints)
    groups = find_groups(coco, links).tolist()
    shuffled = sorted(
        zip(groups, coco['images'], strict=True), key=lambda pair: hash_values(pair[0])
    )
    train_groups = {group for group, _ in shuffled[:TRAIN_IMAGE_COUNT]}
    train_coco = select_coco_subset(coco, [image for _, image in shuffled[:TRAIN_IMAGE_COUNT]])
    test_coco = select_coco_subset(
        coco, [image for group, image in shuffled if group not in train_groups]
    )
    return (
        save_coco_with_relative_paths(output_directory / 'sample.json', train_coco),
        save_coco_with_relative_paths(output_directory / 'remainder.json', test_coco),
    )


def compute_ap(model_directory: Path, gt_path: Path, output_directory: Path) -> float:
    """Run ``detect`` on the images of ``gt_path``, and return the AP from 0 to 100."""
    detector = mmpolyp.Detector(model_directory)
    mmpolyp.detect(detector, gt_path, output_directory, draw=False, overwrite=True)
    detections = read_json(output_directory / 'detections.json')
    result = mmpolyp.measure(read_json(gt_path), detections, truth_file=gt_path, resamples=0)
    return 100 * result.metrics['AP']


def resolve_path(text: str) -> Path:
    return Path(text).resolve()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, help_text in {
        'run': 'run directory of the previous fit',
        'old_labels': 'labels that RUN was fitted on',
        'old_test': "COCO file of the previous hospital's test set",
        'new_hospital': 'labelled images of the new hospital, in any format that import reads',
    }.items():
        parser.add_argument(name, type=resolve_path, metavar=name.upper(), help=help_text)
    parser.add_argument(
        '--out', type=resolve_path, required=True, metavar='DIR', help='output directory'
    )
    parser.add_argument(
        '--minutes', type=float, default=2, help='time budget of each fit (default: %(default)s)'
    )
    args = parser.parse_args()
    train_path, test_path = split_by_group(args.new_hospital, args.out)
    variants = {
        'continued_with_old_labels': ['--from', args.run, '--labelled', args.old_labels],
        'continued': ['--from', args.run],
        'fresh': [],
    }

    def print_ap(name: str, run_directory: Path) -> None:
        new_ap, previous_ap = (
            compute_ap(run_directory / 'model', gt_path, args.out / 'detections')
            for gt_path in (test_path, args.old_test)
        )
        print(
            f'{name}: AP {new_ap:.1f} in the new hospital, {previous_ap:.1f} in the previous one',
            flush=True,
        )

    print(f'{len(read_json(test_path)["images"])} test images in the new hospital')
    print_ap('previous model', args.run)
    common_options = ['--labelled', train_path, '--test', test_path, '--minutes', args.minutes]
    for name, options in variants.items():
        time_process('-m', 'mmpolyp', 'fit', *options, *common_options, '--out', args.out / name)
        print_ap(name, args.out / name)


if __name__ == '__main__':
    main()
