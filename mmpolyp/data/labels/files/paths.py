"""Path conventions of datasets: what a path implies about a file's role, split and image.

All paths are relative to the dataset's root, and use forward slashes.
"""

import re
import unicodedata
from functools import lru_cache

_IMAGE_WORDS = r'(?:jpeg|original)?images?|imgs?|frames?|originals?'
_MASK_WORDS = r'masks?|ground.?truths?|gts?|segmentation(?:class|s)?|annot(?:ations?)?|labels?'
_WORD_START = r'(?:(?<![a-z])|(?=annot$))'  # CamVid's masks are in "trainannot"
_ROLE_PATTERN = re.compile(
    rf'(?:({_IMAGE_WORDS})|{_WORD_START}({_MASK_WORDS}|bbox(?:es)?|xmls?|txts?))(?![a-z])'
)
MASK_SUFFIX_PATTERN = re.compile(r'[-_](?:mask(?:[-_]?[1-9])?|gt|seg|segmentation)$', re.I)
# What a label's stem adds to its image's stem. PICCOLO appends "_Corrected", and CVC-ColonDB
# prepends "p".
_LABEL_SUFFIX_PATTERN = re.compile(
    r'[-_](?:mask|gt|seg|segmentation|polyp|corrected)$|\.(?:jpe?g|png)$'
)
_LABEL_PREFIX_PATTERN = re.compile(r'^(?:mask[-_]|p(?=\d+$))')
_SPLIT_PATTERN = re.compile(
    r'(?:(?P<train>train(?:ing)?(?:.?val(?:id)?)?)'
    r'|(?<![a-z])(?:(?P<val>val(?:id|idation)?|eval(?:uation)?)'
    r'|(?P<test>test(?:ing)?|h[eo]ld[-_ ]?out)))'
    r'(?:data)?(?:set|images?)?(?![a-z])(?:20\d\d)?'
)


def normalise_name(name: str) -> str:
    """Apply Unicode NFC normalisation and case folding, for comparing names."""
    return unicodedata.normalize('NFC', name).casefold()


def get_directory(path: str) -> str:
    """Return the directory of ``path``, or '' for a file in the root."""
    return path.rpartition('/')[0]


def get_basename(path: str) -> str:
    """Return the last component of ``path``."""
    return path.rpartition('/')[2]


def get_stem(path: str) -> str:
    """Return the last component of ``path`` without its extension."""
    basename = path.rpartition('/')[2]
    return basename.rpartition('.')[0] or basename


def strip_label_affix(label_stem: str) -> str:
    """Remove a suffix such as ``_mask`` from a lower-case stem, or else a prefix."""
    stem = _LABEL_SUFFIX_PATTERN.sub('', label_stem)
    return _LABEL_PREFIX_PATTERN.sub('', stem) if stem == label_stem else stem


@lru_cache(maxsize=4096)
def strip_role_words(directory: str) -> str:
    """Remove words such as "images" and "labels", so that parallel directories compare equal."""
    components = normalise_name(directory).split('/')
    stripped = (_ROLE_PATTERN.sub('', component).strip('-_ ') for component in components)
    return '/'.join(filter(None, stripped))


@lru_cache(maxsize=4096)
def strip_split_words(directory: str) -> str:
    """Remove words such as "train" and "test" from a lower-case path."""
    components = directory.split('/')
    stripped = (_SPLIT_PATTERN.sub('', component).strip('-_ ') for component in components)
    return '/'.join(filter(None, stripped))


@lru_cache(maxsize=4096)
def infer_split(path: str) -> str | None:
    """Return 'train', 'val' or 'test' from the deepest component that names one split, or None."""
    for component in reversed(normalise_name(path).split('/')):
        splits = {match.lastgroup for match in _SPLIT_PATTERN.finditer(component)}
        if len(splits) == 1:
            return splits.pop()
    return None


@lru_cache(maxsize=4096)
def is_mask_directory(directory: str) -> bool:
    """Return whether the deepest component with a role word marks the images as masks."""
    for component in reversed(normalise_name(directory).split('/')):
        if roles := _ROLE_PATTERN.findall(component):
            return any(re.fullmatch(_MASK_WORDS, label_word) for _, label_word in roles)
    return False
