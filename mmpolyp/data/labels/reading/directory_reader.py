"""Reading the labels of a directory in all its formats, and reporting every unread file."""

import re

from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.files.image_index import LabelMatch
from mmpolyp.data.labels.files.paths import get_stem, normalise_name
from mmpolyp.data.labels.formats.masks.polygons import attach_mask_polygons
from mmpolyp.data.labels.formats.masks.reader import read_masks
from mmpolyp.data.labels.provenance.split_lists import apply_declared_splits
from mmpolyp.data.labels.reading.format_dispatch import FORMAT_NAMES, FormatDispatcher
from mmpolyp.data.labels.reading.merging import merge_samples
from mmpolyp.data.labels.reading.yolo_negatives import add_yolo_negatives
from mmpolyp.data.labels.records import DEFAULT_CLASS, LabelSet, Sample
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.utils.errors import MMPolypError

_LAST_TOKEN_PATTERN = re.compile(r'[-_]([^-_/]+)(\.\w+)$')  # and the extension

UNREAD_FILE = Diagnostic('unread-file', Severity.WARNING, 'Did not read these files')
MULTIPLE_MASKS = Diagnostic(
    'multiple-masks',
    Severity.ERROR,
    'Skipped images that have several masks; merge these into one mask',
)
UNKNOWN_MASK_CLASS = Diagnostic(
    'unknown-mask-class',
    Severity.ERROR,
    'Skipped images whose mask has a lesion of unknown class; name its colour in labelmap.txt',
)


def read_directory(tree: FileTree, label_format: str | None) -> LabelSet:
    """Read the samples in ``label_format``, or in every format if it is None. There may be none."""
    label_set = LabelSet(tree.root)
    dispatcher = FormatDispatcher(tree, label_set)
    formats = [label_format] if label_format else FORMAT_NAMES
    by_format = {name: dispatcher.read_format(name) for name in formats if name != 'masks'}
    present_formats = [FORMAT_NAMES[name] for name, samples in by_format.items() if samples]
    label_set.layout = ' and '.join(present_formats)
    all_samples = (sample for samples in by_format.values() for sample in samples)
    label_set.samples = merge_samples(tree, all_samples, label_set)
    _add_masks(dispatcher, use_as_labels='masks' in formats or label_format == 'corners')
    _check_label_file_names(dispatcher)
    if yolo_samples := by_format.get('yolo'):
        others = [s for name, samples in by_format.items() if name != 'yolo' for s in samples]
        candidates = find_unlabelled_images(tree, yolo_samples + others + label_set.samples)
        add_yolo_negatives(tree, candidates, yolo_samples, others, label_set)
    apply_declared_splits(tree, label_set)
    label_set.diagnostics += UNREAD_FILE.with_paths(tree.get_unread_files())
    return label_set


def find_unlabelled_images(tree: FileTree, samples: list[Sample]) -> list[str]:
    """Return the images of ``tree`` that are not in ``samples``."""
    labelled = {sample.image for sample in samples}
    return [image for image in tree.get_files('image') if image not in labelled]


def _add_masks(dispatcher: FormatDispatcher, use_as_labels: bool) -> None:
    """Attach mask polygons to existing boxes. With ``use_as_labels``, label the other images."""
    tree, label_set = dispatcher.tree, dispatcher.label_set
    matches = list(tree.image_index.match_labels(tree.get_files('mask')))
    positive_images = {sample.image for sample in label_set.samples if sample.boxes}
    # EDD2020 repeats an image's boxes as one mask for each class, such as "a_cancer.tif".
    positive_stems = set(map(get_stem, positive_images)) if matches else set()
    matches = [
        match
        for match in matches
        if match.images or get_stem(match.label_file).rpartition('_')[0] not in positive_stems
    ]
    masks_by_image = dict(dispatcher.consume_matches(matches))
    attach_mask_polygons(tree, masks_by_image, label_set)
    if incomplete := _find_images_with_multiple_masks(tree, matches) - positive_images:
        label_set.diagnostics += MULTIPLE_MASKS.with_paths(sorted(incomplete))
        label_set.samples = [s for s in label_set.samples if s.image not in incomplete]
    excluded = positive_images | incomplete
    pairs = [pair for pair in masks_by_image.items() if use_as_labels and pair[0] not in excluded]
    mask_samples = read_masks(tree, pairs, label_set)
    labelled = {sample.image for sample in label_set.samples}
    if any(sample.boxes or sample.image not in labelled for sample in mask_samples):
        label_set.layout = ' and '.join(filter(None, [label_set.layout, FORMAT_NAMES['masks']]))
        mask_samples = _resolve_default_class(mask_samples, label_set)
        label_set.samples = merge_samples(tree, label_set.samples + mask_samples, label_set)


def _find_images_with_multiple_masks(tree: FileTree, matches: list[LabelMatch]) -> set[str]:
    """Find per-instance and per-class masks: ``a_2`` with ``a``, ``a_ulcer`` with ``a_polyp``."""
    mask_files, base_files = {normalise_name(match.label_file) for match in matches}, []
    for file, images in matches:
        if not images and (match := _LAST_TOKEN_PATTERN.search(file)):
            base, token, suffix = file[: match.start()], match[1], match[2]
            if re.fullmatch(r'\d', token) or normalise_name(f'{base}_polyp{suffix}') in mask_files:
                base_files.append(base + suffix)
    return {image for _, images in tree.image_index.match_labels(base_files) for image in images}


def _resolve_default_class(mask_samples: list[Sample], label_set: LabelSet) -> list[Sample]:
    """Give masks without a class that of the existing boxes, or skip them if there are several."""
    classes = {box.name for sample in label_set.samples for box in sample.boxes}
    classless = [s for s in mask_samples if any(box.name == DEFAULT_CLASS for box in s.boxes)]
    if len(classes) == 1:
        for sample in classless:
            sample.boxes = [box._replace(name=min(classes)) for box in sample.boxes]
    elif classless and classes and DEFAULT_CLASS not in classes:
        skipped = dict.fromkeys(sample.image for sample in classless)
        label_set.diagnostics += UNKNOWN_MASK_CLASS.with_paths(skipped)
        label_set.samples = [s for s in label_set.samples if s.image not in skipped]
        return [sample for sample in mask_samples if sample.image not in skipped]
    return mask_samples


def _check_label_file_names(dispatcher: FormatDispatcher) -> None:
    """Raise an error if many label files have no image while as many images have no label."""
    tree, orphans, samples = dispatcher.tree, dispatcher.orphan_files, dispatcher.label_set.samples
    images = find_unlabelled_images(tree, samples) if orphans else []
    if min(len(orphans), len(images)) <= (max(2, len(samples) / 4) if samples else 0):
        return
    candidates = tree.image_index.get_candidates(orphans[0])
    if len(candidates) > 1:
        raise MMPolypError(
            f'{tree.get_path(orphans[0])}: several images match its name, such as {candidates[0]} '
            f'and {candidates[1]}; move the directory of unlabelled images out of the dataset'
        )
    raise MMPolypError(
        f'{tree.root}: {len(orphans)} label files have no image, such as {orphans[0]}, and '
        f'{len(images)} images have no label, such as {images[0]}; give each pair the same stem'
    )
