"""Assigning a video and a patient to each sample, by the user's regex or from file names."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

from mmpolyp.data.labels.files.paths import (
    get_directory,
    infer_split,
    strip_role_words,
    strip_split_words,
)
from mmpolyp.data.labels.records import LabelSet, Sample
from mmpolyp.data.labels.suggested_frames import FrameOrigin
from mmpolyp.data.splits import name_parsing
from mmpolyp.data.splits.explicit_ids import (
    ImageName,
    PatientIds,
    find_explicit_patient_ids,
    find_trailing_id,
    is_video_frame_name,
    select_first_ids,
)
from mmpolyp.data.splits.patient_ids import (
    find_source_patient_ids,
    has_shared_id,
    infer_patient_ids,
    is_plain_grouping,
)
from mmpolyp.data.splits.pseudonyms import encode_patient, format_pseudonym
from mmpolyp.data.video.reader import is_video_file
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.utils.errors import MMPolypError

_LAST_NUMBER_PATTERN = re.compile(r'(\d{1,18})(?:\.0)?\D*$')
# A series with fewer images, or with larger gaps between its numbers, consists of still images.
_MIN_VIDEO_FRAMES, _MAX_FRAME_GAP = 10, 30
DEFAULT_VIDEO_NAME = 'frames'  # of a video, and its patient, whose file names are only numbers

INFERRED_GROUP = Diagnostic(
    'inferred-group', Severity.WARNING, 'Interpreted each of these names as one video or patient'
)
_UNMATCHED_PATTERN = {
    field: Diagnostic(
        f'unmatched-{field}-pattern', Severity.WARNING, f'Found no {field} in these file names'
    )
    for field in ('video', 'patient')
}


def parse_last_number(text: str | None) -> int | None:
    """Return the last integer in a name, such as a frame number, or None."""
    match = _LAST_NUMBER_PATTERN.search(text or '')
    return int(match[1]) if match else None


def apply_pattern(label_set: LabelSet, field: str, pattern: str) -> None:
    """Set each sample's ``field``, 'video' or 'patient', from the user's regex ``pattern``."""
    compiled = name_parsing.compile_pattern(field, pattern)
    for sample in _exclude_suggested_frames(label_set):
        if value := name_parsing.match_pattern(compiled, sample.image):
            setattr(sample, field, value)
        elif getattr(sample, field) is None:
            label_set.diagnostics.append(_UNMATCHED_PATTERN[field].with_path(sample.image))


def require_pattern_match(label_sets: Sequence[LabelSet], field: str, pattern: str) -> None:
    """Raise an error if ``apply_pattern`` matched in none of ``label_sets``.

    One match suffices, since a public dataset next to the user's own need not match.
    """
    unmatched = [
        diagnostic.path
        for label_set in label_sets
        for diagnostic in label_set.diagnostics
        if diagnostic.code == _UNMATCHED_PATTERN[field].code
    ]
    if unmatched and len(unmatched) == sum(map(len, map(_exclude_suggested_frames, label_sets))):
        raise MMPolypError(f'the {field} pattern {pattern} matches no name, such as {unmatched[0]}')


def _exclude_suggested_frames(label_set: LabelSet) -> list[Sample]:
    """Return the samples that the user named. In others, a regex would match a code or a frame."""
    return [sample for sample in label_set.samples if not FrameOrigin.from_file_name(sample.image)]


def infer_groups(label_set: LabelSet) -> None:
    """Infer the missing patients and videos from file names. Known values are kept."""
    samples = label_set.samples
    for sample in samples:
        sample.is_patient_inferred = not sample.patient
    _infer_video_patients(label_set, [sample for sample in samples if sample.video])
    _infer_image_groups(label_set, [sample for sample in samples if not sample.video])
    counts = Counter(sample.patient for sample in samples if sample.is_patient_inferred)
    groups = (name for name, count in counts.items() if name and count > 1)
    label_set.diagnostics += INFERRED_GROUP.with_details(groups)


def require_unambiguous_patients(label_set: LabelSet) -> None:
    """Raise an error if two parts of the names may be the patient, and no split separates both."""
    if label_set.patient_conflict and any(s.proposed_patient for s in label_set.samples):
        outer, inner = (name.lstrip('#') for name in label_set.patient_conflict)
        raise MMPolypError(
            f'{label_set.root}: names such as {inner!r} recur under names such as {outer!r}, so '
            'either may be the patient; pass --patient REGEX, or --patient none to ignore names'
        )


def has_patient_keyword(name: str) -> bool:
    """Return whether ``name`` is a patient id by its form, as ``P07`` and ``case 3`` are."""
    return name_parsing.parse_patient_identifier(name)[0] == 'patient'


def parse_image_names(samples: Sequence[Sample]) -> list[ImageName]:
    """Return the parts of each sample's path that may name its patient or video."""
    return _parse_paths([sample.image for sample in samples])


def _infer_patients(
    label_set: LabelSet, samples: Sequence[Sample], names: Sequence[ImageName]
) -> PatientIds:
    """Return the patients that ``names`` plainly give. Set others as ``proposed_patient``."""
    other_names = {*label_set.classes, *(box.name for sample in samples for box in sample.boxes)}
    for directory in {get_directory(sample.image) for sample in samples}:
        parts = directory.split('/')  # a directory that contains split directories is a dataset
        other_names.update(p for i, p in enumerate(parts, 1) if infer_split('/'.join(parts[i:])))
    ids, _, conflict = infer_patient_ids(names, {name.casefold() for name in other_names})
    if conflict and any(sample.is_patient_inferred for sample in samples):
        label_set.patient_conflict = conflict
    if any(ids):
        _record_explicit_ids(samples, names, ids)
    prefixes = _get_split_prefixes(samples, names)
    is_plain = is_plain_grouping(ids) and not conflict
    for index, (sample, patient) in enumerate(zip(samples, ids, strict=True)):
        if patient and not has_patient_keyword(patient):
            ids[index] = prefixes[index] + patient if is_plain else None
            if sample.is_patient_inferred and not (is_plain or sample.is_reimported):
                sample.proposed_patient = prefixes[index] + patient
    return ids


def _record_explicit_ids(
    samples: Sequence[Sample], names: Sequence[ImageName], patients: PatientIds
) -> None:
    """Keep the id in ``oslo/4471903`` as ``patient_code``, since another source may have it too."""
    explicit_ids = find_explicit_patient_ids(names)
    if has_shared_id(explicit_ids, patients):
        return
    for sample, value, patient in zip(samples, explicit_ids, patients, strict=True):
        if value and patient and sample.is_patient_inferred and not has_patient_keyword(patient):
            code = sample.provenance.patient_code or format_pseudonym(encode_patient(value))
            sample.provenance = replace(sample.provenance, patient_code=code)


def _infer_video_patients(label_set: LabelSet, frames: Sequence[Sample]) -> None:
    """Infer the patients of declared videos, since several videos may belong to one patient."""
    first_frames = {sample.video: sample for sample in reversed(frames)}
    samples = list(first_frames.values())
    names = _parse_paths([s.image if is_video_file(s.image) else f'{s.video}.mp4' for s in samples])
    full_names = [name._replace(prefix=name.stem) for name in names]
    explicit_ids = find_explicit_patient_ids(full_names)
    patients = _infer_patients(label_set, samples, names)
    if not has_shared_id(explicit_ids, find_source_patient_ids(full_names)):
        patients = select_first_ids(explicit_ids, patients)
    if not any(patients) and not any(sample.proposed_patient for sample in samples):
        # The frames' paths may name the patient, unless they only repeat the video's name.
        frame_ids = _infer_patients(label_set, samples, parse_image_names(samples))
        patients = [
            None if patient and patient.lstrip('#') in str(sample.video).casefold() else patient
            for sample, patient in zip(samples, frame_ids, strict=True)
        ]
    patients_by_video = dict(zip(first_frames, patients, strict=True))
    for sample in frames:
        sample.patient = sample.patient or patients_by_video[sample.video]
        proposed_patient = first_frames[sample.video].proposed_patient
        sample.proposed_patient = None if sample.patient else proposed_patient


def _infer_image_groups(label_set: LabelSet, samples: Sequence[Sample]) -> None:
    """Infer the patients of images without a video, and the videos that numbered series form."""
    names = parse_image_names(samples)
    patients, prefixes = (
        _infer_patients(label_set, samples, names),
        _get_split_prefixes(samples, names),
    )
    series = defaultdict(list)
    for sample, name, patient, prefix in zip(samples, names, patients, prefixes, strict=True):
        if not (patient or is_video_frame_name(name)):
            sample.patient = sample.patient or find_trailing_id(name.stem)
            continue
        video = prefix + (name.series or DEFAULT_VIDEO_NAME)
        sample.patient = sample.patient or patient or video
        series[video, sample.patient].append(sample)  # a video belongs to one patient

    if median([*map(len, series.values())] or [0]) >= _MIN_VIDEO_FRAMES:
        name_counts = Counter(video for video, _ in series)
        for (video, patient), frames in series.items():
            if _is_densely_numbered(frames):
                for sample in frames:
                    sample.video = video if name_counts[video] == 1 else f'{patient}/{video}'


def _parse_paths(paths: Sequence[str]) -> list[ImageName]:
    """Parse ``paths`` without export tools' affixes, and without role and split words."""
    directories = [
        strip_split_words(strip_role_words(get_directory(path)))
        for path in name_parsing.strip_common_directories(paths)
    ]
    return list(map(ImageName.from_stem, directories, name_parsing.get_original_stems(paths)))


def _get_split_prefixes(samples: Sequence[Sample], names: Sequence[ImageName]) -> list[str]:
    """Return each 'SPLIT/' if numbering restarts, as in train/1/0001 and test/1/0001; else ''."""
    splits = [sample.split or infer_split(get_directory(sample.image)) for sample in samples]
    splits_by_name = defaultdict(set)
    for name, split in zip(names, splits, strict=True):
        splits_by_name[name].add(split)
    held_out = [values for values in splits_by_name.values() if values - {'train', None}]
    restarts = sum(len(values) > 1 for values in held_out) > len(held_out) / 2
    return [f'{split}/' if restarts else '' for split in splits]


def _is_densely_numbered(samples: Sequence[Sample]) -> bool:
    numbers = {
        parse_last_number(name_parsing.get_original_stem(sample.image)) for sample in samples
    }
    ordered = sorted(number for number in numbers if number is not None)
    gaps = [following - previous for previous, following in pairwise(ordered)]
    return len(ordered) == len(samples) and median(gaps or [1]) <= _MAX_FRAME_GAP
