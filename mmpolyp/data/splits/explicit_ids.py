"""Patient and video ids that are recognised by their form, such as ``case 3`` and ``P07``."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mmpolyp.data.splits import name_parsing

PatientIds = list[str | None]  # one for each image; None where the name has none

MIN_SPLIT_GROUP_COUNT = 3  # one for each split
MIN_PLAIN_ID_COUNT = 8  # fewer distinct names may be classes, diseases or annotators
_TRAILING_ID = re.compile(r'(?:\D*[-_ ])?([1-9]\d{5,})')  # too large for a frame number


class ImageName(NamedTuple):
    """The parts of an image's path. ``prefix`` is the ``stem`` without its frame number."""

    directory: str
    stem: str
    prefix: str

    @classmethod
    def from_stem(cls, directory: str, stem: str) -> 'ImageName':
        """Parse the name of an image file."""
        return cls(directory, stem, name_parsing.strip_frame_number(stem))

    @property
    def series(self) -> str:
        """The path without frame number and suffix, which the frames of one video share."""
        return f'{self.directory}/{self.prefix}'.strip('/')


def _compile_keyword_pattern(keywords: Sequence[str]) -> re.Pattern[str]:
    """Match a keyword and an id: ``case 3``, ``Case-2023-001``, ``patient_3a9c1``, ``videoA``."""
    dated = rf'[-_ #.]*{name_parsing.YEAR_PATTERN}(?:[-_]\d+)(?:-\d+)*'
    numbered = r'[-_ #.]*\d[a-z\d]*?(?=[a-z]{3}|[^a-z\d]|$)|[-_ #.]+[a-z]{1,6}\d[a-z\d]*'
    lettered = r'(?:[-_ ]+[a-z]|(?-i:(?<=[a-z])[A-Z]\d*))(?![a-z])'
    word_start = r'(?:(?<![a-z\d])|(?-i:(?<=[a-z])(?=[A-Z])))'  # also in camel case
    keyword = '|'.join(keywords)
    return re.compile(rf'{word_start}(?:{keyword})(?:{dated}|{numbered}|{lettered})', re.I)


_PATIENT_ID = _compile_keyword_pattern(name_parsing.PATIENT_WORDS)
VIDEO_ID = _compile_keyword_pattern(name_parsing.VIDEO_WORDS)
_ABBREVIATION = rf'(?:{"|".join(name_parsing.PATIENT_ABBREVIATIONS)})[-_ ]?'
# Except at the start of a name it needs two digits, since "p1" may mean the first polyp.
_ABBREVIATED_PATIENT_ID = re.compile(
    rf'(?:(?<![^/]){_ABBREVIATION}\d|(?<![a-z\d]){_ABBREVIATION}\d\d)\d*', re.I
)
LOOSE_PATIENT_ID = re.compile(rf'{_ABBREVIATED_PATIENT_ID.pattern}|(?<![a-z\d])pat[-_ ]?\d+', re.I)
_ANY_ID = re.compile(f'{name_parsing.LONG_NUMBER.pattern}|{_ABBREVIATED_PATIENT_ID.pattern}', re.I)


def find_explicit_patient_ids(image_names: Sequence[ImageName]) -> PatientIds:
    """Find the explicit patient ids: those with a keyword such as "case", and long numbers."""
    series = [name.series for name in image_names]
    return select_first_ids(
        match_keyword(series),
        _match_number_or_abbreviation(series),
        search_each(_PATIENT_ID, [name.stem for name in image_names]),
    )


def is_patient_name(name: str) -> bool:
    """Return whether ``name`` starts with a patient id, as ``P04`` and ``case 3 (left)`` do."""
    match = _PATIENT_ID.match(name) or _ABBREVIATED_PATIENT_ID.match(name)
    return bool(match and not name[match.end() :][:1].isalnum())


def can_name_procedure(patient_id: str) -> bool:
    """Return whether an explicit id is of a kind that one patient may have several of."""
    is_case = patient_id.casefold().startswith('case')
    return is_case or bool(name_parsing.LONG_NUMBER.fullmatch(patient_id))


def find_last_id(stem: str) -> str | None:
    """Return the last long number or id such as ``P07`` in ``stem``."""
    return [None, *_ANY_ID.findall(stem)][-1]


def find_trailing_id(stem: str) -> str | None:
    """Return a trailing long number as a fallback id: ``4471903`` in ``cecum_4471903``."""
    match = _TRAILING_ID.fullmatch(stem)
    return match[1] if match and name_parsing.LONG_NUMBER.fullmatch(match[1]) else None


def is_video_frame_name(name: ImageName) -> bool:
    """Return whether ``name`` denotes a video frame, as ``clip7_0042`` and ``frame_000012`` do."""
    return name_parsing.is_frame_name(name.stem) or bool(VIDEO_ID.search(name.series))


def select_first_ids(*id_lists: PatientIds) -> PatientIds:
    """Return each image's first id that is not None."""
    return [next(filter(None, ids), None) for ids in zip(*id_lists, strict=True)]


def count_distinct_ids(ids: PatientIds) -> int:
    """Count the distinct ids, without None."""
    return len(set(filter(None, ids)))


def search_each(pattern: re.Pattern[str], texts: Sequence[str]) -> PatientIds:
    """Return the first match of ``pattern`` in each text, or None."""
    matches = {text: pattern.search(text) for text in set(texts)}
    return [match[0] if (match := matches[text]) else None for text in texts]


def _keep_if_enough_distinct(ids: PatientIds, min_count: int) -> PatientIds:
    return ids if count_distinct_ids(ids) >= min_count else [None] * len(ids)


def match_keyword(texts: Sequence[str]) -> PatientIds:
    """Match a keyword's id, and the next number if the first is a site's: ``subject_01_004``."""
    ids = search_each(_PATIENT_ID, texts)
    if 0 < count_distinct_ids(ids) < MIN_SPLIT_GROUP_COUNT:
        extended_ids = search_each(re.compile(_PATIENT_ID.pattern + r'[-_]\d+', re.I), texts)
        return select_first_ids(_keep_if_enough_distinct(extended_ids, MIN_PLAIN_ID_COUNT), ids)
    return ids


def _match_number_or_abbreviation(texts: Sequence[str]) -> PatientIds:
    """Match a long number, or else an id such as ``P07``."""
    # One or two distinct long numbers may identify a study or an export.
    numbers = search_each(name_parsing.LONG_NUMBER, texts)
    numbers = _keep_if_enough_distinct(numbers, MIN_SPLIT_GROUP_COUNT)
    return select_first_ids(numbers, search_each(_ABBREVIATED_PATIENT_ID, texts))
