"""Removing validation and test patients, videos and duplicates from other training sources.

This prevents data leakage through unlabelled frames and negative frames.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from mmpolyp.data.duplicates.fingerprints import read_packed_fingerprints
from mmpolyp.data.duplicates.search import find_among
from mmpolyp.data.io.images import IMAGE_SUFFIXES
from mmpolyp.data.splits import name_parsing
from mmpolyp.data.splits.explicit_ids import (
    ImageName,
    can_name_procedure,
    find_explicit_patient_ids,
    find_last_id,
    find_trailing_id,
    is_patient_name,
    is_video_frame_name,
)
from mmpolyp.data.splits.groups import (
    ImageFingerprints,
    Link,
    find_groups,
    find_scene_links,
    get_recording_paths,
    select_query_indices,
)
from mmpolyp.data.splits.patient_ids import find_source_patient_ids
from mmpolyp.data.splits.pseudonyms import (
    encode_identifier,
    encode_image_name,
    encode_patient,
    get_recording_code,
    is_pseudonym,
)
from mmpolyp.data.splits.splitter import UNREADABLE_IMAGE
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.coco_sets import select_coco_subset
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.structures.provenance import is_model_labelled
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.progress import track_progress

HELD_OUT_DUPLICATE = Diagnostic(
    'held-out-duplicate',
    Severity.WARNING,
    'Excluded duplicates of held-out images, and the other images of their video or patient',
)
HELD_OUT_GROUP = Diagnostic(
    'held-out-group', Severity.WARNING, 'Excluded images of held-out patients or videos'
)
UNFINISHED_RECORDING = Diagnostic(
    'unfinished-recording',
    Severity.WARNING,
    'Excluded the frames of recordings that were not read to the end',
)


class ImageIdentity(NamedTuple):
    """The patient and video of an image, as pseudonym codes.

    Attributes:
        patient_codes: One for each spelling of the patient; empty if the patient is unknown.
        video_code: '' if the image has no video with a distinctive name.
        name_codes: One for each candidate identifier in the image's path.
        file_codes: The patient that the file states, and the recording by its content.
    """

    patient_codes: frozenset[str]
    video_code: str
    name_codes: frozenset[str]
    file_codes: frozenset[str] = frozenset()


@dataclass(frozen=True)
class HeldOut:
    """The fingerprints, patients and videos of held-out images. ``|`` returns the union of two.

    Names are stored as codes (see ``ImageIdentity``), so that a pseudonym matches its real name.
    ``recording_paths`` are files with the fingerprints of all frames of the images' recordings.
    """

    fingerprints: list[np.ndarray] = field(default_factory=list)
    patient_codes: frozenset[str] = frozenset()
    video_codes: frozenset[str] = frozenset()
    name_codes: frozenset[str] = frozenset()
    file_codes: frozenset[str] = frozenset()
    recording_paths: frozenset[str] = frozenset()

    @classmethod
    def from_coco(cls, coco: Coco, use_names: bool = True, require_files: bool = True) -> 'HeldOut':
        """Build from a dataset with absolute file names. A stored fingerprint replaces its file.

        Args:
            use_names: Whether to match by name, in addition to by fingerprint.
            require_files: Whether an unreadable image is an error. If not, it matches by name only.
        """
        fingerprints = ImageFingerprints(coco['images'], use_stored=True)
        fingerprints.read(range(len(coco['images'])))
        if fingerprints.errors and require_files:
            raise MMPolypError(min(fingerprints.errors.values()))
        name_codes = frozenset(
            encode_image_name(image) for image in coco['images'] if 'patient' not in image
        )
        identities = list(iter_identities(coco))
        held_out = cls(
            list(fingerprints.by_index.values()),
            name_codes=name_codes,
            file_codes=frozenset().union(*{identity.file_codes for identity in identities}),
            recording_paths=frozenset(get_recording_paths(coco).values()),
        )
        return held_out | cls.from_identities(identities if use_names else [])

    @classmethod
    def from_identities(cls, identities: Sequence[ImageIdentity]) -> 'HeldOut':
        """Build from names alone, without fingerprints."""
        return cls(
            [],
            frozenset().union(*{identity.patient_codes for identity in identities}),
            frozenset(identity.video_code for identity in identities) - {''},
            frozenset().union(*{identity.name_codes for identity in identities}),
            frozenset().union(*{identity.file_codes for identity in identities}),
        )

    def __or__(self, other: 'HeldOut') -> 'HeldOut':
        return HeldOut(
            self.fingerprints + other.fingerprints,
            self.patient_codes | other.patient_codes,
            self.video_codes | other.video_codes,
            self.name_codes | other.name_codes,
            self.file_codes | other.file_codes,
            self.recording_paths | other.recording_paths,
        )

    def has_name_match(self, identity: ImageIdentity) -> bool:
        """Return whether the codes of an image match a held-out patient or video."""
        codes = identity.name_codes | identity.file_codes
        if codes & self.patient_codes or (codes | identity.patient_codes) & self.file_codes:
            return True
        if identity.patient_codes:  # a video name such as clip1 may then recur for every patient
            return any(
                identity.patient_codes & codes
                for codes in (self.patient_codes, self.video_codes, self.name_codes)
            )
        return (
            bool(identity.name_codes & self.video_codes) or identity.video_code in self.name_codes
        )

    def find_duplicates(self, coco: Coco, fingerprints: ImageFingerprints) -> np.ndarray:
        """Return a mask of the images that share a frame with these, or whose recording does.

        Args:
            fingerprints: Of ``coco``. Only those that have been read are compared.
        """
        images, vectors, targets = (
            coco['images'],
            fingerprints.by_index,
            np.array(self.fingerprints),
        )
        paths = track_progress(get_recording_paths(coco).items(), 'Comparing recordings')
        video_ids = {
            video_id
            for video_id, path in paths
            if (find_among(read_packed_fingerprints(path), targets) >= 0).any()
        }
        is_match = np.array([image.get('video_id') in video_ids for image in images], bool)
        is_match[list(vectors)] |= find_among(list(vectors.values()), targets) >= 0
        indices = select_query_indices(images, vectors)
        queries = np.array([vectors[index] for index in indices])
        for path in self.recording_paths:
            is_match[indices] |= find_among(queries, read_packed_fingerprints(path)) >= 0
        return is_match


def iter_match_masks(coco: Coco, held_out_sets: Sequence[HeldOut]) -> Iterator[np.ndarray]:
    """Yield for each set a mask of the images that match it: as a duplicate, patient or video."""
    fingerprints, identities = ImageFingerprints(coco['images']), list(iter_identities(coco))
    fingerprints.read(range(len(coco['images'])))
    for held_out in held_out_sets:
        is_match = np.array(list(map(cache(held_out.has_name_match), identities)), bool)
        yield is_match | held_out.find_duplicates(coco, fingerprints)


def drop_held_out(coco: Coco, held_out: HeldOut) -> tuple[Coco, list[Diagnostic]]:
    """Remove unreadable images, and each group that has a held-out image, patient or video.

    A recording is compared by all its frames, since a labelled still is rarely one of the
    kept ones. It is therefore removed unless it has been read to the end.

    Args:
        coco: A dataset with absolute file names.

    Returns:
        The remaining dataset, and a diagnostic for each removed image.

    Raises:
        MMPolypError: If more than half of the images cannot be read.
    """
    images, source_names = coco['images'], _get_source_names(coco)
    recordings = get_recording_paths(coco)
    fingerprints = ImageFingerprints(images)
    fingerprints.read(
        index for index, image in enumerate(images) if image.get('video_id') not in recordings
    )
    if len(fingerprints.errors) > len(images) / 2:
        count, example = len(fingerprints.errors), min(fingerprints.errors.values())
        raise MMPolypError(f'{count} of {len(images)} images cannot be read: {example}')

    is_duplicate = held_out.find_duplicates(coco, fingerprints)
    unfinished = {video['id'] for video in coco['videos'] if not video.get('finished', True)}
    is_name_match = np.array(list(map(cache(held_out.has_name_match), iter_identities(coco))), bool)
    group_labels = find_groups(
        coco, find_scene_links(fingerprints) + _find_video_links(source_names)
    )
    masks = {
        UNREADABLE_IMAGE: np.isin(np.arange(len(images)), list(fingerprints.errors)),
        HELD_OUT_DUPLICATE: np.isin(group_labels, group_labels[is_duplicate]),
        HELD_OUT_GROUP: np.isin(group_labels, group_labels[is_name_match]),
        UNFINISHED_RECORDING: np.array([i.get('video_id') in unfinished for i in images], bool),
    }
    diagnostics, kept_images = [], []
    for index, image in enumerate(images):
        if cause := next((kind for kind, mask in masks.items() if mask[index]), None):
            diagnostics.append(cause.with_path(source_names[index]))
        else:
            kept_images.append(image)
    return select_coco_subset(coco, kept_images), diagnostics


def add_patient_ids(coco: Coco, pattern: str | None) -> Coco:
    """Return a copy of ``coco`` in which images have a ``patient``, where one can be determined.

    It is the match of the regular expression ``pattern`` in the image's name, or else the existing
    field, or else the result of ``find_source_patient_ids``, or else the pseudonym that the file
    states. If ``pattern`` is 'none', ``coco`` is returned as is.
    """
    if pattern == name_parsing.NO_NAME_INFERENCE:
        return coco
    compiled = name_parsing.compile_pattern('patient', pattern) if pattern else None
    source_names = _get_source_names(coco)
    explicit_ids = find_source_patient_ids([_parse_source_name(name) for name in source_names])
    images = []
    for image, name, explicit_id in zip(coco['images'], source_names, explicit_ids, strict=True):
        matched_id = name_parsing.match_pattern(compiled, name) if compiled else None
        if matched_id and is_pseudonym(name_parsing.parse_patient_identifier(image.get('patient'))):
            matched_id = None  # the name of a suggested frame contains only codes
        candidates = (
            matched_id,
            image.get('patient'),
            explicit_id,
            image.get('patient_directory'),
            image.get('patient_code'),
        )
        patient = next((candidate for candidate in candidates if candidate is not None), None)
        images.append(image if patient is None else {**image, 'patient': patient})
    return {**coco, 'images': images}


def _get_source_names(coco: Coco) -> list[str]:
    """Return each image's ``source``, or else its path within the dataset."""
    images = coco['images']
    paths = [image['file_name'] for image in images if 'source' not in image]
    names = iter(name_parsing.strip_common_directories(paths))
    return [str(image['source']) if 'source' in image else next(names) for image in images]


@lru_cache(maxsize=1024)
def _parse_source_name(source_name: str) -> ImageName:
    directory, stem = source_name.rpartition('/')[0], name_parsing.get_original_stem(source_name)
    is_image = os.path.splitext(source_name)[1].lower() in IMAGE_SUFFIXES
    # An image's last number is a frame index, whereas a recording's may be a patient id.
    return ImageName.from_stem(directory, stem) if is_image else ImageName(directory, stem, stem)


def _find_video_links(source_names: list[str]) -> list[Link]:
    """Link the images whose names indicate that they are frames of one video."""
    first_indices: dict[str, int] = {}
    return [
        (index, first_indices.setdefault(name.series, index))
        for index, name in enumerate(map(_parse_source_name, source_names))
        if is_video_frame_name(name)
    ]


def iter_identities(coco: Coco) -> Iterator[ImageIdentity]:
    """Yield the identity of each image."""
    video_names = {video['id']: str(video.get('name', '')) for video in coco['videos']}
    recording_codes = {video['id']: get_recording_code(video) for video in coco['videos']}
    build_identity = cache(_build_identity)
    for image, source_name in zip(coco['images'], _get_source_names(coco), strict=True):
        name, patient = _parse_source_name(source_name), image.get('patient')
        video_name = video_names.get(image.get('video_id'), '')
        # A frame's last number is its index, unless it is too large for one.
        find_stem_id = find_trailing_id if 'video_id' in image else find_last_id
        path = f'{name.series}/{find_stem_id(name.stem) or ""}'
        stated_code = encode_patient(image['patient_code']) if 'patient_code' in image else None
        codes = stated_code, recording_codes.get(image.get('video_id'))
        # A reviewed recording's patient may be a guess from the few paths in its label file.
        is_certain = patient is not None and not is_model_labelled(image)
        identity = build_identity(
            '' if patient is None else str(patient), is_certain, video_name, path
        )
        yield (
            identity._replace(file_codes=frozenset(filter(None, codes))) if any(codes) else identity
        )


def _build_identity(patient: str, is_certain: bool, video_name: str, path: str) -> ImageIdentity:
    spellings = {name_parsing.parse_patient_identifier(patient)} if patient else set()
    if patient.isdigit():  # the images of patient 7 may also be in a directory named 7
        spellings.add(name_parsing.parse_patient_identifier(f'#{patient}'))
    if is_certain and not can_name_procedure(patient):
        candidates = name_parsing.find_long_number_ids(path)
    else:
        candidates = name_parsing.find_candidate_identifiers(path)
    # As in oslo/case7 and P02/case7. An id after one such as P02 only subdivides that patient.
    if is_patient_name(patient):
        path = path.casefold().partition(patient.casefold())[0]
    if explicit_id := find_explicit_patient_ids([ImageName(path, '', '')])[0]:
        candidates.add(name_parsing.parse_patient_identifier(explicit_id))
    video_identifier = name_parsing.parse_video_identifier(video_name)
    return ImageIdentity(
        frozenset(map(encode_identifier, spellings)),
        encode_identifier(video_identifier) if video_identifier else '',
        frozenset(map(encode_identifier, candidates)),
    )
