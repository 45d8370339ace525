"""File name parsing: stems, frame numbers, and normalised patient and video identifiers.

All paths in this module have forward slashes.
"""

import os
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from pathlib import PurePosixPath

from mmpolyp.data.video.reader import VIDEO_SUFFIXES, is_video_file
from mmpolyp.utils.errors import MMPolypError

Identifier = tuple[str, ...]  # the normalised word and number tokens of a name

NO_NAME_INFERENCE = (
    'none'  # as a pattern, it disables the inference of patients and videos from names
)
PATIENT_WORDS = ('patientid', 'patient', 'subject', 'case', 'pid', 'mrn')
PATIENT_ABBREVIATIONS = ('pat', 'pt', 'p')  # these may also stand for part or polyp
VIDEO_WORDS = ('video', 'vid', 'clip', 'sequence', 'seq', 'recording', 'rec', 'procedure', 'exam')
YEAR_PATTERN = r'(?:19|20)\d\d'
# A name component that many patients share: a file type, light mode, lesion type or body site.
GENERIC_NAME = re.compile(
    r'(?:frames?|images?|imgs?|dsc|pic|photo|screenshot|wli?|nbi)?'
    r'|(?:batch|part|set|fold|export|class|type|grade|nice|paris)[-_ ]?\d*'
    r'|polyps?|adenomas?|hyperplastic|serrated|cancer|ulcers?|normal|negatives?|positives?'
    r'|colon|ca?ecum|ascending|transverse|descending|sigmoid|rectum|stomach|o?esophagus',
    re.I,
)
# A word that describes a collection of images, and so is no part of a patient's name.
_DESCRIPTIVE_WORD = re.compile(
    r'(?:data(?:set)?|round|task|job|project|source|annotator|reader|rater|cent(?:re|er)|hospital|clinic|site'
    r'|old|new|extra|more|other|misc|public|raw|final|aug(?:mented)?|copy|sample|still|capture'
    r'|left|right|upper|lower|small|large|easy|hard|pos|neg|non?|clean|healthy|background|lesion'
    r'|flat|sessile|pedunculated|benign|malignant|(?:non)?neoplastic|tumou?r|bleeding|abnormal'
    r'|antrum|fundus|corpus|body|cardia|pylorus|duodenum|ileum|rectal|proximal|distal|gastric'
    r'|hepatic|splenic|flexure|appendix|anus|retroflexion|zline|angulus|incisura|bulb|papilla'
    r'|pre|post|before|after|orig(?:inal)?|flip(?:ped)?|rot(?:ated)?|crop(?:ped)?|resized|zoom'
    r'|blue|white|bli|lci|olympus|fuji(?:non|film)?|pentax|kvasir|cvc|etis|train|val(?:id)?|test)s?'
)
_DATE_PATTERN = rf'{YEAR_PATTERN}[01]\d[0-3]\d'
_TIME_PATTERN = r'[0-2]\d[0-5]\d[0-5]\d(?:\d\d+)?(?!\d)'  # possibly with a fraction of a second
# For example a medical record number; not a padded counter, a date, a time or part of a UUID.
LONG_NUMBER = re.compile(
    rf'(?<![^-_ /#])(?!(?<={_DATE_PATTERN}[-_ ]){_TIME_PATTERN})(?<!frame[-_ ])'
    rf'(?<!-[0-9a-f]{{4}}-)(?!00|{_DATE_PATTERN}(?!\d))'
    r'\d{5,}(?![^-_ /])(?!-[0-9a-f]{4}-[0-9a-f]{4}-)',
    re.I,
)

_VIDEO_SUFFIX_PATTERN = '|'.join(
    suffix[1:] for suffix in sorted(VIDEO_SUFFIXES) if not suffix[1:].isdigit()
)
_FRAME_NUMBER = re.compile(
    rf'(?:(?<![a-z])frame[-_ ]*|[._](?:{_VIDEO_SUFFIX_PATTERN})[-_ ]+)\d+$', re.I
)
_LAST_PART = re.compile(r'[-_ .(]+(?:(?:frame|image|img|f)[-_ ]*(?=\d))?[^-_ .(]*$', re.I)
# A stem without a separator, such as smith0001, 001a, A12b or P07F3.
_UNSEPARATED_STEM = re.compile(r'([a-z]+)\d+|(\d+(?=[a-z]$)|[a-z]{1,3}\d+)[a-z]\d*', re.I)
_ROBOFLOW_SUFFIX = re.compile(r'(?:_(?:jpe?g|png|bmp|tiff?|webp))*\.rf\.[0-9a-z]+$', re.I)
_LABEL_STUDIO_PREFIX = re.compile(r'^(?=\d*[a-f])[0-9a-f]{8}-(?![0-9a-f]{4}-)')
# A UUID, possibly without its last group, or a hash. Its parts, such as c5, identify nothing.
_RANDOM_ID = re.compile(
    r'(?<![a-z0-9])([0-9a-f]{8}(?:-[0-9a-f]{4}){3}(?:-[0-9a-f]{12})?|[0-9a-f]{24,})(?![a-z0-9])',
    re.I,
)


def compile_pattern(field: str, pattern: str) -> re.Pattern[str]:
    """Compile the user's regular expression for ``field``. Raise MMPolypError if it is invalid."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise MMPolypError(
            f'the {field} pattern {pattern} is not a valid regular expression: {error}'
        ) from None


def match_pattern(pattern: re.Pattern[str], path: str) -> str | None:
    """Search the file name and then ``path``. Return the first group, the whole match, or None.

    ``^`` matches at the start of the file name and of each directory name.
    """
    parts = path.split('/')
    subpaths = ['/'.join(parts[start:]) for start in range(len(parts))]
    for text in (_LABEL_STUDIO_PREFIX.sub('', parts[-1]), parts[-1], *subpaths):
        if match := pattern.search(text):
            return match[1 if pattern.groups else 0] or None
    return None


def strip_common_directories(paths: Sequence[str]) -> list[str]:
    """Strip the common parent directories of ``paths``, except for the innermost one."""
    paths = [path.replace('\\', '/') for path in paths]
    directories = {path.rpartition('/')[0] for path in paths}
    common_parts = os.path.commonprefix([directory.split('/') for directory in directories])
    start = sum(len(part) + 1 for part in common_parts[:-1])
    return [path[start:] for path in paths]


def get_original_stem(path: str) -> str:
    """Return a file's stem without the hashes that Roboflow and Label Studio add to it."""
    name = path.rpartition('/')[2]
    return _LABEL_STUDIO_PREFIX.sub('', _ROBOFLOW_SUFFIX.sub('', name.rpartition('.')[0] or name))


def get_original_stems(paths: Sequence[str]) -> list[str]:
    """Return the original stem of each path of a dataset.

    If most names have a Label Studio prefix, a prefix of eight digits is taken for one too.
    """
    stems = [get_original_stem(path) for path in paths]
    has_prefix = [bool(_LABEL_STUDIO_PREFIX.match(path.rpartition('/')[2])) for path in paths]
    if sum(has_prefix) <= len(paths) / 2:
        return stems
    return [
        stem if is_stripped else re.sub(r'^\d{8}-', '', stem)
        for stem, is_stripped in zip(stems, has_prefix, strict=True)
    ]


def get_augmentation_source(path: str) -> str | None:
    """Return the stem of the image that Roboflow augmented into ``path``; None for other files."""
    return get_original_stem(path) if '.rf.' in path else None


def strip_frame_number(stem: str) -> str:
    """Strip the last part of ``stem``, usually a frame number. Return '' if the rest is generic."""
    stem = stem.rstrip('-_ ')
    if match := _LAST_PART.search(stem):
        prefix = stem[: match.start()]
    else:
        match = _UNSEPARATED_STEM.fullmatch(stem)
        prefix = (match[1] or match[2]) if match else ''
    return '' if GENERIC_NAME.fullmatch(prefix) else prefix


def is_frame_name(stem: str) -> bool:
    """Return whether ``stem`` denotes a video frame, as ``frame_000012`` and ``a_mp4-12`` do."""
    return bool(_FRAME_NUMBER.search(stem))


@lru_cache(maxsize=4096)
def _tokenise(
    text: str, patient_words: tuple[str, ...] = PATIENT_WORDS + PATIENT_ABBREVIATIONS
) -> Identifier:
    """Split ``text`` into case-folded words and numbers. Map ``patient_words`` to 'patient'."""
    tokens: list[str] = []
    for token in re.findall(r'\d+|[^\W\d_]+', unicodedata.normalize('NFC', text).casefold()):
        if token.isdigit() and not (tokens and tokens[-1].isdigit()):
            token = token.lstrip('0') or '0'
        tokens.append('patient' if token in patient_words else token)
    return tuple(tokens)


def parse_patient_identifier(patient: object) -> Identifier:
    """Normalise a patient id, so that ``P07``, ``patient_7`` and ``7`` are equal."""
    text = str(patient).strip()
    return _tokenise(f'patient {text}' if text.isdigit() else text) or (text,)


def is_descriptive_name(name: str) -> bool:
    """Return whether a word of ``name`` describes lesions, equipment or a batch of work."""
    words = _tokenise(name)
    return bool(re.fullmatch(YEAR_PATTERN, name)) or any(
        GENERIC_NAME.fullmatch(word) or _DESCRIPTIVE_WORD.fullmatch(word) for word in words
    )


def parse_video_identifier(name: str) -> Identifier:
    """Normalise a recording's name, without directory and suffix. Return () if it is generic."""
    path = PurePosixPath(name)
    stem = path.stem if is_video_file(path) else path.name
    if LONG_NUMBER.fullmatch(stem):
        return parse_patient_identifier(stem)
    is_unnamed = stem.isdigit() or '#' in stem or stem.casefold() in VIDEO_WORDS
    return () if is_unnamed or GENERIC_NAME.fullmatch(stem) else _tokenise(stem)


def find_candidate_identifiers(text: str) -> set[Identifier]:
    """Return the candidate identifiers (token n-grams) in a path that has no frame number."""
    units: list[Identifier] = []
    for index, part in enumerate(_RANDOM_ID.split(text)):  # its matches have odd indices
        tokens = _tokenise(part, PATIENT_WORDS)
        units += [tokens] if index % 2 else [(token,) for token in tokens]
    ngrams = {sum(units[start:end], ()) for end in range(len(units) + 1) for start in range(end)}
    # A short number counts only at the start of a name, or as a token of three or four digits.
    numbers = re.findall(r'(?:^|/)(\d+)(?=(?:-\d{1,3}|[a-zA-Z])?(?:$|[/_ ])|-[^\W\d])', text)
    numbers += re.findall(r'(?<=[_ ])\d{3,4}(?=$|[/_ ])', text)
    phrases = {ngram for ngram in ngrams if len(ngram) > 1 or not ngram[0].isdigit()}
    return phrases | find_long_number_ids(text) | {_tokenise(number) for number in numbers}


def find_long_number_ids(text: str) -> set[Identifier]:
    """Return a patient identifier for each long number in a path."""
    return {parse_patient_identifier(number) for number in LONG_NUMBER.findall(text)}
