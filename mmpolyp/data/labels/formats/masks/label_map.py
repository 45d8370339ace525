"""Label maps: the class of each mask colour or index, as declared or as inferred from the masks."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.files.paths import get_basename
from mmpolyp.data.labels.formats.class_lists import ClassList
from mmpolyp.data.labels.formats.masks.decoding import (
    VOC_VOID,
    WHITE,
    MaskColour,
    compute_colour_distance,
)
from mmpolyp.data.labels.records import DEFAULT_CLASS
from mmpolyp.utils.errors import MMPolypError

# The maximum distance between a region's colour and its class's colour.
LOSSLESS_TOLERANCE, LOSSY_TOLERANCE = 8, 80
_RGB = r'(?P<r>\d{1,3})[, ] *(?P<g>\d{1,3})[, ] *(?P<b>\d{1,3})'
# The line format of each palette file. An omitted colour defaults to Pascal VOC's.
_PALETTE_LINE_PATTERNS = {
    'labelmap.txt': re.compile(rf'(?P<name>.+?): *(?:{_RGB}|(?=::))(:.*)?'),
    'label_colors.txt': re.compile(rf'{_RGB}\s+(?P<name>.+)'),
}
PALETTE_BASENAMES = tuple(_PALETTE_LINE_PATTERNS)
_BACKGROUND_CLASS_PATTERN = re.compile(r'_*(?:background|bg)_*', re.I)
_IGNORE_CLASS_PATTERN = re.compile(r'_*(?:ignored?|void|unlabell?ed)_*', re.I)
_MAX_INDEX = 63  # a grey value up to this is a class index or an instance index
_MAX_CLASS_COUNT = 8  # more colours than this distinguish instances, not classes
_COLOUR_NAMES: dict[MaskColour, str] = {
    (0, 0, 1): 'red',
    (0, 1, 0): 'green',
    (1, 0, 0): 'blue',
    (0, 1, 1): 'yellow',
    (1, 0, 1): 'magenta',
    (1, 1, 0): 'cyan',
    (1, 1, 1): 'white',
}


@dataclass(frozen=True, eq=False)
class LabelMap:
    """The class names that ``file`` declares for mask colours and indices. It may be empty."""

    file: str = ''
    names_by_colour: dict[MaskColour, str] = field(default_factory=dict)
    names_by_index: dict[int, str] = field(default_factory=dict)

    @classmethod
    def from_palette_file(cls, tree: FileTree, file: str) -> 'LabelMap':
        """Read CVAT's ``labelmap.txt`` or CamVid's ``label_colors.txt``, indexed in line order."""
        names: dict[MaskColour, str] = {}
        pattern = _PALETTE_LINE_PATTERNS[get_basename(file).lower()]
        for line_number, line in tree.read_lines(file):
            if line[0] == '#':
                continue
            location = f'{tree.get_path(file)}, line {line_number}'
            if not (match := pattern.fullmatch(line)):
                raise MMPolypError(f'{location}: expected a class name and its colour as R,G,B')
            name = match['name'].strip('"')
            if match['r']:
                colour = tuple(map(int, match.group('b', 'g', 'r')))
            else:
                colour = _get_voc_colour(len(names))
            if names.setdefault(colour, name) != name:
                raise MMPolypError(f'{location}: a previous class has the same colour')
        return cls(file, names, _assign_indices(list(names.values())))

    @classmethod
    def from_class_list(cls, class_list: ClassList) -> 'LabelMap':
        """Index the classes from 1, or from 0 if the list starts with the background."""
        names = class_list.names
        if not class_list.has_explicit_indices or 0 in names:
            names = _assign_indices(list(names.values()))
        return cls(class_list.file, names_by_index=names)

    @property
    def background(self) -> MaskColour | None:
        """The declared background colour."""
        for colour, name in self.names_by_colour.items():
            if _BACKGROUND_CLASS_PATTERN.fullmatch(name):
                return colour
        return None

    @property
    def classes(self) -> list[str]:
        """The names of the lesion classes."""
        return [name for name in self.names_by_index.values() if is_lesion_class(name)]

    def get_class_name(self, colour: MaskColour, tolerance: int) -> str | None:
        """Return the class of the nearest declared colour within ``tolerance``, or of an index."""
        nearest = min(
            self.names_by_colour,
            key=lambda declared: compute_colour_distance(declared, colour),
            default=None,
        )
        distance = compute_colour_distance(nearest, colour) if nearest else 256
        if is_index_colour(colour) and distance:
            return self.names_by_index.get(colour[0])
        return self.names_by_colour[nearest] if nearest and distance <= tolerance else None


# BKAI-IGH NeoPolyp, whose masks are in "train_gt".
BKAI_LABEL_MAP = LabelMap(
    'BKAI NeoPolyp',
    {(0, 0, 255): 'neoplastic', (0, 255, 0): 'non-neoplastic', (0, 255, 255): 'undefined'},
)


def _get_voc_colour(index: int) -> MaskColour:
    """Return Pascal VOC's palette colour, which interleaves the bits of ``index`` over R, G, B."""
    channels = (range(channel, 8, 3) for channel in (2, 1, 0))
    return tuple(sum((index >> bit & 1) << (7 - bit // 3) for bit in bits) for bits in channels)


def _assign_indices(names: list[str]) -> dict[int, str]:
    """Number the classes after the background from 1, or all of them if none is the background."""
    start = next(
        (index for index, name in enumerate(names) if _BACKGROUND_CLASS_PATTERN.fullmatch(name)), -1
    )
    if start > 0 and all(map(is_lesion_class, names[:start])):
        # The background has index 0 even if it is listed after lesion classes.
        names, start = names[:start] + names[start + 1 :], -1
    return {index - start: name for index, name in enumerate(names) if index > start}


def is_lesion_class(name: str) -> bool:
    """Return whether a class is neither the background nor an ignore class."""
    return not (_BACKGROUND_CLASS_PATTERN.fullmatch(name) or _IGNORE_CLASS_PATTERN.fullmatch(name))


def is_index_colour(colour: MaskColour) -> bool:
    """Return whether ``colour`` is a small grey value, as in a mask of 0, 1 and 2."""
    return len(set(colour)) == 1 and 0 < colour[0] <= _MAX_INDEX


def format_colour(colour: MaskColour) -> str:
    """Format a colour as ``R,G,B``, like a palette file, or a grey level as ``value N``."""
    return f'value {colour[0]}' if len(set(colour)) == 1 else '{2},{1},{0}'.format(*colour)


def find_ignore_colours(
    colours_by_mask: Sequence[Collection[MaskColour]], label_map: LabelMap
) -> set[MaskColour]:
    """Return the undeclared colours that mean "ignore" by Pascal VOC's convention.

    These are ``VOC_VOID``, and 255 if it shares a mask with an index or a declared colour.
    """

    def is_declared(colour: MaskColour) -> bool:
        return bool(label_map.get_class_name(colour, LOSSLESS_TOLERANCE))

    ignored = {VOC_VOID}
    for colours in colours_by_mask:
        others = (colour for colour in colours if colour != WHITE)
        if WHITE in colours and any(is_index_colour(c) or is_declared(c) for c in others):
            ignored.add(WHITE)
    return {colour for colour in ignored if not is_declared(colour)}


def infer_class_names(colours_by_mask: Sequence[Collection[MaskColour]]) -> dict[MaskColour, str]:
    """Name each colour if the colours clearly encode classes; else map all to ``DEFAULT_CLASS``.

    Colours that encode instances have the first one in every mask. Shades of grey may encode an
    annotator's confidence.
    """
    colour_sets = [set(colours) for colours in colours_by_mask if colours]
    colours = sorted(set[MaskColour]().union(*colour_sets))
    is_grey = all(max(colour) - min(colour) < LOSSY_TOLERANCE for colour in colours)
    if (
        not 1 < len(colours) <= _MAX_CLASS_COUNT
        or set.intersection(*colour_sets)
        or (is_grey and not all(map(is_index_colour, colours)))
    ):
        return dict.fromkeys(colours, DEFAULT_CLASS)
    if is_grey:
        return {colour: f'class {colour[0]}' for colour in colours}
    names = list(map(_get_colour_name, colours))
    if len(set(names)) < len(names):
        names = [f'colour {format_colour(colour)}' for colour in colours]
    return dict(zip(colours, names, strict=True))


def _get_colour_name(colour: MaskColour) -> str:
    return _COLOUR_NAMES.get(tuple(int(2 * value > max(colour)) for value in colour), 'black')
