"""Combining the groupings of images by two parts of their paths into the coarser one."""

import re
from collections import Counter
from typing import NamedTuple

from disjoint_set import DisjointSet

from mmpolyp.data.splits import name_parsing
from mmpolyp.data.splits.explicit_ids import (
    MIN_PLAIN_ID_COUNT,
    MIN_SPLIT_GROUP_COUNT,
    VIDEO_ID,
    PatientIds,
    can_name_procedure,
    count_distinct_ids,
    select_first_ids,
)

_MAX_PROCEDURES_PER_PATIENT = 4  # on average; a directory with more cases is a hospital's
_MIN_COUNTER_FRACTION = 0.75  # of the outer names that have one id, such as case1, under them
DATE_PATTERN = rf'(?<!\d){name_parsing.YEAR_PATTERN}[-_.]?[01]\d[-_.]?[0-3]\d(?!\d)'
# A numbered part of one patient's images.
NUMBERED_PART_PATTERN = (
    r'(?:visit|session|study|series|day|polyp|lesion|view|cam|camera|image|img)[-_ ]?\d+'
)
_VISIT_NAME = re.compile(rf'{DATE_PATTERN}|^{NUMBERED_PART_PATTERN}$', re.I)


class Level(NamedTuple):
    """One grouping of the images, by one part of their paths.

    Attributes:
        kind: 'explicit' for ids such as ``P07``, 'suffix' for the end of a stem, 'stem' for a
            whole one, or else ''.
        conflict: A name from each of two levels, if either may be the patient and too few groups
            keep both together. ``ids`` are then those few groups.
    """

    ids: PatientIds
    kind: str = ''
    conflict: tuple[str, str] | None = None


def merge_levels(outer: Level, inner: Level) -> Level:
    """Return the grouping by two levels, of which ``outer`` comes first in the paths.

    Unless only one of them may be the patient, the groups that they connect are joined. If the
    inner names subdivide the outer ones, these are the outer groups.
    """
    by_outer = outer._replace(ids=select_first_ids(outer.ids, inner.ids))
    by_inner = inner._replace(ids=select_first_ids(inner.ids, outer.ids))
    pairs = {(a, b) for a, b in zip(outer.ids, inner.ids, strict=True) if a and b and a != b}
    outer_names = _LevelNames.from_names({a for a, _ in pairs}, outer.kind)
    inner_names = _LevelNames.from_names({b for _, b in pairs}, inner.kind)
    if outer.conflict or inner_names.size < 2 or inner_names.is_non_patient:
        return by_outer
    recurs = len(pairs) > inner_names.size
    if recurs and inner.kind == 'explicit' and not _is_counter(pairs, outer_names):
        return by_inner
    # As in birch/ and redo/birch/, where the same names are at two depths.
    shifted_count = len({b for _, b in pairs} & set(by_outer.ids))
    if inner_names.size > outer_names.size and 2 * shifted_count > inner_names.size:
        return by_inner
    is_inner_plain = _is_inner_plainer(outer_names, inner_names)
    if is_inner_plain and (inner.kind == 'explicit' or inner_names.is_word):
        is_outer_patient = outer_names.is_plain or _can_be_procedures(outer_names, inner_names)
        return by_outer if is_outer_patient and not recurs else by_inner
    may_be_patient = _can_inner_be_patient(outer_names, inner_names)
    if recurs and not (may_be_patient or outer_names.is_non_patient):
        return by_outer
    if recurs and len(pairs) == outer_names.size and not outer_names.is_video:  # inner is coarser
        return by_inner
    joined = outer._replace(ids=_join_connected_ids(by_outer.ids, pairs))
    if count_distinct_ids(joined.ids) >= MIN_SPLIT_GROUP_COUNT:
        return joined
    if is_inner_plain and not (recurs and inner_names.is_numeric):  # those may count videos
        return by_inner
    if recurs and not outer_names.is_non_patient:
        return joined._replace(conflict=min(pairs))
    is_subdivided = outer_names.is_video or inner_names.is_numeric or not may_be_patient
    return by_inner if recurs and not is_subdivided else by_outer


def coarsen_ids(ids: PatientIds, other_ids: PatientIds) -> PatientIds:
    """Return ``other_ids`` if they only join groups of ``ids``, and leave enough for a split.

    In ``88100001/4471903_1.jpg``, the directory may be one of the procedures of the second id.
    """
    other_ids = [a and (b or a) for a, b in zip(ids, other_ids, strict=True)]
    pairs = {(a, b) for a, b in zip(ids, other_ids, strict=True) if a}
    group_count, other_count = count_distinct_ids(ids), count_distinct_ids(other_ids)
    min_count = min(MIN_PLAIN_ID_COUNT, group_count / _MAX_PROCEDURES_PER_PATIENT)
    is_coarser = len(pairs) == group_count > other_count >= max(min_count, MIN_SPLIT_GROUP_COUNT)
    return other_ids if is_coarser else ids


class _LevelNames(NamedTuple):
    """The number of distinct names in a level, and what most of them look like."""

    size: int
    kind: str
    is_numeric: bool
    is_word: bool
    is_video: bool
    is_non_patient: bool
    is_procedure: bool

    @classmethod
    def from_names(cls, names: set[str], kind: str) -> '_LevelNames':
        predicates = (
            _is_number,
            str.isalpha,
            VIDEO_ID.match,
            _is_non_patient_name,
            can_name_procedure,
        )
        flags = (2 * sum(bool(test(name)) for name in names) > len(names) for test in predicates)
        return cls(len(names), kind, *flags)

    @property
    def is_plain(self) -> bool:
        """Whether they are ids by their form, or too many to be diseases or annotators."""
        is_many = self.size >= MIN_PLAIN_ID_COUNT and not self.is_non_patient
        return is_many or self.kind == 'explicit'


def _is_counter(pairs: set[tuple[str, str]], outer: _LevelNames) -> bool:
    """Return whether the inner ids restart under each outer name, as ``birch/case1`` may."""
    name, count = Counter(sorted(inner_id for _, inner_id in pairs)).most_common(1)[0]
    is_long_number = name_parsing.LONG_NUMBER.fullmatch(name)
    return count >= _MIN_COUNTER_FRACTION * outer.size and not is_long_number


def _is_inner_plainer(outer: _LevelNames, inner: _LevelNames) -> bool:
    """Return whether the inner names look more like patients than the outer ones."""
    is_outer_certain = inner.kind != 'explicit' and (outer.is_plain or outer.is_video)
    return inner.is_plain and inner.size > outer.size and not is_outer_certain


def _can_be_procedures(outer: _LevelNames, inner: _LevelNames) -> bool:
    """Return whether the inner ids are few enough to be the procedures of the outer patients."""
    are_few = inner.is_procedure and inner.size <= _MAX_PROCEDURES_PER_PATIENT * outer.size
    return are_few and outer.size >= MIN_SPLIT_GROUP_COUNT and not outer.is_non_patient


def _can_inner_be_patient(outer: _LevelNames, inner: _LevelNames) -> bool:
    """Return False for a few names under many patients, which are body sites, views or counters."""
    if outer.is_numeric and inner.kind == 'suffix':  # the numbers may count frames
        return True
    if outer.is_plain:
        return inner.size > outer.size and not inner.is_numeric
    return inner.size >= outer.size or (inner.is_word and 2 * inner.size > outer.size)


def _join_connected_ids(outer_ids: PatientIds, pairs: set[tuple[str, str]]) -> PatientIds:
    """Replace each outer id by the first of those that share an inner id with it."""
    components, first_outer_ids = DisjointSet[str](), dict[str, str]()
    for outer_id, inner_id in pairs:
        components.union(outer_id, first_outer_ids.setdefault(inner_id, outer_id))
    first_ids = {components.find(name): name for name, _ in sorted(pairs, reverse=True)}
    return [value and first_ids.get(components.find(value), value) for value in outer_ids]


def _is_non_patient_name(name: str) -> bool:
    """Return whether ``name`` is that of a date, a visit, a video, a lesion or a batch of work."""
    is_visit = _VISIT_NAME.search(name) or VIDEO_ID.search(name)
    return bool(is_visit) or name_parsing.is_descriptive_name(name)


def _is_number(name: str) -> bool:
    return name.startswith('#')
