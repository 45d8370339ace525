"""An index of a dataset's files by kind, which tracks the files that readers have consumed."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from mmpolyp.data.io.directories import find_files
from mmpolyp.data.io.images import IMAGE_SUFFIXES
from mmpolyp.data.labels.files.image_index import ImageIndex
from mmpolyp.data.labels.files.paths import (
    MASK_SUFFIX_PATTERN,
    get_basename,
    get_directory,
    get_stem,
    is_mask_directory,
    strip_role_words,
    strip_split_words,
)
from mmpolyp.data.video.reader import is_video_file
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import get_relative_path

MAX_LABEL_FILE_BYTES = 2**31
IMPORT_SUMMARY_FILE = 'import.txt'  # also identifies a directory as the output of an import
_SPLIT_FILES = ('train.json', 'val.json', 'test.json')
# Directories that repeat the images or their labels in another form.
_IGNORED_DIRECTORY_PATTERN = re.compile(
    r'(?:^|/)(?:bbox_image[^/]*|imagesAll_positive'  # PolypGen
    r'|Segmentation(?:Object\w*|Class(?:Npy|Visualization))'  # CVAT and LabelMe
    r'|void'  # PICCOLO
    r'|runs/(?:detect|segment|obb|pose)'  # predictions and plots of Ultralytics
    r'|\w+Dataset/(?:\w*seen/)?(?:Edge|Scribble|Polygon|Classification|Detection))$',  # SUN-SEG
    re.I,
)
# PolypGen has text files in these directories, but its correct boxes are in bbox_seq*.
_POLYPGEN_MASK_DIRECTORY_PATTERN = re.compile(r'masks_seq\d+$', re.I)
_CONTOUR_STEM_PATTERN = re.compile(r'cp(\d+)')  # CVC-ColonDB: image N, mask pN, contour cpN
# Files that describe the dataset, and contain no labels.
_METADATA_FILE_PATTERN = re.compile(
    r'(?:^|/)(?:(?:readme|licen[cs]e)[^/]*|_?class(?:es|_list|_names)\.txt|label(?:map|_colors)\.txt'
    r'|(?:autosplit_)?(?:train(?:val)?|val(?:id(?:ation)?)?|test|default)\.txt|imagesets/.*'
    r'|notes\.json|video_info\.csv|thumbs\.db|desktop\.ini)$'
    r'|\.(?:md|pdf|cache|data|names|labels|ya?ml)$',
    re.I,
)


class FileTree:
    """A lazy index of the files under ``root``. All file arguments are relative to ``root``.

    Args:
        excluded_directory: A directory whose files are not indexed.
        extracted_archives: The directory that each archive was extracted to. Such an archive is
            indexed as a directory with the archive's name.
        dataset_yaml: The only YAML file to index. It may be outside ``root``.

    Attributes:
        consumed_files: The label files that have been processed. Readers add to it.
    """

    def __init__(
        self,
        root: str,
        excluded_directory: Path | None = None,
        extracted_archives: dict[str, str] | None = None,
        dataset_yaml: str | None = None,
    ) -> None:
        self.dataset_yaml = dataset_yaml
        self.root = root
        self.excluded_directory = excluded_directory
        self.extracted_archives = extracted_archives or {}
        self.consumed_files = set(self.extracted_archives)

    @classmethod
    def from_label_file(
        cls, path: Path, excluded_directory: Path | None = None
    ) -> tuple['FileTree', str]:
        """Return the tree of the dataset that one file labels, and that file's path within it."""
        # In COCO's own layout, the image directories are siblings of "annotations".
        directory = path.parent.resolve()
        root = directory.parent if directory.name.lower() == 'annotations' else directory
        file = (directory / path.name).relative_to(root).as_posix()
        return cls(root.as_posix(), excluded_directory), file

    def _list_files(self) -> list[str]:
        files = list(find_files(self.root, None))
        if IMPORT_SUMMARY_FILE in files and any(file in files for file in _SPLIT_FILES):
            return [file for file in files if file in _SPLIT_FILES]  # root is an import's output
        # The output of this import or of a previous one is not part of the dataset.
        excluded = [
            file[: -len(IMPORT_SUMMARY_FILE)]
            for file in files
            if file.endswith(f'/{IMPORT_SUMMARY_FILE}')
        ]
        if self.excluded_directory:
            excluded.append(get_relative_path(self.excluded_directory, self.root) + '/')
        excluded_prefixes = tuple(excluded)
        files = [file for file in files if not file.startswith(excluded_prefixes)]
        for archive, directory in self.extracted_archives.items():
            files += [f'{archive}/{file}' for file in find_files(directory, None)]
        return files

    @cached_property
    def _files_by_kind(self) -> dict[str, list[str]]:
        by_directory, by_kind = defaultdict(list), defaultdict(list)
        for file in self._list_files():
            by_directory[get_directory(file)].append(file)
        for directory, files in by_directory.items():
            if not any(map(_IGNORED_DIRECTORY_PATTERN.search, _list_ancestors(directory))):
                for file, kind in _classify_files(directory, files).items():
                    by_kind[kind].append(file)
        if self.dataset_yaml:
            by_kind['.yaml'], by_kind['.yml'] = [self.dataset_yaml], []
        if not by_kind['image']:  # they are next to their labels, in "annotations" for example
            for file in by_kind.pop('mask', []):
                is_mask = MASK_SUFFIX_PATTERN.search(get_stem(file))
                by_kind['mask' if is_mask else 'image'].append(file)
        return by_kind

    def get_files(self, kind: str) -> list[str]:
        """Return the files of one kind: 'image', 'mask', 'video', or a suffix such as '.txt'."""
        return self._files_by_kind.get(kind, [])

    def find_by_basename(self, *basenames: str) -> list[str]:
        """Return the files with one of the lower-case ``basenames``, which must share a suffix."""
        files = self.get_files(os.path.splitext(basenames[0])[1])
        return [file for file in files if get_basename(file).lower() in basenames]

    def get_unread_files(self) -> list[str]:
        """Return the files that may contain labels, and that no reader has consumed."""
        kinds = sorted(self._files_by_kind.keys() - {'image', 'mask'})
        files = (file for kind in kinds for file in self.get_files(kind))
        return [f for f in files if f not in self.consumed_files and not is_metadata_file(f)]

    @cached_property
    def image_index(self) -> ImageIndex:
        """The index for matching labels to images."""
        return ImageIndex(self.get_files('image'))

    @cached_property
    def _image_directories(self) -> set[str]:
        directories = set(map(get_directory, self.get_files('image')))
        return {ancestor for directory in directories for ancestor in _list_ancestors(directory)}

    def get_export_prefix(self, file: str) -> str:
        """Return the path prefix of the export that a file such as ``data.yaml`` applies to.

        That is the nearest ancestor that contains images, and whose name is more than a role or a
        split such as ``labels`` or ``train``. The prefix of the root is ''.
        """
        for directory in _list_ancestors(get_directory(file)):
            if directory not in self._image_directories:
                continue
            if strip_split_words(strip_role_words(get_basename(directory))):
                return f'{directory}/'
        return ''

    def select_applicable(self, files: Iterable[str], directory: str) -> list[str]:
        """Return the nearest of ``files``, such as class lists, that apply to ``directory``."""
        ranks = {
            file: (len(prefix), len(os.path.commonprefix([file.split('/'), directory.split('/')])))
            for file in files
            if f'{directory}/'.startswith(prefix := self.get_export_prefix(file))
        }
        return [file for file, rank in ranks.items() if rank == max(ranks.values())]

    def get_path(self, file: str) -> str:
        """Return the path of ``file`` on disk."""
        for archive, directory in self.extracted_archives.items():
            if file.startswith(f'{archive}/'):
                return directory + file[len(archive) :]
        return os.path.join(self.root, file)

    def read_bytes(self, file: str) -> bytes:
        """Read a label file of at most ``MAX_LABEL_FILE_BYTES``."""
        with open(self.get_path(file), 'rb', buffering=0) as stream:
            if os.fstat(stream.fileno()).st_size > MAX_LABEL_FILE_BYTES:
                raise MMPolypError(f'{stream.name}: the label file exceeds the limit of 2 GB')
            return stream.read()

    def read_lines(self, file: str) -> list[tuple[int, str]]:
        """Read a UTF-8 file as ``(line number, stripped line)``, without blank lines and rows."""
        try:
            text = self.read_bytes(file).decode('utf-8-sig')
        except UnicodeDecodeError:
            text = '\0'
        if '\0' in text:
            raise MMPolypError(f'{self.get_path(file)}: not UTF-8 text; save it as UTF-8')
        lines = enumerate(text.splitlines(), 1)
        return [(number, line.strip()) for number, line in lines if line.strip(' \t\xa0,;"\x1a')]


def is_metadata_file(file: str) -> bool:
    """Return whether ``file`` describes the dataset, as a README or a class list does."""
    return bool(_METADATA_FILE_PATTERN.search(file))


def _list_ancestors(directory: str) -> list[str]:
    """Return ``directory`` and its ancestors: ``['a/b', 'a']`` for ``'a/b'``."""
    components = directory.split('/')
    return ['/'.join(components[:end]) for end in range(len(components), 0, -1)]


def _classify_files(directory: str, files: list[str]) -> dict[str, str]:
    """Return the kind of each file in ``directory``, omitting those that are not data."""
    kinds, images_by_stem = {}, {}
    should_ignore_text = _POLYPGEN_MASK_DIRECTORY_PATTERN.search(directory)
    for file in files:
        stem, dot, extension = get_basename(file).rpartition('.')
        suffix = dot + extension.lower() if dot else ''
        if suffix in IMAGE_SUFFIXES:
            images_by_stem[stem] = file
            is_mask = is_mask_directory(directory) or MASK_SUFFIX_PATTERN.search(stem)
            kinds[file] = 'mask' if is_mask else 'image'
        elif suffix != '.txt':
            kinds[file] = 'video' if is_video_file(file) else suffix
        elif not should_ignore_text:
            kinds[file] = suffix
    for contour in filter(None, map(_CONTOUR_STEM_PATTERN.fullmatch, images_by_stem)):
        if mask := images_by_stem.get(f'p{contour[1]}'):
            kinds[mask] = 'mask'
            del kinds[images_by_stem[contour[0]]]
    return kinds
