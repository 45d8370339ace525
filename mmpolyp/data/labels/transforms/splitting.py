"""Assigning the samples of an import to splits, in which those of a previous import stay."""

from collections import Counter
from pathlib import Path
from typing import Any

from mmpolyp.data.labels.output.writer import make_file_name_mapper
from mmpolyp.data.labels.records import LabelSet
from mmpolyp.data.splits.assignment import SPLITS, SplitAssignment
from mmpolyp.data.splits.groups import ImageFingerprints, find_duplicate_links
from mmpolyp.data.splits.name_parsing import get_original_stem, strip_common_directories
from mmpolyp.data.splits.relabelled_images import find_relabelled_images
from mmpolyp.data.splits.splitter import RELABELLED_IMAGE, SplitSource, split_images
from mmpolyp.structures.coco import IMPORT_RECORD_KEY, Coco, load_coco


def drop_relabelled_images(label_set: LabelSet, coco: Coco) -> None:
    """Keep only the last source's sample for each image. ``split_images`` does this itself."""
    samples = label_set.samples
    source_indices = [sample.source_index for sample in samples]
    if any(source_indices):
        fingerprints = ImageFingerprints(coco['images'], label_set.root)
        replacements = find_relabelled_images(
            fingerprints, find_duplicate_links(fingerprints), source_indices
        )
        paths = (samples[index].image for index in replacements.values())
        label_set.diagnostics += RELABELLED_IMAGE.with_paths(paths)
        label_set.samples = [s for index, s in enumerate(samples) if index not in replacements]


def assign_sample_splits(
    label_set: LabelSet,
    source_sets: list[LabelSet],
    coco: Coco,
    settings: dict[str, Any],
    previous_splits: SplitAssignment,
    required_splits: SplitAssignment,
) -> str:
    """Set each sample's split, drop the samples that get none, and return the split method."""
    samples = label_set.samples
    sources, start = [], 0
    for source_set in source_sets:
        indices = range(start, start + len(source_set.samples))
        declared_splits = {index: split for index in indices if (split := samples[index].split)}
        is_published = source_set.has_published_split
        sources.append(
            SplitSource(image_indices=indices, predefined=declared_splits, published=is_published)
        )
        start = indices.stop
    result = split_images(
        coco,
        root=label_set.root,
        fractions={'val': settings['val'], 'test': settings['test']},
        seed=settings['seed'],
        sources=sources,
        previous=previous_splits,
        pinned=required_splits,
    )
    for index, split in result.assignment.items():
        samples[index].split = split
    label_set.samples = [samples[index] for index in sorted(result.assignment)]
    label_set.diagnostics += result.diagnostics
    return result.method


def match_previous_import(
    label_set: LabelSet, output_directory: Path, settings: dict[str, Any]
) -> SplitAssignment:
    """Return the split that each sample has in an import with the same ``settings``.

    Names are matched exactly, then relative to the dataset in case it moved, then by original stem
    in case it was exported again. Only unique matches count.
    """
    previous_splits: dict[str, str] = {}
    # A file without an import record is assumed to have been split with the default seed.
    default_record = {'settings': settings | {'seed': 0, 'resplit': False}}
    for split in SPLITS:
        if (path := output_directory / f'{split}.json').exists():
            coco = load_coco(path)
            if coco.get(IMPORT_RECORD_KEY, default_record).get('settings') != settings:
                return {}
            previous_splits.update((image['file_name'], split) for image in coco['images'])
    get_file_name = make_file_name_mapper(label_set, output_directory)
    file_names = [get_file_name(s.image) for s in label_set.samples] if previous_splits else []
    splits: dict[int, str] = {}
    for get_keys in (
        list,
        strip_common_directories,
        lambda paths: list(map(get_original_stem, paths)),
    ):
        previous_keys, keys = get_keys(list(previous_splits)), get_keys(file_names)
        counts = Counter(previous_keys) + Counter(keys)
        splits_by_key = dict(zip(previous_keys, previous_splits.values(), strict=True))
        matches = {
            index: splits_by_key[key]
            for index, key in enumerate(keys)
            if key in splits_by_key and counts[key] == 2
        }
        splits = matches | splits
    return splits
