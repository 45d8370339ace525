"""Loading labels from a directory, an archive, an annotation file or a lesion-free recording."""

from collections.abc import Sequence
from pathlib import Path

from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.formats.class_lists import index_yaml_dataset
from mmpolyp.data.labels.formats.coco import read_coco
from mmpolyp.data.labels.formats.negative_recording import read_negative_recording
from mmpolyp.data.labels.provenance.assignment import assign_provenance
from mmpolyp.data.labels.provenance.grouping import require_pattern_match
from mmpolyp.data.labels.reading.archives import extract_archive, is_archive
from mmpolyp.data.labels.reading.directory_reader import find_unlabelled_images, read_directory
from mmpolyp.data.labels.reading.format_dispatch import (
    FORMAT_NAMES,
    MULTI_IMAGE_READERS,
    detect_format,
)
from mmpolyp.data.labels.reading.merging import merge_samples
from mmpolyp.data.labels.reading.sparse_frames import drop_unannotated_frames
from mmpolyp.data.labels.records import MISSING_IMAGE, LabelSet
from mmpolyp.data.splits.assignment import SPLITS
from mmpolyp.data.video.reader import is_video_file
from mmpolyp.structures.diagnostics import Diagnostic, Severity, group_by_message
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike

UNLABELLED_IMAGE = Diagnostic(
    'unlabelled-image', Severity.ERROR, 'Skipped images whose labels are unknown'
)


def read_label_sets(
    sources: Sequence[PathLike],
    *,
    extraction_directory: Path,
    label_format: str | None = None,
    video_pattern: str | None = None,
    patient_pattern: str | None = None,
    excluded_directory: Path | None = None,
) -> list[LabelSet]:
    """Read one label set from each source. Boxes are neither validated nor repaired.

    Args:
        sources: Each is a directory, an archive, an annotation file or a lesion-free recording.
        extraction_directory: The directory under which archives are extracted.
        label_format: The only format to read, as a key of ``FORMAT_NAMES``. None reads all.
        video_pattern: A regex that finds the video in an image's path.
        patient_pattern: A regex that finds the patient in an image's path.
        excluded_directory: A directory that is not part of any source.

    Raises:
        MMPolypError: If a source is malformed or empty, or a pattern matches in no source.
    """
    label_sets = [
        _read_source(
            source,
            extraction_directory,
            label_format,
            video_pattern,
            patient_pattern,
            excluded_directory,
        )
        for source in sources
    ]
    for field, pattern in (('video', video_pattern), ('patient', patient_pattern)):
        if pattern:
            require_pattern_match(label_sets, field, pattern)
    return label_sets


def _read_source(
    source: PathLike,
    extraction_directory: Path,
    label_format: str | None,
    video_pattern: str | None,
    patient_pattern: str | None,
    excluded_directory: Path | None,
) -> LabelSet:
    path = Path(source)
    if not path.exists():
        raise MMPolypError(f'{source}: no such file or directory')
    if label_format and label_format not in FORMAT_NAMES:
        raise MMPolypError(
            f'unknown label format {label_format!r}; choose from {", ".join(FORMAT_NAMES)}'
        )
    if is_video_file(path) and path.is_file():
        label_set = read_negative_recording(path)
        assign_provenance(FileTree(label_set.root), label_set, [], video_pattern, patient_pattern)
        return label_set
    if (path / 'fit.json').is_file() and (path / 'data').is_dir():
        tree, label_set = _read_run_directory(path)
        _require_samples(label_set, source, 'its splits are empty')
        assign_provenance(tree, label_set, [], video_pattern, patient_pattern)
        return label_set
    is_yaml = path.is_file() and path.suffix.lower() in ('.yaml', '.yml')
    if path.is_file() and not (is_yaml or is_archive(path)):
        tree, label_set = _read_annotation_file(path, excluded_directory)
        _require_samples(label_set, source, 'it lists no images')
        assign_provenance(tree, label_set, [], video_pattern, patient_pattern)
        return label_set

    if is_yaml:
        tree = index_yaml_dataset(path, excluded_directory)
    else:
        directory = extract_archive(path, extraction_directory) if is_archive(path) else path
        tree = FileTree(directory.resolve().as_posix(), excluded_directory)
    label_set = read_directory(tree, label_format)
    if not label_set.samples and (archives := _find_archives(tree)):
        extracted_archives = {
            file: extract_archive(Path(tree.get_path(file)), extraction_directory).as_posix()
            for file in archives
        }
        tree = FileTree(tree.root, excluded_directory, extracted_archives, tree.dataset_yaml)
        label_set = read_directory(tree, label_format)
    image_count = len(tree.get_files('image'))
    cause = f'none of its {image_count} images has a label in a supported format'
    _require_samples(label_set, source, cause if image_count else 'it contains no images')
    unlabelled_images = find_unlabelled_images(tree, label_set.samples)
    assign_provenance(tree, label_set, unlabelled_images, video_pattern, patient_pattern)
    unlabelled_images = find_unlabelled_images(tree, label_set.samples)  # some became negatives
    label_set.diagnostics += UNLABELLED_IMAGE.with_paths(unlabelled_images)
    drop_unannotated_frames(tree, label_set)
    if archive_prefixes := tuple(tree.extracted_archives):
        for sample in label_set.samples:
            if sample.image.startswith(archive_prefixes):
                sample.image = tree.get_path(sample.image)
    return label_set


def _find_archives(tree: FileTree) -> list[str]:
    files = tree.get_files('.zip') + tree.get_files('.json')
    return [file for file in files if is_archive(Path(tree.get_path(file)))]


def _read_run_directory(path: Path) -> tuple[FileTree, LabelSet]:
    """Read the three splits of a run of ``fit``, without its pools and pseudo-labels."""
    tree = FileTree((path / 'data').resolve().as_posix())
    label_set = LabelSet(tree.root, 'a run of fit')
    for split in SPLITS:
        for sample in read_coco(tree, f'{split}.json', label_set):
            sample.split = split
            label_set.samples.append(sample)
    label_set.classes = list(dict.fromkeys(label_set.classes))
    return tree, label_set


def _read_annotation_file(path: Path, excluded_directory: Path | None) -> tuple[FileTree, LabelSet]:
    """Read one file that labels many images. No split is inferred from the file's name."""
    tree, file = FileTree.from_label_file(path, excluded_directory)
    suffix = path.suffix.lower()
    label_format = detect_format(tree, file) if suffix in ('.json', '.xml') else None
    label_format = label_format or ('coco' if suffix == '.json' else '')
    if label_format not in MULTI_IMAGE_READERS:
        raise MMPolypError(
            f'{path}: expected a dataset directory, a zip archive, a COCO, CVAT or Label Studio '
            'file, a data.yaml, or a recording; for one label file per image, pass the directory'
        )
    label_set = LabelSet(tree.root, FORMAT_NAMES[label_format])
    samples = MULTI_IMAGE_READERS[label_format](tree, file, label_set)
    label_set.samples = merge_samples(tree, samples, label_set)
    drop_unannotated_frames(tree, label_set)
    return tree, label_set


def _require_samples(label_set: LabelSet, source: PathLike, default_cause: str) -> None:
    """Raise an error if there is no sample. Its cause is the first error diagnostic, if any."""
    if label_set.samples:
        return
    if errors := label_set.errors:
        error = errors[0]
        message, separator, remedy = error.message.partition('; ')
        cause = f'{message[0].lower()}{message[1:]}, such as {error.subject}{separator}{remedy}'
        if error.code == MISSING_IMAGE.code and is_archive(Path(source)):
            cause += '; if the archive has no images, put it in their directory and import that'
    else:
        cause = default_cause
        for message, subjects in group_by_message(label_set.diagnostics).items():
            cause += f'. {message}: {subjects[0]}' + (' and others' if len(subjects) > 1 else '')
    raise MMPolypError(f'{source}: found no labelled image: {cause}')
