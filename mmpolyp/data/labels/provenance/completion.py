"""Completing the provenance of the samples of all sources, from their files and from each other."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from mmpolyp.data.labels.files.paths import get_basename, get_directory, get_stem
from mmpolyp.data.labels.provenance.grouping import (
    DEFAULT_VIDEO_NAME,
    INFERRED_GROUP,
    has_patient_keyword,
    parse_image_names,
    parse_last_number,
)
from mmpolyp.data.labels.records import LabelSet, Sample
from mmpolyp.data.pool.index import is_pool
from mmpolyp.data.sources.frame_list import list_frames
from mmpolyp.data.sources.media_files import hash_file_samples
from mmpolyp.data.sources.origins import find_patient_directory, read_patient_code
from mmpolyp.data.splits import name_parsing
from mmpolyp.data.splits.explicit_ids import (
    MIN_SPLIT_GROUP_COUNT,
    ImageName,
    find_explicit_patient_ids,
    is_video_frame_name,
)
from mmpolyp.data.splits.held_out import add_patient_ids
from mmpolyp.data.splits.patient_ids import select_patient_names
from mmpolyp.data.splits.pseudonyms import (
    detach_foreign_pseudonym,
    encode_identifier,
    encode_patient,
    encode_recording,
    format_pseudonym,
)
from mmpolyp.data.video.reader import is_video_file
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.structures.provenance import Provenance

_SOURCE_DEPTH = 6  # the trailing components of a recording's path that are stored
_MAX_PATIENT_STILLS = 300  # a source with more is a dataset

KEPT_STORED_SPLIT = Diagnostic(
    'kept-stored-split',
    Severity.WARNING,
    'Kept the previous split, which has these names in two splits; if they are patients, '
    'choose a new --out and omit --from',
)


def read_file_provenance(
    label_set: LabelSet, output_directory: Path, patient_pattern: str | None
) -> None:
    """Add what each sample's file states: a DICOM file, a recording, or a frame of a pool."""
    use_names = patient_pattern != name_parsing.NO_NAME_INFERENCE

    @cache
    def read_file(path: str) -> tuple[Provenance, str | None]:
        provenance = Provenance(patient_code=read_patient_code(path))
        if not is_video_file(path):
            return provenance, None
        source = '/'.join(Path(path).resolve().parts[1:][-_SOURCE_DEPTH:])
        code = encode_recording(hash_file_samples([Path(path)]))
        patient = find_patient_directory(path, output_directory)
        return replace(provenance, source=source, recording_code=code), patient

    @cache
    def read_pool(frames_directory: str) -> dict[str, tuple[Provenance, str | None]]:
        directory = Path(frames_directory).resolve()
        if directory.name != 'frames' or not is_pool(directory.parent):
            return {}
        frames = add_patient_ids(list_frames(directory.parent), patient_pattern)
        videos = {video['id']: video for video in frames['videos']}
        return {
            image['file_name']: (
                Provenance.from_coco(image, videos.get(image.get('video_id'), {})),
                image.get('patient'),
            )
            for image in frames['images']
        }

    for sample in label_set.samples:
        if sample.provenance.source:  # a previous import has read the file
            continue
        path = label_set.get_path(sample.image)
        pool = read_pool(get_directory(get_directory(path)))
        provenance, patient = (pool and pool.get(str(Path(path).resolve()))) or read_file(path)
        if provenance.source or provenance.patient_code:
            sample.provenance = replace(provenance, labelled_by=sample.provenance.labelled_by)
        if pool and sample.is_patient_inferred:  # the numbers in a pool's paths name nothing
            sample.patient = sample.proposed_patient = None
        if pool and provenance.recording_code:
            sample.video = format_pseudonym(provenance.recording_code)
            sample.frame_id = parse_last_number(get_stem(path))
        if patient and use_names and not _has_explicit_patient(sample):
            sample.patient, sample.is_patient_inferred = patient, False


def infer_groups_across_sources(
    label_sets: Sequence[LabelSet],
    source_names: Sequence[str],
    output_directory: Path,
    patient_pattern: str | None,
) -> None:
    """Reconcile the videos and patients of sources, regardless of their order."""
    _rename_colliding_videos(label_sets, source_names)
    samples = [sample for label_set in label_sets for sample in label_set.samples]
    if patient_pattern and len({sample.provenance.patient_code for sample in samples}) == 1:
        for sample in samples:  # the option overrides a PatientID that all files share
            sample.provenance = replace(sample.provenance, patient_code=None)
    if patient_pattern == name_parsing.NO_NAME_INFERENCE:
        for sample in samples:
            sample.patient = detach_foreign_pseudonym(sample.patient)
            patient_code = detach_foreign_pseudonym(sample.provenance.patient_code)
            sample.provenance = replace(sample.provenance, patient_code=patient_code)
        return
    names = [ImageName(get_directory(name), *[get_stem(name)] * 2) for name in source_names]
    if len(label_sets) > 1:
        for label_set, name, patient in zip(
            label_sets, names, find_explicit_patient_ids(names), strict=True
        ):
            if patient:
                unknown = [s for s in label_set.samples if not _has_explicit_patient(s)]
                _assign_patients(label_set, dict.fromkeys(unknown, patient))
            elif is_video_frame_name(name):
                unknown = [s for s in label_set.samples if not _has_named_patient(s)]
                _assign_patients(label_set, dict.fromkeys(unknown, name.stem))
    _propose_source_patients(label_sets, names, output_directory)
    patients = {
        sample.proposed_patient or str(sample.patient)
        for sample in samples
        if not sample.provenance.source and (sample.proposed_patient or _has_named_patient(sample))
    }
    patients_by_code = {encode_patient(patient): patient for patient in sorted(patients)}
    for label_set, name in zip(label_sets, names, strict=True):
        if patients_by_code:
            source_name = name.series if len(label_sets) > 1 else None
            matches = _match_known_patients(label_set.samples, source_name, patients_by_code)
            _assign_patients(label_set, matches)


def reject_contradicted_patients(label_set: LabelSet, stored_splits: Mapping[int, str]) -> bool:
    """Withdraw each proposed patient whose images ``stored_splits`` separates.

    Args:
        stored_splits: The split that a previous import or run gave to each sample, by index.

    Returns:
        Whether any was withdrawn.
    """
    splits = defaultdict(set)
    for index, split in stored_splits.items():
        if patient := label_set.samples[index].proposed_patient:
            splits[patient].add(split)
    contradicted = {patient for patient, names in splits.items() if len(names) > 1}
    for sample in label_set.samples:
        if sample.proposed_patient in contradicted:
            sample.proposed_patient = None
    label_set.diagnostics += KEPT_STORED_SPLIT.with_details(sorted(contradicted))
    return bool(contradicted)


def _propose_source_patients(
    label_sets: Sequence[LabelSet], names: Sequence[ImageName], output_directory: Path
) -> None:
    """Propose a source as one patient, if its path names one, or if several sources are alike."""
    layout_counts = Counter(label_set.layout for label_set in label_sets)
    classes = {name.casefold() for label_set in label_sets for name in label_set.classes}
    source_names = [name.series.partition('/')[0] for name in names]
    patient_names = select_patient_names({n for n in source_names if n.casefold() not in classes})
    for label_set, name in zip(label_sets, source_names, strict=True):
        samples = label_set.samples
        if any(s.split or s.proposed_patient or _has_named_patient(s) for s in samples):
            continue
        patient = find_patient_directory(label_set.root, output_directory)
        if layout_counts[label_set.layout] >= MIN_SPLIT_GROUP_COUNT and name in patient_names:
            patient = patient or name
        if sum(not sample.video for sample in samples) <= _MAX_PATIENT_STILLS:
            for sample in samples:
                sample.proposed_patient = patient


def _rename_colliding_videos(label_sets: Sequence[LabelSet], source_names: Sequence[str]) -> None:
    """Prefix a default video name with its source if its frame numbers occur in another source.

    Tools export the frames of every video under the same file names.
    """
    frames_by_source = [
        {
            (name, parse_last_number(get_stem(sample.image)))
            for sample in label_set.samples
            for name in (sample.video, sample.patient)
            if name and _is_default_name(name)
        }
        for label_set in label_sets
    ]
    counts = Counter(frame for frames in frames_by_source for frame in frames)
    for label_set, prefix, frames in zip(label_sets, source_names, frames_by_source, strict=True):
        colliding_names = {frame[0] for frame in frames if counts[frame] > 1}
        for sample in label_set.samples:
            if sample.video in colliding_names:
                sample.video = f'{prefix}/{sample.video}'
            if sample.patient in colliding_names:
                sample.patient = f'{prefix}/{sample.patient}'


def _is_default_name(name: str) -> bool:
    # The video of a CVAT track is named after its XML file.
    return get_basename(name) == DEFAULT_VIDEO_NAME or name.endswith('.xml')


def _has_named_patient(sample: Sample) -> bool:
    return sample.patient is not None and not _is_default_name(sample.patient)


def _has_explicit_patient(sample: Sample) -> bool:
    """Return whether the labels or a keyword such as "case" give the patient, not just a prefix."""
    if sample.patient is None:
        return False
    return not sample.is_patient_inferred or has_patient_keyword(sample.patient)


def _match_known_patients(
    samples: Sequence[Sample], source_name: str | None, patients_by_code: dict[str, str]
) -> dict[Sample, str]:
    """Find known patients in the paths of recordings, and in the names of a source among several.

    A small source has too few names to infer patients from them alone.
    """

    @cache
    def find_patient(text: str) -> str | None:
        longest_first = sorted(
            name_parsing.find_candidate_identifiers(text), key=lambda words: (-len(words), words)
        )
        codes = map(encode_identifier, longest_first)
        return next(filter(None, map(patients_by_code.get, codes)), None)

    texts = {
        sample: source
        for sample in samples
        if (source := sample.provenance.source) and not _has_explicit_patient(sample)
    }
    if source_name is not None:
        unknown = [s for s in samples if not (s.proposed_patient or _has_named_patient(s))]
        for sample, name in zip(unknown, parse_image_names(unknown), strict=True):
            texts.setdefault(sample, f'{source_name}/{sample.video or name.series}')
    return {sample: patient for sample, text in texts.items() if (patient := find_patient(text))}


def _assign_patients(label_set: LabelSet, patients: dict[Sample, str]) -> None:
    for sample, patient in patients.items():
        sample.patient, sample.proposed_patient = patient, None
    label_set.diagnostics += INFERRED_GROUP.with_details(dict.fromkeys(patients.values()))
