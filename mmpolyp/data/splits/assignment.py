"""Hash-based assignment of groups to splits, so that adding labels moves no existing group."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mmpolyp.data.io.directories import get_natural_sort_key
from mmpolyp.data.splits.groups import ImageFingerprints, group_images
from mmpolyp.data.splits.name_parsing import get_original_stem, parse_patient_identifier
from mmpolyp.data.splits.pseudonyms import decrypt_identifier
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.coco_sets import select_coco_subset
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.hashing import hash_text

SPLITS = ('train', 'val', 'test')  # a group that is in two of them stays in the later one
SplitAssignment = dict[int, str]  # the split of each image, by image index

INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2
_LAST_NUMBER = re.compile(r'(.*?)(\d{1,9})(\D*)', re.S)


@dataclass(eq=False)
class Group:
    """Images that must be in the same split. A group that has a ``split`` is not reassigned."""

    name: str
    image_indices: list[int]
    category_ids: set = field(default_factory=set)  # of its annotations
    split: str | None = None


def collect_groups(
    coco: Coco, group_labels: np.ndarray, image_indices: Iterable[int]
) -> list[Group]:
    """Group the images at ``image_indices`` by their ``group_labels``.

    A group is named after the first of its patients, videos or file stems in natural sort order.
    """
    video_names = {video['id']: str(video.get('name', video['id'])) for video in coco['videos']}
    categories_by_image = defaultdict(set)
    for annotation in coco['annotations']:
        categories_by_image[annotation['image_id']].add(annotation['category_id'])

    def get_group_name(image: dict) -> str:
        # Both are normalised in the same way, since a patient's few stills may grow into a video.
        for name in (
            image.get('patient'),
            image.get('patient_code'),
            video_names.get(image.get('video_id')),
        ):
            if name not in (None, ''):
                return ' '.join(decrypt_identifier(parse_patient_identifier(name)))
        return get_original_stem(image['file_name'])

    indices_by_label = defaultdict(list)
    for index in image_indices:
        indices_by_label[group_labels[index]].append(index)
    groups = []
    for indices in indices_by_label.values():
        images = [coco['images'][index] for index in indices]
        name = min({get_group_name(image) for image in images}, key=get_natural_sort_key)
        category_ids = set().union(*(categories_by_image[image['id']] for image in images))
        groups.append(Group(name, indices, category_ids))
    return groups


def partition_by_group(coco: Coco, fractions: Sequence[float], seed: int = 0) -> list[Coco]:
    """Partition a dataset with absolute file names group-wise, into parts of about ``fractions``.

    ``fractions`` are normalised. If there are fewer groups than parts, the last parts are empty.

    Raises:
        MMPolypError: If an image cannot be read.
    """
    images = coco['images']
    fingerprints = ImageFingerprints(images)
    group_labels, _ = group_images(coco, fingerprints)
    if fingerprints.errors:
        raise MMPolypError(min(fingerprints.errors.values()))
    groups = collect_groups(coco, group_labels, range(len(images)))
    parts = {str(index): fraction / sum(fractions) for index, fraction in enumerate(fractions)}
    assign_splits(groups, parts, seed)
    part_indices = (
        [index for group in groups if group.split == part for index in group.image_indices]
        for part in parts
    )
    return [
        select_coco_subset(coco, (images[index] for index in sorted(indices)))
        for indices in part_indices
    ]


def hash_to_unit_interval(name: str, seed: int) -> float:
    """Map ``name`` to a uniformly distributed number in [0, 1).

    Names that differ only in their last number form a golden-ratio low-discrepancy sequence. That
    spreads even a few patients or videos evenly, which a plain hash would not.
    """
    match = _LAST_NUMBER.fullmatch(name)
    template, number = (f'{match[1]}#{match[3]}', int(match[2])) if match else (name, 0)
    offset = int(hash_text(f'{seed} {template}', 12), 16) / 2**48
    return (offset + number * INVERSE_GOLDEN_RATIO) % 1


def assign_splits(groups: Sequence[Group], fractions: Mapping[str, float], seed: int) -> None:
    """Set the ``split`` of each group that has none.

    Each split has a subinterval of [0, 1), and gets the groups whose hash is in it. Groups are then
    moved only if a split has no lesion, or if the first split lacks a class or has less than half
    its fraction of the images.

    Args:
        fractions: The fraction of each split, in descending priority. They sum to 1.
    """
    primary_split, *other_splits = fractions
    # The primary split is in the middle, so that changing one other fraction affects only the two.
    order = [*other_splits[:1], primary_split, *other_splits[1:]]
    ends = np.cumsum([fractions[split] for split in order])
    hashes = {
        group: hash_to_unit_interval(group.name, seed) for group in groups if group.split is None
    }
    for group, value in hashes.items():
        group.split = order[ends[:-1].searchsorted(value, 'right')]

    centres = {split: end - fractions[split] / 2 for split, end in zip(order, ends, strict=True)}
    positive_groups = [group for group in groups if group.category_ids]
    _fill_empty_splits(positive_groups, list(fractions), hashes, centres)
    _fill_empty_splits(groups, list(fractions), hashes, centres)
    min_image_count = fractions[primary_split] / 2 * _count_images(groups)
    _fill_primary_split(primary_split, groups, hashes, min_image_count)


def _fill_empty_splits(
    groups: Sequence[Group],
    splits: list[str],
    hashes: dict[Group, float],
    centres: dict[str, float],
) -> None:
    """Move a group to each empty split, from a split with several or else of lower priority."""
    for rank, split in enumerate(splits):
        counts = Counter(group.split for group in groups)
        donors = [other for other in splits if counts[other] > 1] or splits[rank + 1 :]
        movable = [group for group in groups if group in hashes and group.split in donors]
        if movable and not counts[split]:
            # Negative groups come first, so that no split loses its only lesion.
            movable.sort(
                key=lambda group: (bool(group.category_ids), abs(hashes[group] - centres[split]))
            )
            movable[0].split = split


def _fill_primary_split(
    split: str, groups: Sequence[Group], movable: Iterable[Group], min_image_count: float
) -> None:
    """Move groups to ``split``, largest first, until it has every class and enough images."""
    members = [group for group in groups if group.split == split]
    missing_categories = {category for group in groups for category in group.category_ids}
    missing_categories -= {category for group in members for category in group.category_ids}
    missing_image_count = min_image_count - _count_images(members)
    stratum_sizes = Counter((group.split, bool(group.category_ids)) for group in groups)
    for group in sorted(movable, key=lambda group: -len(group.image_indices)):
        is_needed = missing_image_count > 0 or missing_categories & group.category_ids
        stratum = group.split, bool(group.category_ids)
        if is_needed and group.split != split and stratum_sizes[stratum] > 1:
            stratum_sizes[stratum] -= 1
            group.split = split
            missing_categories -= group.category_ids
            missing_image_count -= len(group.image_indices)


def _count_images(groups: Iterable[Group]) -> int:
    return sum(len(group.image_indices) for group in groups)
