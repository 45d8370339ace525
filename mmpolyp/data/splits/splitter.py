"""Group-wise train/val/test splitting, in which no patient, video, duplicate or scene leaks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mmpolyp.data.splits.assignment import SPLITS, SplitAssignment, assign_splits, collect_groups
from mmpolyp.data.splits.groups import ImageFingerprints, group_images
from mmpolyp.data.splits.leak_removal import (
    drop_leaking_duplicates,
    drop_leaking_groups,
    find_leaking_groups,
)
from mmpolyp.data.splits.relabelled_images import find_relabelled_images
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.structures.provenance import is_model_labelled

UNREADABLE_IMAGE = Diagnostic('unreadable-image', Severity.ERROR, 'Skipped unreadable images')
DUPLICATE_IMAGE = Diagnostic('duplicate-image', Severity.INFO, 'Found duplicates')
RELABELLED_IMAGE = Diagnostic(
    'relabelled-image',
    Severity.WARNING,
    'Used the labels of the later source for images that are labelled twice',
)
PUBLISHED_SPLIT_LEAKS = Diagnostic(
    'published-split-leaks',
    Severity.WARNING,
    'Kept the published split, which has these patients or videos in two splits',
)
MODEL_LABELLED_IMAGE = Diagnostic(
    'model-labelled-image',
    Severity.WARNING,
    'Excluded reviewed and model-labelled images of held-out patients or recordings, since they '
    'never validate or test',
)
MODEL_LABELLED_TRAINING_IMAGE = Diagnostic(
    'model-labelled-training-image',
    Severity.INFO,
    'Used reviewed and model-labelled images for training only',
)

# The fraction of its training images that an existing split must keep, or else it is replaced.
MIN_KEPT_FRACTION_PREDEFINED = 0.25
MIN_KEPT_FRACTION_PREVIOUS = 0.9


@dataclass(frozen=True)
class SplitResult:
    """The result of ``split_images``.

    Attributes:
        assignment: The split of each usable image. The others are listed in ``diagnostics``.
        method: A description of how the images were split, for the import summary.
    """

    assignment: SplitAssignment
    method: str
    diagnostics: list[Diagnostic]


@dataclass(frozen=True, kw_only=True)
class SplitSource:
    """The images of one label source, and the split that its directories or lists define.

    Attributes:
        predefined: Is kept, except for groups that are in two splits.
        published: Whether ``predefined`` is the split of a public benchmark. It then loses only the
            duplicates of held-out images.
    """

    image_indices: range
    predefined: SplitAssignment
    published: bool


def split_images(
    coco: Coco,
    *,
    root: str,
    fractions: Mapping[str, float],
    seed: int,
    sources: Sequence[SplitSource],
    previous: SplitAssignment,
    pinned: SplitAssignment | None = None,
) -> SplitResult:
    """Split a labelled dataset into train, val and test.

    The order of ``sources`` matters only for images that are labelled twice.
    Model-labelled images are trained on, or dropped if their group is held out.

    Args:
        root: The directory that file names are relative to.
        fractions: The fractions of val and test. A split that a source does not define is taken
            from its training images.
        sources: In the order of the images. If two have the same image, the later one keeps it.
        previous: The assignment from a previous split of this dataset, which is kept too.
        pinned: Assignments that override all others, for the image's whole group. Among them, train
            has priority, since a model has been trained on those images.
    """
    splitter = _Splitter(coco, root, fractions, seed, previous)
    splitter.pin_groups(pinned or {})
    method = splitter.add_sources(sources)
    splitter.add_model_labelled_images()
    assignment, duplicates = splitter.assignment, splitter.duplicates
    file_names, diagnostics = splitter.file_names, splitter.diagnostics
    if len(sources) > 1:
        source_indices = [
            index for index, source in enumerate(sources) for _ in source.image_indices
        ]
        replacements = find_relabelled_images(splitter.fingerprints, duplicates, source_indices)
        for old_index, new_index in sorted(replacements.items()):
            if old_index in assignment and new_index in assignment:
                del assignment[old_index]
                diagnostics.append(RELABELLED_IMAGE.with_path(file_names[new_index]))
        duplicates = [pair for pair in duplicates if replacements.get(pair[0]) != pair[1]]
    diagnostics += [
        DUPLICATE_IMAGE.with_path(file_names[first], f'same as {file_names[second]}')
        for first, second in duplicates
    ]
    assignment, leak_diagnostics = drop_leaking_duplicates(assignment, duplicates, file_names)
    return SplitResult(assignment, method, diagnostics + leak_diagnostics)


class _Splitter:
    """Splits the sources in batches. A group stays in the first split that it is assigned to."""

    def __init__(
        self,
        coco: Coco,
        root: str,
        fractions: Mapping[str, float],
        seed: int,
        previous: SplitAssignment,
    ) -> None:
        self.coco, self.fractions, self.seed, self.previous = coco, fractions, seed, previous
        self.file_names = [image['file_name'] for image in coco['images']]
        self.fingerprints = ImageFingerprints(coco['images'], root)
        self.group_labels, self.duplicates = group_images(coco, self.fingerprints)
        self.diagnostics = UNREADABLE_IMAGE.with_paths(
            self.file_names[index] for index in sorted(self.fingerprints.errors)
        )
        self.assignment: SplitAssignment = {}
        self.splits_by_group: dict[int, str] = {}

    def pin_groups(self, assignment: SplitAssignment) -> None:
        """Fix the split of these images' groups, unless it is fixed already. Train has priority."""
        for index in sorted(assignment, key=lambda index: SPLITS.index(assignment[index])):
            self.splits_by_group.setdefault(self.group_labels[index], assignment[index])

    def add_sources(self, sources: Sequence[SplitSource]) -> str:
        """Assign the images that a person labelled, and return a description of the method."""
        sources = sorted(
            (source for source in sources if source.image_indices),
            key=lambda source: self.file_names[source.image_indices[0]],
        )
        assignments = [self._resolve_predefined(source) for source in sources]
        self._pin_shared_groups(assignments)
        # Sources that define the same splits are assigned together, those with the most first.
        batches: dict[tuple[bool, bool, bool], SplitAssignment] = defaultdict(dict)
        for source, assignment in zip(sources, assignments, strict=True):
            splits = set(assignment.values())
            batches['test' in splits, 'val' in splits, source.published].update(assignment)
        methods = [
            self._assign_batch(assignment, is_published)
            for (*_, is_published), assignment in sorted(batches.items(), reverse=True)
            if assignment
        ]
        return '; '.join(methods) or 'all in train, since a model made or selected the labels'

    def add_model_labelled_images(self) -> None:
        """Add each model-labelled image to train, unless its group is held out."""
        splits = [(self.group_labels[index], split) for index, split in self.assignment.items()]
        held_out = {g for g, split in (*splits, *self.splits_by_group.items()) if split != 'train'}
        for index, image in enumerate(self.coco['images']):
            if is_model_labelled(image) and index not in self.fingerprints.errors:
                if self.group_labels[index] in held_out:
                    self.diagnostics.append(MODEL_LABELLED_IMAGE.with_path(self.file_names[index]))
                else:
                    self.assignment[index] = 'train'
                    path = self.file_names[index]
                    self.diagnostics.append(MODEL_LABELLED_TRAINING_IMAGE.with_path(path))

    def _pin_shared_groups(self, assignments: Sequence[SplitAssignment]) -> None:
        """Pin each group of several sources to its previous split, or else a held-out one."""
        sources_by_group, splits_by_group = defaultdict(set), defaultdict(set)
        previous_by_group = defaultdict(set)
        for source_index, assignment in enumerate(assignments):
            for index, split in assignment.items():
                group = self.group_labels[index]
                sources_by_group[group].add(source_index)
                splits_by_group[group].add(split)
                if split == 'train' and index in self.previous:
                    previous_by_group[group].add(self.previous[index])
        for group, source_indices in sources_by_group.items():
            previous, last_split = (
                previous_by_group[group],
                max(splits_by_group[group], key=SPLITS.index),
            )
            if len(source_indices) > 1 and (len(previous) == 1 or last_split != 'train'):
                split = previous.pop() if len(previous) == 1 else last_split
                self.splits_by_group.setdefault(group, split)

    def _assign_batch(self, assignment: SplitAssignment, is_published: bool) -> str:
        """Take the missing splits from the training images, and describe the method."""
        predefined_splits = set(assignment.values()) - {'train'}
        unit = _describe_split_unit([self.coco['images'][index] for index in assignment])
        missing_fractions = {
            split: fraction
            for split, fraction in self.fractions.items()
            if fraction and split not in predefined_splits
        }
        pinned = {
            index: split
            for index in assignment
            if (split := self.splits_by_group.get(self.group_labels[index]))
        }
        for index, split in pinned.items():
            old_split = assignment[index]
            if old_split not in (split, 'train'):
                message = f'Moved from {old_split} to {split}, which has their patient or duplicate'
                self.diagnostics.append(
                    Diagnostic('moved-to-group', Severity.WARNING, message, self.file_names[index])
                )
        assignment |= pinned

        unassigned = [i for i, split in assignment.items() if split == 'train' and i not in pinned]
        previous = {
            index: split
            for index in unassigned
            if (split := self.previous.get(index, '')) in ('train', *missing_fractions)
        }
        kept_previous = self._drop_leaking_groups(previous, MIN_KEPT_FRACTION_PREVIOUS)
        if kept_previous:
            assignment = {
                index: split
                for index, split in assignment.items()
                if index in kept_previous or index not in previous
            }
        new_groups = collect_groups(
            self.coco, self.group_labels, (index for index in unassigned if index in assignment)
        )
        for group in new_groups:
            splits = (kept_previous[i] for i in group.image_indices if i in kept_previous)
            group.split = next(splits, None)
        # A split that other images have already filled needs none of the new groups.
        assigned = self.assignment | pinned
        assigned_groups = collect_groups(self.coco, self.group_labels, assigned)
        for group in assigned_groups:
            group.split = assigned[group.image_indices[0]]
        fractions = {'train': 1 - sum(missing_fractions.values()), **missing_fractions}
        assign_splits(new_groups + assigned_groups, fractions, self.seed)
        assignment.update(
            (index, str(group.split)) for group in new_groups for index in group.image_indices
        )
        self.assignment |= assignment
        self.pin_groups(assignment)

        group_count = len(new_groups) + len({self.group_labels[index] for index in pinned})
        method = f'by {unit} (seed {self.seed}, separate groups: {group_count:,})'
        if not predefined_splits:
            return method
        description = 'as published' if is_published else "the set's own"
        if missing_fractions:
            description += f'; {" and ".join(missing_fractions)} taken from train {method}'
        return description

    def _resolve_predefined(self, source: SplitSource) -> SplitAssignment:
        """Return the usable part of the source's own split. Images without one start in train."""
        readable = (
            index
            for index in source.image_indices
            if index not in self.fingerprints.errors
            and not is_model_labelled(self.coco['images'][index])
        )
        assignment = {index: source.predefined.get(index, 'train') for index in readable}
        if 'train' not in assignment.values():  # the source has only validation and test images
            assignment = {
                index: 'train' if split == 'val' else split for index, split in assignment.items()
            }
        if source.published:
            leaking_names = find_leaking_groups(self.coco, assignment)
            self.diagnostics += PUBLISHED_SPLIT_LEAKS.with_details(leaking_names)
            return assignment
        kept = self._drop_leaking_groups(assignment, MIN_KEPT_FRACTION_PREDEFINED)
        return kept or dict.fromkeys(assignment, 'train')

    def _drop_leaking_groups(
        self, assignment: SplitAssignment, min_kept_fraction: float
    ) -> SplitAssignment:
        kept, diagnostics = drop_leaking_groups(
            assignment, self.group_labels, self.file_names, min_kept_fraction
        )
        self.diagnostics += diagnostics
        return kept


def _describe_split_unit(images: Sequence[dict]) -> str:
    """Return 'video', 'patient' or both if several images share one, or else 'image'."""
    units = []
    for unit, field in (('video', 'video_id'), ('patient', 'patient'), ('patient', 'patient_code')):
        values = [image[field] for image in images if field in image]
        if len(set(values)) < len(values) and unit not in units:
            units.append(unit)
    return ' and '.join(units) or 'image'
