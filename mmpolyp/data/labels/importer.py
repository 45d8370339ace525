"""Importing labelled datasets as the COCO files ``train.json``, ``val.json`` and ``test.json``."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from mmpolyp.data.labels.output.coco_conversion import convert_to_coco
from mmpolyp.data.labels.output.summary import format_report_lines, format_summary
from mmpolyp.data.labels.output.writer import OUTPUT_FILES, write_outputs
from mmpolyp.data.labels.provenance.completion import (
    infer_groups_across_sources,
    read_file_provenance,
    reject_contradicted_patients,
)
from mmpolyp.data.labels.provenance.grouping import INFERRED_GROUP, require_unambiguous_patients
from mmpolyp.data.labels.reading.archives import prune_extracted_archives
from mmpolyp.data.labels.reading.loading import read_label_sets
from mmpolyp.data.labels.records import LabelSet
from mmpolyp.data.labels.suggested_frames import mark_accepted_proposals
from mmpolyp.data.labels.transforms.box_validation import repair_labels
from mmpolyp.data.labels.transforms.class_mapping import (
    ClassMapping,
    apply_class_mapping,
    validate_class_mapping,
)
from mmpolyp.data.labels.transforms.concatenation import concatenate_label_sets
from mmpolyp.data.labels.transforms.frame_extraction import extract_labelled_frames
from mmpolyp.data.labels.transforms.splitting import (
    assign_sample_splits,
    drop_relabelled_images,
    match_previous_import,
)
from mmpolyp.data.splits.assignment import SPLITS, SplitAssignment
from mmpolyp.data.splits.splitter import MODEL_LABELLED_IMAGE
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.coco_sets import map_coco_paths
from mmpolyp.structures.diagnostics import group_by_message
from mmpolyp.structures.provenance import PERSON
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import (
    PathLike,
    Paths,
    describe_sources,
    get_unique_names,
    lock_output_directory,
    to_path_list,
)

_FRAMES_DIRECTORY = 'video_frames'
_EXTRACTION_DIRECTORY = 'unpacked'
_OUTPUT_NAMES = (*OUTPUT_FILES, _FRAMES_DIRECTORY, _EXTRACTION_DIRECTORY)


@dataclass(frozen=True)
class ImportResult:
    """The result of ``import_labels``. All three COCO files exist, and list the same classes.

    Attributes:
        images: The number of images in each split.
        notes: For each diagnostic message, the files or names that it concerns.
        method: A description of how the images were split.
        report_lines: One line for each message, including those of a previous import.
        summary: The statistics and diagnostics, formatted for the terminal.
        recording_paths: For the path of each frame that was extracted, that of its video file.
    """

    train: Path
    val: Path
    test: Path
    classes: list[str]
    images: dict[str, int]
    notes: dict[str, list[str]]
    method: str
    report_lines: list[str]
    summary: str
    recording_paths: dict[str, str] = field(repr=False)


def import_labels(
    source: Paths,
    out: PathLike,
    *,
    val: float = 0.1,
    test: float = 0.2,
    seed: int = 0,
    resplit: bool = False,
    only: str | None = None,
    label_format: str | None = None,
    video: str | None = None,
    patient: str | None = None,
    classes: ClassMapping | None = None,
    settle: Callable[[Coco], SplitAssignment] | None = None,
    overwrite: bool = False,
) -> ImportResult:
    """Read labelled datasets, split them, and write them as COCO files.

    A dataset's own split is kept, and the splits that it lacks are taken from its training images.

    Args:
        source: One or several directories, archives, annotation files or lesion-free recordings.
            Where two label the same image, the later one takes precedence.
        out: The output directory.
        val: The fraction of images for validation; 0 for none.
        test: The fraction of images for testing; 0 for none.
        resplit: Ignore the datasets' own splits.
        only: Put every image in this split: 'train', 'val' or 'test'.
        label_format: Read only this annotation format. By default all are read.
        video: A regex that finds the video in an image's name or path.
        patient: A regex that finds the patient, or 'none' to infer no groups from names.
        classes: Maps a class name to its new name, or to None to drop the class.
        settle: Takes all images as COCO with absolute file names, and returns the required split
            for some of them, by index.
        overwrite: Replace a previous import in ``out``. If ``val``, ``test``, ``seed`` and
            ``resplit`` are unchanged, its images keep their splits.

    Raises:
        MMPolypError: If an argument is invalid, or a source is malformed or mostly unusable.
    """
    if not (val >= 0 and test >= 0 and val + test < 1):
        raise MMPolypError(f'val ({val}) and test ({test}) must be fractions with a sum below 1')
    if only not in (None, *SPLITS):
        raise MMPolypError(f'only is {only!r}; choose from {", ".join(SPLITS)}')
    output_directory, source_paths = Path(out).resolve(), to_path_list(source)
    if not source_paths:
        raise MMPolypError('source is empty; pass at least one labelled dataset')
    if any(_is_overwritten(path.resolve(), output_directory) for path in source_paths):
        raise MMPolypError(
            f'{out}: the output would be written over the labels; choose another directory'
        )

    settings = {'val': val, 'test': test, 'seed': seed, 'resplit': resplit}
    extraction_directory = output_directory / _EXTRACTION_DIRECTORY
    with (
        lock_output_directory(out, 'import', _OUTPUT_NAMES, overwrite),
        prune_extracted_archives(extraction_directory) as used_paths,
    ):
        source_sets = read_label_sets(
            source_paths,
            extraction_directory=extraction_directory,
            label_format=label_format,
            video_pattern=video,
            patient_pattern=patient,
            excluded_directory=output_directory,
        )
        for source_set in source_sets:
            read_file_provenance(source_set, output_directory, patient)
        recording_paths = _repair_sources(source_sets, source_paths, output_directory)
        _map_classes(source_sets, source_paths, classes or {})
        names = get_unique_names(source_paths)
        infer_groups_across_sources(source_sets, names, output_directory, patient)
        if resplit or only:
            _reset_splits(source_sets, only)
        if only in ('val', 'test'):
            _drop_model_labelled(source_sets, source_paths)
        label_set = concatenate_label_sets(source_sets, names)
        previous = {} if only else match_previous_import(label_set, output_directory, settings)
        while True:  # twice, if a stored split contradicts the proposed patients
            coco = convert_to_coco(label_set, source_sets, names)
            required = settle(map_coco_paths(coco, label_set.get_path)) if settle else {}
            if not reject_contradicted_patients(label_set, previous | required):
                break
        proposed_patients = dict.fromkeys(
            s.proposed_patient for s in label_set.samples if s.proposed_patient != s.patient
        )
        label_set.diagnostics += INFERRED_GROUP.with_details(filter(None, proposed_patients))
        image_records = dict(zip(label_set.samples, coco['images'], strict=True))
        if only:
            split_method = f'all in {only}'
            drop_relabelled_images(label_set, coco)
        else:
            for source_set in source_sets:
                if val or test or any(sample.split for sample in source_set.samples):
                    require_unambiguous_patients(source_set)
            split_method = assign_sample_splits(
                label_set, source_sets, coco, settings, previous, required
            )
        coco['images'] = [image_records[sample] for sample in label_set.samples]
        write_outputs(label_set, coco, output_directory, split_method, settings)
        used_paths.update(label_set.get_path(sample.image) for sample in label_set.samples)
    return ImportResult(
        train=output_directory / 'train.json',
        val=output_directory / 'val.json',
        test=output_directory / 'test.json',
        classes=label_set.classes,
        images={split: sum(s.split == split for s in label_set.samples) for split in SPLITS},
        notes=group_by_message(label_set.diagnostics),
        method=split_method,
        report_lines=format_report_lines(label_set),
        summary=format_summary(label_set, split_method, max_examples=4),
        recording_paths=recording_paths,
    )


def _is_overwritten(path: Path, output_directory: Path) -> bool:
    outputs = (output_directory / name for name in _OUTPUT_NAMES)
    return path == output_directory or any(map(path.is_relative_to, outputs))


def _repair_sources(
    source_sets: list[LabelSet], source_paths: list[Path], output_directory: Path
) -> dict[str, str]:
    """Extract each source's video frames, and repair its boxes. Half must remain usable.

    Returns:
        The ``recording_paths`` of ``ImportResult``.
    """
    recording_paths: dict[str, str] = {}
    for index, (path, label_set) in enumerate(zip(source_paths, source_sets, strict=True)):
        sample_count = len(label_set.samples)
        # Two sources may have recordings with the same name.
        subdirectory = str(index + 1) if index else ''
        frames_directory = output_directory / _FRAMES_DIRECTORY / subdirectory
        recording_paths |= extract_labelled_frames(label_set, frames_directory)
        repair_labels(label_set)
        mark_accepted_proposals(label_set)
        if len(label_set.samples) < sample_count / 2:
            errors = group_by_message(label_set.errors)
            message, subjects = max(errors.items(), key=lambda item: len(item[1]))
            raise MMPolypError(
                f'{path}: only {len(label_set.samples)} of {sample_count} labelled images are '
                f'usable. {message}, such as {subjects[0]}'
            )
    return recording_paths


def _map_classes(
    source_sets: list[LabelSet], source_paths: list[Path], mapping: ClassMapping
) -> None:
    validate_class_mapping(mapping, (name for entry in source_sets for name in entry.classes))
    if mapping:
        for path, label_set in zip(source_paths, source_sets, strict=True):
            apply_class_mapping(label_set, mapping)
            if not label_set.samples:
                raise MMPolypError(f'{path}: every image has only classes that --classes drops')
    # The class of a source with only negative frames is a placeholder.
    negative_sets = [entry for entry in source_sets if not any(s.boxes for s in entry.samples)]
    if len(negative_sets) < len(source_sets):
        for label_set in negative_sets:
            label_set.classes = []


def _reset_splits(source_sets: list[LabelSet], split: str | None) -> None:
    for label_set in source_sets:
        label_set.has_published_split = False
        for sample in label_set.samples:
            sample.split = split


def _drop_model_labelled(source_sets: list[LabelSet], source_paths: list[Path]) -> None:
    """Drop the samples that may not validate or test. Raise an error if none is left."""
    for label_set in source_sets:
        samples = label_set.samples
        label_set.samples = [s for s in samples if s.provenance.labelled_by == PERSON]
        paths = (s.image for s in samples if s.provenance.labelled_by != PERSON)
        label_set.diagnostics += MODEL_LABELLED_IMAGE.with_paths(paths)
    if not any(label_set.samples for label_set in source_sets):
        raise MMPolypError(
            f'{describe_sources(source_paths)}: a model made all these labels or selected their '
            'frames, so they can only be trained on; validate and test on boxes that a person drew '
            'outside the review page'
        )
