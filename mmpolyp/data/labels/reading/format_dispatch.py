"""Detecting the annotation format of each file in a dataset, and calling the format's reader."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice

from mmpolyp.data.labels.files.file_tree import FileTree, is_metadata_file
from mmpolyp.data.labels.files.image_index import LabelMatch
from mmpolyp.data.labels.files.paths import get_basename, get_directory, infer_split
from mmpolyp.data.labels.formats import (
    coco,
    corners,
    cvat,
    kvasir,
    label_studio,
    labelme,
    sun,
    text,
    voc,
    yolo,
)
from mmpolyp.data.labels.formats.class_lists import ClassListFinder
from mmpolyp.data.labels.records import MISSING_IMAGE, LabelSet, Sample
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.progress import track_progress

# The display name for each value of --format, in order of precedence among labels that agree.
# The names go into `LabelSet.layout`, and so into the label hash. cli/import_.py repeats the keys.
FORMAT_NAMES = {
    'kvasir': 'Kvasir-SEG boxes',
    'coco': 'COCO',
    'cvat': 'CVAT XML',
    'labelstudio': 'Label Studio',
    'labelme': 'LabelMe',
    'sun': 'SUN text',
    'voc': 'Pascal VOC',
    'yolo': 'YOLO',
    'corners': 'corners in text files',
    'masks': 'masks',
}
# The formats in which one JSON or XML file labels many images.
MULTI_IMAGE_READERS: dict[str, Callable[[FileTree, str, LabelSet], list[Sample]]] = {
    'kvasir': kvasir.read_kvasir,
    'coco': coco.read_coco,
    'cvat': cvat.read_cvat,
    'labelstudio': label_studio.read_label_studio,
}
# A directory's text format is the majority vote of this many files with a box.
_VOTE_COUNT = 3
_FILES_PER_PASS = 40  # they are sought in strided passes over the directory


def detect_format(tree: FileTree, file: str) -> str | None:
    """Return the format of a JSON or XML file by its name or its keywords, or None."""
    if get_basename(file).lower() in kvasir.BASENAMES:
        return 'kvasir'
    data = tree.read_bytes(file)
    data = data.replace(b'\0', b'') if b'\0' in data[:8] else data  # UTF-16
    if file.lower().endswith('.xml'):
        root_tag = re.search(rb'<(?:\w+:)?annotation(s?)[\s>/]', data, re.I)
        return None if not root_tag else 'cvat' if root_tag[1] else 'voc'
    if data.lstrip(b'\xef\xbb\xbf\xff\xfe \t\r\n').startswith(b'['):
        is_export = b'"original_width"' in data or (b'"data"' in data and b'"result"' in data)
        return 'labelstudio' if is_export else None
    if b'"images"' in data and b'"file_name"' in data:
        return 'coco'
    return 'labelme' if b'"shapes"' in data and b'"imagePath"' in data else None


class FormatDispatcher:
    """Reads the files of ``tree`` by format, and adds classes and diagnostics to ``label_set``.

    Attributes:
        orphan_files: The label files so far whose names match no image.
    """

    def __init__(self, tree: FileTree, label_set: LabelSet) -> None:
        self.tree = tree
        self.label_set = label_set
        self.orphan_files: list[str] = []

    def read_format(self, label_format: str) -> list[Sample]:
        """Read all samples in ``label_format``, a key of ``FORMAT_NAMES`` other than 'masks'."""
        if label_format in MULTI_IMAGE_READERS:
            return self._read_multi_image_files(label_format)
        readers = {
            'labelme': self._read_labelme,
            'sun': self._read_sun,
            'voc': self._read_voc,
            'yolo': self._read_yolo,
            'corners': self._read_corners,
        }
        return readers[label_format]()

    def consume_matches(self, matches: Iterable[LabelMatch]) -> list[tuple[str, str]]:
        """Return one ``(image, label file)`` for each image, and record the orphan files.

        Raises:
            MMPolypError: If two label files with different content match one image.
        """
        tree, files_by_image = self.tree, dict[str, str]()
        for file, images in matches:
            tree.consumed_files.add(file)
            for image in images:
                first_file = files_by_image.setdefault(image, file)
                if first_file != file and tree.read_bytes(first_file) != tree.read_bytes(file):
                    raise MMPolypError(
                        f'{tree.get_path(image)} has two label files, {first_file} and {file}; '
                        'remove one of them'
                    )
            if not images:
                self.orphan_files.append(file)
                self.label_set.diagnostics.append(MISSING_IMAGE.with_path(file))
        return list(files_by_image.items())

    @cached_property
    def _xml_matches(self) -> list[LabelMatch]:
        return list(self.tree.image_index.match_labels(self.tree.get_files('.xml')))

    @cached_property
    def _formats_by_file(self) -> dict[str, str | None]:
        """The format of each JSON file, and of each XML file whose name matches no image."""
        tree = self.tree
        xml_files = [file for file, images in self._xml_matches if not images]
        json_files = [f for f in tree.get_files('.json') if f not in tree.extracted_archives]
        return {file: detect_format(tree, file) for file in json_files + xml_files}

    def _get_files_in_format(self, label_format: str) -> list[str]:
        return [file for file, name in self._formats_by_file.items() if name == label_format]

    def _read_multi_image_files(self, label_format: str) -> list[Sample]:
        samples = []
        for file in self._get_files_in_format(label_format):
            self.tree.consumed_files.add(file)
            for sample in MULTI_IMAGE_READERS[label_format](self.tree, file, self.label_set):
                sample.split = sample.split or infer_split(file)
                samples.append(sample)
        return samples

    def _read_labelme(self) -> list[Sample]:
        files = self._get_files_in_format('labelme')
        self.tree.consumed_files.update(files)
        matches = list(self.tree.image_index.match_labels(files))
        samples = []
        for file, images in track_progress(matches, 'Reading labels'):
            if sample := labelme.read_labelme(self.tree, file, images, self.label_set):
                samples.append(sample)
        return samples

    def _read_voc(self) -> list[Sample]:
        matches = [
            match
            for match in self._xml_matches
            if match.images or self._formats_by_file[match.label_file] == 'voc'
        ]
        pairs = track_progress(self.consume_matches(matches), 'Reading labels')
        return [Sample(image, *voc.read_voc(self.tree, file)) for image, file in pairs]

    @cached_property
    def _sun_files(self) -> set[str]:
        return set(filter(sun.is_sun_file, self.tree.get_files('.txt')))

    def _read_sun(self) -> list[Sample]:
        samples = []
        for file in sorted(self._sun_files):
            self.tree.consumed_files.add(file)
            samples += sun.read_sun(self.tree, file, self.label_set)
        return samples

    @cached_property
    def _text_matches_by_format(self) -> dict[str | None, list[LabelMatch]]:
        """The per-image text files, grouped by the format of their directory."""
        tree, matches_by_directory = self.tree, defaultdict(list)
        files = [file for file in tree.get_files('.txt') if file not in self._sun_files]
        for match in tree.image_index.match_labels(files):
            file, images = match
            if images or (not is_metadata_file(file) and text.is_text_label(tree, file)):
                matches_by_directory[get_directory(file)].append(match)
        formats = {
            directory: self._detect_directory_format(matches)
            for directory, matches in matches_by_directory.items()
        }
        # A directory without a box has the majority format. If no directory has a box and other
        # labels exist, the files may be captions.
        majority = Counter(filter(None, formats.values())).most_common(1)
        default_format = majority[0][0] if majority else None if tree.consumed_files else 'corners'
        matches_by_format: dict[str | None, list[LabelMatch]] = defaultdict(list)
        for directory, matches in matches_by_directory.items():
            matches_by_format[formats[directory] or default_format] += matches
        return matches_by_format

    def _detect_directory_format(self, matches: list[LabelMatch]) -> str | None:
        stride = len(matches) // _FILES_PER_PASS + 1
        files = (match.label_file for start in range(stride) for match in matches[start::stride])
        formats = filter(None, (text.detect_text_format(self.tree, file) for file in files))
        majority = Counter(islice(formats, _VOTE_COUNT)).most_common(1)
        return majority[0][0] if majority else None

    def _read_yolo(self) -> list[Sample]:
        pairs = self.consume_matches(self._text_matches_by_format['yolo'])
        return yolo.read_yolo(self.tree, pairs, self.label_set)

    def _read_corners(self) -> list[Sample]:
        pairs = self.consume_matches(self._text_matches_by_format['corners'])
        class_lists = ClassListFinder(self.tree)
        for directory in dict.fromkeys(get_directory(file) for _, file in pairs):
            if class_list := class_lists.find(directory):
                self.label_set.classes += class_list.names.values()
        return [
            Sample(image, corners.read_corners(self.tree, file))
            for image, file in track_progress(pairs, 'Reading labels')
        ]
