"""Inferring patient ids from file and directory names, for labels and for pools.

An id such as ``patient 3`` decides. Otherwise each *level* of the paths (the first
directory, the second, then each word of the file name) is one way to group the images, and
``merge_levels`` takes the coarser of two. An id is only the part of a name that distinguishes
patients, so that it can be matched in another source.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache, reduce
from itertools import zip_longest

from mmpolyp.data.splits import name_parsing
from mmpolyp.data.splits.explicit_ids import (
    LOOSE_PATIENT_ID,
    MIN_PLAIN_ID_COUNT,
    MIN_SPLIT_GROUP_COUNT,
    ImageName,
    PatientIds,
    can_name_procedure,
    count_distinct_ids,
    find_explicit_patient_ids,
    find_last_id,
    match_keyword,
    search_each,
    select_first_ids,
)
from mmpolyp.data.splits.path_levels import (
    DATE_PATTERN,
    NUMBERED_PART_PATTERN,
    Level,
    coarsen_ids,
    merge_levels,
)

_MAX_DEPTH = 8  # components of a directory path or a prefix
_PREFIX_TOKEN = re.compile(rf'{name_parsing.YEAR_PATTERN}-\d\d-\d\d|[^-_ ]+')  # a date is one token
_WORD = re.compile(r'[^\W\d_]{3,}')  # a whole stem that recurs, as in antrum/birch.jpg
_WORD_AFTER_NUMBER = re.compile(r'^\d+[-_ ]+([^\W\d_]{3,}\d*)$')  # as in 0010_birch
_NUMBER_AFTER_WORD = re.compile(r'^[^\W\d_]+[-_ ]+(\d{3,4})$')  # as in crohn_001
_NUMBERED_VIDEO = rf'(?:{"|".join(name_parsing.VIDEO_WORDS)})[-_ ]?\d+'
_VISIT_TOKEN = re.compile(
    rf'(?:^|[-_ ]+)(?:{DATE_PATTERN}|{NUMBERED_PART_PATTERN}|{_NUMBERED_VIDEO})(?![^-_ ])', re.I
)
# A counter at the end of a name, as in 001_2, birch2, birch (2) and 001b.
_COUNTER_SUFFIX = re.compile(r'[-_ (]+\d\d?\)?$|(?<=[^\W\d_]{3})\d$|(?<=\d)[a-z]$', re.I)
_NUMBER_CHARACTERS = '0123456789)'


def infer_patient_ids(image_names: Sequence[ImageName], other_names: Collection[str] = ()) -> Level:
    """Return the grouping that keeps each possible patient together.

    Args:
        other_names: Those of classes and datasets, in lower case. A few of them are no patients.
    """
    certain_ids = [
        None if value and can_name_procedure(value) else value
        for value in match_keyword([name.series for name in image_names])
    ]
    names = [
        ImageName('', '', '') if value else name
        for name, value in zip(image_names, certain_ids, strict=True)
    ]
    result = Level([None] * len(names))
    for level in _iter_levels(names, other_names):
        if not (level.kind == 'stem' and is_plain_grouping(result.ids)):  # as in 001/overview.jpg
            result = merge_levels(result, level) if any(result.ids) else level
    numbers = [_NUMBER_AFTER_WORD.findall(value or '') for value in result.ids]
    ids = reduce(coarsen_ids, _iter_level_ids(numbers, ()), result.ids)
    ids = coarsen_ids(ids, [find_last_id(name.stem) for name in names])
    return result._replace(ids=select_first_ids(certain_ids, ids))


def find_source_patient_ids(image_names: Sequence[ImageName]) -> PatientIds:
    """Find the explicit ids. If they restart, as in ``birch/case1``, infer the patients instead."""
    names = list(dict.fromkeys(image_names))
    ids = find_explicit_patient_ids(names)
    if any(map(can_name_procedure, filter(None, ids))):
        inferred_ids = infer_patient_ids(names).ids
        if has_shared_id(ids, inferred_ids):
            ids = [value and patient for value, patient in zip(ids, inferred_ids, strict=True)]
    ids_by_name = dict(zip(names, ids, strict=True))
    return [ids_by_name[name] for name in image_names]


def has_shared_id(explicit_ids: PatientIds, patients: PatientIds) -> bool:
    """Return whether one of ``explicit_ids`` belongs to several ``patients``, as a counter does."""
    pairs = {pair for pair in zip(explicit_ids, patients, strict=True) if pair[0]}
    return len(pairs) > count_distinct_ids(explicit_ids)


def _iter_levels(names: Sequence[ImageName], other_names: Collection[str]) -> Iterator[Level]:
    """Yield the groupings of ``names``, from the outermost directory to the end of the stem."""
    explicit_ids = find_explicit_patient_ids(names)
    names = list(map(_truncate_before_id, names, explicit_ids))
    directories = [name.directory.split('/') for name in names]
    prefixes, stems = [name.prefix for name in names], [name.stem for name in names]
    for paths in (directories, list(map(_split_prefix, prefixes))):
        yield from map(Level, _iter_level_ids(paths, other_names))
    yield Level(explicit_ids, '' if _can_all_count_polyps(explicit_ids) else 'explicit')
    yield Level(search_each(LOOSE_PATIENT_ID, stems), 'suffix')
    last_words = list(map(_WORD_AFTER_NUMBER.findall, stems))
    yield from (Level(ids, 'suffix') for ids in _iter_level_ids(last_words, other_names))
    stem_counts = Counter(stems)
    words = [[stem] if stem_counts[stem] > 1 and _WORD.fullmatch(stem) else [] for stem in stems]
    yield from (Level(ids, 'stem') for ids in _iter_level_ids(words, other_names))
    yield Level(search_each(name_parsing.LONG_NUMBER, [name.series for name in names]))


def _truncate_before_id(name: ImageName, patient_id: str | None) -> ImageName:
    """Return the part of ``name`` that precedes ``patient_id``. The rest only subdivides it."""
    if not patient_id:
        return name
    directory, _, prefix = f'{name.directory}/{name.stem}'.partition(patient_id)[0].rpartition('/')
    return ImageName(directory, '', prefix)


def _can_all_count_polyps(ids: PatientIds) -> bool:
    """Return whether all ``ids`` are of the form ``p1``, which may also mean the first polyp."""
    return all(re.fullmatch(r'p[-_ ]?\d', name, re.I) for name in set(ids) if name)


def _iter_level_ids(paths: list[list[str]], other_names: Collection[str]) -> Iterator[PatientIds]:
    """Yield the components of ``paths`` at each depth where they may tell patients apart."""
    is_generic = cache(name_parsing.GENERIC_NAME.fullmatch)
    paths = [[part for part in parts if not is_generic(part)][:_MAX_DEPTH] for parts in paths]
    for parts in map(_merge_visit_names, zip_longest(*paths)):
        names = set(filter(None, parts))
        # Body sites may be as many as patients.
        if sum(bool(_strip_descriptive_words(name)) for name in names) < MIN_PLAIN_ID_COUNT:
            names = select_patient_names({n for n in names if n.casefold() not in other_names})
        if len(names) > 1:
            yield [_escape_short_number(part) if part in names else None for part in parts]


def _merge_visit_names(names: Sequence[str | None]) -> Sequence[str | None]:
    """Replace names that differ only in a date, a visit or a body site by their common stem.

    The stem of ``birch_20260310`` and ``birch_antrum`` is ``birch``. One that too many names share,
    such as ``colonoscopy``, is no patient.
    """
    stems = {name: _VISIT_TOKEN.sub('', name) for name in set(names) if name}
    # The 1 in ID_1 is no counter if there is also an ID_100.
    id_prefixes = {
        stem.rstrip(_NUMBER_CHARACTERS)
        for stem in stems.values()
        if stem.rstrip(')')[-1:].isdigit() and not _COUNTER_SUFFIX.search(stem)
    } - {''}
    for name, stem in stems.items():
        if stem.rstrip(_NUMBER_CHARACTERS) not in id_prefixes:
            stem = _COUNTER_SUFFIX.sub('', stem)
        stems[name] = _strip_descriptive_words(stem) or name
    name_counts = Counter(stems.values())
    if len(name_counts) < MIN_SPLIT_GROUP_COUNT:
        return names
    limit = max(MIN_PLAIN_ID_COUNT, len(name_counts))
    return [stems[n] if n and 1 < name_counts[stems[n]] < limit else n for n in names]


def _strip_descriptive_words(name: str) -> str:
    tokens = _PREFIX_TOKEN.findall(name)
    return '_'.join(t for t in tokens if not (t.isalpha() and name_parsing.is_descriptive_name(t)))


def select_patient_names(names: set[str]) -> set[str]:
    """Return those of a few ``names`` that may be patients.

    A descriptive word such as "white" is one if most names are not descriptive. So is each of
    three numbered names, since the tasks of an annotation tool are often recordings.
    """
    names = {name for name in names if not name_parsing.GENERIC_NAME.fullmatch(name)}
    plain_names = {name for name in names if not name_parsing.is_descriptive_name(name)}
    if 2 * len(plain_names) > len(names):
        return names
    numbered_names = set(filter(_has_digit, names))
    return plain_names | (numbered_names if len(numbered_names) >= MIN_SPLIT_GROUP_COUNT else set())


def is_plain_grouping(ids: PatientIds) -> bool:
    """Return whether ``ids`` have too many distinct values to be classes or batches."""
    names = set(filter(None, ids))
    return len(names) >= MIN_PLAIN_ID_COUNT or sum(map(_has_digit, names)) >= MIN_SPLIT_GROUP_COUNT


def _split_prefix(prefix: str) -> list[str]:
    """Split ``prefix`` into tokens. A number includes the token before it, as in ``A-12``."""
    tokens: list[str] = []
    for token in _PREFIX_TOKEN.findall(prefix):
        tokens.append(f'{tokens[-1]}_{token}' if tokens and token.isdigit() else token)
    return tokens


def _has_digit(name: str) -> bool:
    return bool(re.search(r'\d', name)) and not re.fullmatch(f'#?{name_parsing.YEAR_PATTERN}', name)


def _escape_short_number(name: str) -> str:
    """Prefix a short number with '#', so that directory ``11`` does not match ``patient11``."""
    return f'#{name}' if name.isdigit() and not name_parsing.LONG_NUMBER.fullmatch(name) else name
