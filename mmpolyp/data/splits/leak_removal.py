"""Finding and removing the groups and duplicates that an assignment has in two splits."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mmpolyp.data.splits.assignment import SPLITS, SplitAssignment, collect_groups
from mmpolyp.data.splits.groups import Link, find_groups, label_connected_components
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.diagnostics import Diagnostic, Severity

SPLIT_REPLACED = Diagnostic(
    'split-replaced',
    Severity.WARNING,
    'Resplit these images, because too many of their patients or videos were in two splits',
)
_RESPLIT_HINT = '(`import --resplit` keeps them)'


def _find_leaking_images(assignment: SplitAssignment, group_labels: np.ndarray) -> dict[int, int]:
    """Map each image that is not in its group's last split to an image of the group that is."""
    order = sorted(assignment, key=lambda index: (SPLITS.index(assignment[index]), index))
    last_indices = {group_labels[index]: index for index in order}
    return {
        index: last_index
        for index in sorted(assignment)
        if assignment[index] != assignment[last_index := last_indices[group_labels[index]]]
    }


def drop_leaking_groups(
    assignment: SplitAssignment,
    group_labels: np.ndarray,
    file_names: Sequence[str],
    min_kept_fraction: float,
) -> tuple[SplitAssignment, list[Diagnostic]]:
    """Keep each group only in the last of its splits, in the order of ``SPLITS``.

    Returns:
        The remaining assignment, which is empty if less than ``min_kept_fraction`` of train would
        remain, and a diagnostic for each removed image.
    """
    leaking = _find_leaking_images(assignment, group_labels)
    kept = {index: split for index, split in assignment.items() if index not in leaking}
    train_count = list(assignment.values()).count('train')
    if list(kept.values()).count('train') < min_kept_fraction * train_count:
        return {}, SPLIT_REPLACED.with_paths(file_names[index] for index in assignment)
    cause = 'because their patient, video or duplicate is in two splits'
    return kept, [
        _build_warning('leaking-group', assignment[index], cause).with_path(file_names[index])
        for index in leaking
    ]


def drop_leaking_duplicates(
    assignment: SplitAssignment, duplicates: list[Link], file_names: Sequence[str]
) -> tuple[SplitAssignment, list[Diagnostic]]:
    """Keep the duplicates of an image only in the last of their splits.

    Returns:
        The remaining assignment, and a diagnostic for each removed image.
    """
    labels = label_connected_components(len(file_names), duplicates)
    leaking = _find_leaking_images(assignment, labels)
    cause = 'as duplicates of held-out images'
    return {index: split for index, split in assignment.items() if index not in leaking}, [
        _build_warning('leaking-duplicate', assignment[index], cause).with_path(
            file_names[index], f'same as {file_names[kept_index]}'
        )
        for index, kept_index in leaking.items()
    ]


def _build_warning(code: str, split: str, cause: str) -> Diagnostic:
    return Diagnostic(code, Severity.WARNING, f'Dropped from {split} {_RESPLIT_HINT}, {cause}')


def find_leaking_groups(coco: Coco, assignment: SplitAssignment) -> list[str]:
    """Return the names of the patients and videos that are in more than one split."""
    labels, splits_by_group = find_groups(coco), defaultdict(set)
    for index, split in assignment.items():
        splits_by_group[labels[index]].add(split)
    leaking = [index for index in assignment if len(splits_by_group[labels[index]]) > 1]
    return [group.name for group in collect_groups(coco, labels, leaking)]
