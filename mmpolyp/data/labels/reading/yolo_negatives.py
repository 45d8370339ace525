"""YOLO's convention that an image without a label file is a background image (negative frame)."""

import re

from mmpolyp.data.io.images import IMAGE_SUFFIXES
from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.files.paths import (
    get_basename,
    get_directory,
    get_stem,
    normalise_name,
    strip_label_affix,
)
from mmpolyp.data.labels.records import NEGATIVE_NAME_PATTERN, LabelSet, Sample
from mmpolyp.data.labels.suggested_frames import FrameOrigin
from mmpolyp.structures.diagnostics import Diagnostic, Severity

_UNLABELLED_PATH_PATTERN = re.compile(
    r'un[-_ ]?(?:label|annotated)|(?:not|to)[-_ ]?(?:label|annotate)', re.I
)
_MULTI_IMAGE_SUFFIXES = ('.json', '.jsonl', '.ndjson', '.xml', '.csv', '.tsv')
_MIN_LABELLED_RATIO = 0.2  # labelled to unlabelled images; below it, the annotation is unfinished

IMPLICIT_NEGATIVE = Diagnostic(
    'implicit-negative',
    Severity.WARNING,
    'Interpreted images without a label file as negative frames, as YOLO does',
)
IMPLICIT_NEGATIVES_DISABLED = Diagnostic(
    'implicit-negatives-disabled',
    Severity.WARNING,
    'Did not interpret images without a label file as negative, because some labels were skipped',
)


def add_yolo_negatives(
    tree: FileTree,
    unlabelled_images: list[str],
    yolo_samples: list[Sample],
    other_samples: list[Sample],
    label_set: LabelSet,
) -> None:
    """Add ``unlabelled_images`` as negative frames, unless a missing label has another explanation.

    Args:
        other_samples: The samples in formats other than YOLO.
    """
    if not unlabelled_images:
        return
    if label_set.errors:
        label_set.diagnostics += IMPLICIT_NEGATIVES_DISABLED.with_paths(unlabelled_images)
        return
    yolo_images = {sample.image for sample in yolo_samples}
    other_images = {sample.image for sample in other_samples} - yolo_images
    yolo_directories = set(map(get_directory, yolo_images)) - set(map(get_directory, other_images))
    unlabelled_count = sum(get_directory(image) in yolo_directories for image in unlabelled_images)
    if unlabelled_count * _MIN_LABELLED_RATIO > len(yolo_samples):
        yolo_directories = set()
    referenced_stems = _find_stems_in_unread_files(tree)
    positive_stems = {normalise_name(get_stem(s.image)) for s in yolo_samples if s.boxes}
    for image in unlabelled_images:
        directory, stem = get_directory(image), normalise_name(get_stem(image))
        if _get_word_prefixes(stem) & positive_stems:  # such as "a - Copy" or "a_flipped"
            continue
        if (
            FrameOrigin.from_file_name(image)
            or stem in referenced_stems
            or _UNLABELLED_PATH_PATTERN.search(image)
        ):
            continue
        is_negative_directory = NEGATIVE_NAME_PATTERN.fullmatch(get_basename(directory))
        if directory in yolo_directories or is_negative_directory:
            label_set.samples.append(Sample(image, []))
            label_set.diagnostics.append(IMPLICIT_NEGATIVE.with_path(image))


def _find_stems_in_unread_files(tree: FileTree) -> set[str]:
    """Return the stems that unread files may label, by name (``a.txt.bak``) or in their content."""
    unread_files = tree.get_unread_files()
    names = (normalise_name(get_basename(file)) for file in unread_files + tree.get_files('mask'))
    stems = {name[: dot.start()] for name in names for dot in re.finditer(r'\.|$', name)}
    stems |= set(map(strip_label_affix, stems))
    for file in unread_files:
        if file.lower().endswith(_MULTI_IMAGE_SUFFIXES):
            text = normalise_name(tree.read_bytes(file).decode(errors='ignore'))
            fields = map(str.strip, re.split(r'[\t\r\n"<>,;/\\]', text))
            stems |= {get_stem(field) for field in fields if field.endswith(tuple(IMAGE_SUFFIXES))}
    return stems


def _get_word_prefixes(stem: str) -> set[str]:
    """Return the proper prefixes of ``stem`` that end at a word boundary."""
    return {stem[: separator.start()] for separator in re.finditer(r'[-_ .(]', stem)}
