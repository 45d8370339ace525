"""Preparing the splits, negative frames and pool of ``fit``, without leakage of held-out data."""

import random
from pathlib import Path
from typing import Any

from mmpolyp.data.curation.pool_builder import make_pool
from mmpolyp.data.labels.files.file_tree import IMPORT_SUMMARY_FILE
from mmpolyp.data.labels.importer import ImportResult, import_labels
from mmpolyp.data.pool.index import is_pool
from mmpolyp.data.sources.frame_list import format_pool_diagnostics, list_frames
from mmpolyp.data.splits.assignment import SplitAssignment, partition_by_group
from mmpolyp.data.splits.groups import find_groups
from mmpolyp.data.splits.held_out import HeldOut, add_patient_ids, drop_held_out
from mmpolyp.data.splits.name_parsing import NO_NAME_INFERENCE
from mmpolyp.structures.coco import LABEL_SOURCE_KEY, Coco
from mmpolyp.structures.coco_sets import (
    load_coco_with_absolute_paths,
    merge_coco_datasets,
    select_coco_subset,
)
from mmpolyp.structures.diagnostics import format_diagnostics
from mmpolyp.structures.provenance import drop_model_labelled
from mmpolyp.training.fit.clean_sources import drop_labelled_lesions
from mmpolyp.training.fit.inputs import FRAME_OPTIONS, FitInputs
from mmpolyp.training.fit.negatives import get_validation_start_times, split_negatives
from mmpolyp.training.fit.previous_run import PreviousRun
from mmpolyp.training.seen_images import save_with_fingerprints
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import describe_sources, to_path_list

VAL_FRACTION, TEST_FRACTION = 0.125, 0.15
MAX_VAL_NEGATIVES = 500
# With --from, new images get this fraction of the samples, up to this weight relative to old ones.
NEW_IMAGE_FRACTION, MAX_SAMPLE_WEIGHT = 1 / 3, 10
SOURCE_NAME_KEY = 'given_as'  # in a COCO video record: the name of its source, such as 'clean2'


def prepare_data(
    inputs: FitInputs, data_directory: Path, time_limit_seconds: float | None
) -> dict[str, Any]:
    """Write train, val, test, clean and unlabelled .json into ``data_directory``.

    Args:
        time_limit_seconds: The limit for decoding videos.

    Returns:
        A record to store: the image count of each file under ``images``, the ``notes``, and under
        ``clean_video`` the result of ``get_validation_start_times`` for each ``--clean`` source.
    """
    preparer = _DataPreparer(inputs, data_directory, time_limit_seconds)
    datasets = preparer.build_datasets()
    for name, coco in datasets.items():
        save_with_fingerprints(data_directory / f'{name}.json', coco, data_directory)
    return {
        'images': {name: len(coco['images']) for name, coco in datasets.items()},
        'notes': preparer.notes,
        'clean_video': preparer.validation_start_times,
    }


class _DataPreparer:
    def __init__(
        self, inputs: FitInputs, data_directory: Path, time_limit_seconds: float | None
    ) -> None:
        self.inputs, self.data_directory = inputs, data_directory
        source_count = max(len(inputs.get_sources(*FRAME_OPTIONS)), 1)
        self.seconds_per_source = time_limit_seconds and time_limit_seconds / source_count
        self.notes: list[str] = []
        self.validation_start_times: dict[str, dict[str, float]] = {}  # by source name
        self.match_names = inputs.patient != NO_NAME_INFERENCE
        previous_run = inputs.previous_run
        self.previous_splits = previous_run.index_splits(self.match_names) if previous_run else {}

    def build_datasets(self) -> dict[str, Coco]:
        train, val, test = self._split_labels()
        pool = negatives = select_coco_subset(train, [])
        previous_run = self.inputs.previous_run
        previous_negatives = None
        if previous_run and not self.inputs.clean:
            previous_negatives = previous_run.load_negatives()
        if self.inputs.get_sources(*FRAME_OPTIONS) or previous_negatives:
            held_out = self._index_images(val) | self._index_images(test)
        if self.inputs.clean or previous_negatives:
            negatives, val_negatives = self._split_negatives(held_out, train, previous_negatives)
            held_out |= self._index_images(val_negatives)
            val = merge_coco_datasets([val, _sample_images(val_negatives, MAX_VAL_NEGATIVES)])
        if self.inputs.unlabelled:
            held_out |= self.previous_splits.get('val', HeldOut())
            pool = self._load_frames('unlabelled', held_out)
        if previous_run:
            previous_run.save_history(self.data_directory)
            train = _upweight_new_images(train, previous_run)
        return {'train': train, 'val': val, 'test': test, 'clean': negatives, 'unlabelled': pool}

    def _split_negatives(
        self, held_out: HeldOut, train: Coco, previous_negatives: Coco | None
    ) -> tuple[Coco, Coco]:
        if previous_negatives is None:
            frames = self._load_frames('clean', held_out)
        else:  # without negatives, the continued model would regain its false positives
            frames = drop_held_out(previous_negatives, held_out)[0]
            note = f'Reused its negative frames ({len(frames["images"]):,}), as --clean is not set.'
            self._add_notes('from', [note])
        negatives, val = split_negatives(frames, self._index_images(train), self.previous_splits)
        for name in self.inputs.get_sources('clean'):
            videos = [video for video in val['videos'] if video[SOURCE_NAME_KEY] == name]
            start_times = get_validation_start_times(negatives, {**val, 'videos': videos})
            self.validation_start_times[name] = start_times
        return {**negatives, 'categories': train['categories']}, val

    def _add_notes(self, option: str, lines: list[str]) -> None:
        self.notes += [f'--{option}: {line}' for line in lines]

    def _import_labels(self, option: str, directory_name: str, **options: Any) -> ImportResult:
        result = import_labels(
            getattr(self.inputs, option),
            self.data_directory / directory_name,
            patient=self.inputs.get_patient_pattern(option),
            classes=self.inputs.get_class_changes(option),
            overwrite=True,
            **options,
        )
        self._add_notes(option, result.report_lines)
        if result.notes:
            summary_name = f'{self.data_directory.name}/{directory_name}/{IMPORT_SUMMARY_FILE}'
            self._add_notes(option, [f'{summary_name} lists every file.'])
        return result

    def _index_images(self, coco: Coco) -> HeldOut:
        return HeldOut.from_coco(coco, use_names=self.match_names)

    def _drop_held_out(self, coco: Coco, held_out: HeldOut, option: str) -> Coco:
        remaining, diagnostics = drop_held_out(coco, held_out)
        self._add_notes(option, format_diagnostics(diagnostics))
        return remaining

    def _drop_lesions(self, frames: Coco, source: Path, option: str) -> Coco:
        remaining = drop_labelled_lesions(frames, source)
        if count := len(frames['images']) - len(remaining['images']):
            note = (
                f'{source.name} has labelled lesions. Excluded their images, and the rest of their '
                f'recordings or patients ({count:,} of {len(frames["images"]):,} frames).'
            )
            self._add_notes(option, [note])
        return remaining

    def _lookup_previous_splits(self, coco: Coco) -> SplitAssignment:
        previous_run = self.inputs.previous_run
        return previous_run.lookup_splits(coco, self.previous_splits) if previous_run else {}

    def _split_labels(self) -> tuple[Coco, Coco, Coco]:
        result = self._import_labels(
            'labelled',
            'labels',
            val=VAL_FRACTION,
            test=0 if self.inputs.test else TEST_FRACTION,
            settle=self._lookup_previous_splits,
        )
        self._add_notes('labelled', [f'Split: {result.method}.'])
        train, val, test = map(
            load_coco_with_absolute_paths, (result.train, result.val, result.test)
        )
        remedy = (
            'With --from, pass the previous labels too, since their patients keep their splits'
            if self.inputs.previous_run
            else '--patient REGEX or --patient none changes the grouping'
        )
        if not (train['annotations'] and val['annotations']):
            raise MMPolypError(
                f'{describe_sources(to_path_list(self.inputs.labelled))}: fit needs lesions from '
                'at least two videos or patients, one for training and one for validation, which '
                'takes only boxes that a person drew. '
                f'{self.data_directory / "labels" / IMPORT_SUMMARY_FILE} shows how the images '
                f'were grouped. {remedy}'
            )
        if not self.inputs.test:
            if not test['images']:
                raise MMPolypError(
                    f'{describe_sources(to_path_list(self.inputs.labelled))}: no patient or video '
                    f'is left for the test split. Pass --test SRC, or label a third one. {remedy}'
                )
            return train, val, test

        if unused_count := len(test['images']):
            note = f'Excluded its test split ({unused_count:,} images), since --test is set.'
            self._add_notes('labelled', [note])
        test = self._load_test_set()
        held_out = self._index_images(test)
        train = self._drop_held_out(train, held_out, 'labelled, for training')
        val = self._drop_held_out(val, held_out, 'labelled, for validation')
        if not (train['annotations'] and val['annotations'] or self.inputs.previous_run):
            train, val = partition_by_group(
                merge_coco_datasets([train, val]), [1 - VAL_FRACTION, VAL_FRACTION]
            )
            val = drop_model_labelled(val)
        if not (train['annotations'] and val['annotations']):
            raise MMPolypError(
                f'{describe_sources(to_path_list(self.inputs.test))}: --test overlaps --labelled '
                'in its images or patients, and too few images remain for training and '
                'validation. If different '
                'patients have the same names, rename them, or pass --patient none'
            )
        return train, val, merge_coco_datasets([select_coco_subset(train, []), test])

    def _load_test_set(self) -> Coco:
        """Import ``--test``, without the groups that the previous model was trained on."""
        test = load_coco_with_absolute_paths(
            self._import_labels('test', 'test_labels', only='test').test
        )
        test = add_patient_ids(test, self.inputs.patient)
        groups, previous_splits = find_groups(test), self._lookup_previous_splits(test)
        trained = {groups[index] for index, split in previous_splits.items() if split == 'train'}
        pairs = zip(test['images'], groups, strict=True)
        unseen_images = [image for image, group in pairs if group not in trained]
        if not unseen_images:
            raise MMPolypError(
                f'{describe_sources(to_path_list(self.inputs.test))}: the model of --from was '
                'trained on all these images, or on their patients'
            )
        if count := len(groups) - len(unseen_images):
            note = f'Excluded images that the previous model was trained on ({count:,}).'
            self._add_notes('test', [note])
        return select_coco_subset(test, unseen_images)

    def _load_frames(self, option: str, held_out: HeldOut) -> Coco:
        """List the frames of all sources of ``option`` that are not held out, each file once."""
        held_out |= self.previous_splits.get('test', HeldOut())
        parts, listed_paths = [], set[str]()
        for name, source in self.inputs.get_sources(option).items():
            prefix = option if name == option else f'{option} {source.name}'
            part = self._drop_held_out(self._load_source(name, source, prefix), held_out, prefix)
            if option == 'clean':
                part = self._drop_lesions(part, source, prefix)
                part['images'] = [image | {LABEL_SOURCE_KEY: name} for image in part['images']]
            images = (image for image in part['images'] if image['file_name'] not in listed_paths)
            part = select_coco_subset(part, images)
            listed_paths.update(image['file_name'] for image in part['images'])
            videos = [video | {SOURCE_NAME_KEY: name} for video in part['videos']]
            parts.append({**part, 'videos': videos})
        return (
            merge_coco_datasets(parts) if len(parts) > 1 else parts[0]
        )  # a single pool keeps its ids

    def _load_source(self, name: str, source: Path, note_prefix: str) -> Coco:
        """List a source's frames. Unless it is a pool or a COCO file, it is curated first."""
        if not (is_pool(source) or source.suffix.lower() == '.json'):
            pool = self.data_directory / f'{name}_pool'
            # Only a video that is decoded to its end can be checked for held-out frames.
            summary = make_pool(source, pool, seconds=self.seconds_per_source, share_time=False)
            if not summary['kept'] and all(video['finished'] for video in summary['videos']):
                raise MMPolypError(f'{source}: no usable frames; {pool / "sheet.jpg"} shows why')
            source = pool
        self._add_notes(note_prefix, format_pool_diagnostics(source))
        return add_patient_ids(list_frames(source), self.inputs.patient)


def _upweight_new_images(train: Coco, previous_run: PreviousRun) -> Coco:
    """Oversample new images: among many old ones, a short run would rarely draw them."""
    is_new = previous_run.get_new_image_mask(train)
    new_count, old_count = sum(is_new), len(is_new) - sum(is_new)
    if not new_count or new_count >= NEW_IMAGE_FRACTION * len(is_new):
        return train
    odds = NEW_IMAGE_FRACTION / (1 - NEW_IMAGE_FRACTION)
    weight = min(odds * old_count / new_count, MAX_SAMPLE_WEIGHT)
    pairs = zip(train['images'], is_new, strict=True)
    images = [image | {'sample_weight': weight} if new else image for image, new in pairs]
    return {**train, 'images': images}


def _sample_images(coco: Coco, max_count: int) -> Coco:
    image_count = len(coco['images'])
    indices = random.Random(0).sample(range(image_count), min(max_count, image_count))
    return select_coco_subset(coco, (coco['images'][index] for index in sorted(indices)))
