"""Matching labels to images, by the label file's name or by a path that it references."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from mmpolyp.data.labels.files.filename_collisions import CandidatePaths
from mmpolyp.data.labels.files.paths import (
    get_basename,
    get_directory,
    get_stem,
    infer_split,
    normalise_name,
    strip_label_affix,
    strip_role_words,
)

_UPLOAD_PREFIX_PATTERN = re.compile(r'[0-9a-f]{8}(?:-|__)')  # added by Label Studio
_LABEL_FILE_SUFFIXES = ('.json', '.xml', '.txt')


class LabelMatch(NamedTuple):
    """A label file and the images that its name matches, of which there may be none."""

    label_file: str
    images: list[str]


class ImageIndex:
    """A case-insensitive index of a dataset's images by their stems."""

    def __init__(self, images: Sequence[str]) -> None:
        self._images_by_stem = defaultdict(list)
        for image in images:
            self._images_by_stem[_normalise_stem(get_stem(image))].append(image)
        self._candidates_by_stem: dict[str, CandidatePaths] = {}

    @cached_property
    def _images_by_directory_and_stem(self) -> dict[tuple[str, str], list[str]]:
        index = defaultdict(list)
        for stem, images in self._images_by_stem.items():
            for image in images:
                index[_get_directory_key(image), stem].append(image)
        return index

    @cached_property
    def _stems_by_upload_name(self) -> dict[str, str | None]:
        """Each stem by the name that Label Studio stores it under; None where two collide."""
        stems: dict[str, str | None] = {}
        for stem in self._images_by_stem:
            upload_name = re.sub(r'[^-\w.]', '', stem.strip().replace(' ', '_'))
            stems[upload_name] = None if upload_name in stems else stem
        return stems

    def _restore_uploaded_stem(self, stem: str) -> str:
        """Return the original stem of an image that Label Studio renamed on upload."""
        if stem in self._images_by_stem or not (prefix := _UPLOAD_PREFIX_PATTERN.match(stem)):
            return stem
        return self._stems_by_upload_name.get(stem[prefix.end() :]) or stem

    def _get_image_stem(self, label_file: str) -> str:
        stem = self._restore_uploaded_stem(_normalise_stem(get_stem(label_file)))
        return stem if stem in self._images_by_stem else _normalise_stem(strip_label_affix(stem))

    def get_candidates(self, label_file: str) -> list[str]:
        """Return the images in any directory whose stem matches ``label_file``."""
        return self._images_by_stem.get(self._get_image_stem(label_file), [])

    def match_labels(self, label_files: Sequence[str]) -> Iterator[LabelMatch]:
        """Match each label file to the images with its stem in the parallel directory.

        If there are none, the match is the nearest image whose directory has no parallel
        directory of labels.
        """
        label_directories = set(map(_get_directory_key, label_files))
        unclaimed: dict[str, CandidatePaths] = {}
        for label_file in label_files:
            stem = self._get_image_stem(label_file)
            key = _get_directory_key(label_file), stem
            images = self._images_by_directory_and_stem.get(key, [])
            if len(images) > 1:
                exact_stem = get_stem(label_file)
                images = [image for image in images if get_stem(image) == exact_stem] or images
            elif not images:
                if stem not in unclaimed:
                    paths = self._images_by_stem.get(stem, [])
                    paths = [p for p in paths if _get_directory_key(p) not in label_directories]
                    unclaimed[stem] = CandidatePaths(paths)
                nearest = _select_nearest(unclaimed[stem], label_file)
                image = nearest.select_longest_match(label_file, _get_trailing_key).unique_path
                images = [image] if image and not _has_disjoint_numbers(image, label_file) else []
            yield LabelMatch(label_file, images)

    def resolve(self, reference: str, label_file: str = '') -> str | None:
        """Return the image that a path in ``label_file`` refers to, or None.

        ``reference`` may be a path on another machine. The image with the longest common path
        suffix is chosen, and among several the one nearest to ``label_file``.
        """
        reference = reference.replace('\\', '/')
        stem = _normalise_stem(get_basename(reference))  # it may have no extension
        if stem not in self._images_by_stem:
            stem = self._restore_uploaded_stem(_normalise_stem(get_stem(reference)))
        if stem not in self._candidates_by_stem:
            self._candidates_by_stem[stem] = CandidatePaths(self._images_by_stem.get(stem, []))
        images = self._candidates_by_stem[stem].select_longest_match(reference, _get_trailing_key)
        images = _select_nearest(images, label_file)
        if not images.unique_path:
            images = images.select_matching(reference, _get_basename_key) or images
        image = images.unique_path
        return None if image and _is_in_numbered_sibling(image, reference) else image


def _normalise_stem(stem: str) -> str:
    # Some of PolypGen's images end in an underscore that their labels lack.
    return normalise_name(stem).rstrip('_')


def _select_nearest(images: CandidatePaths, label_file: str) -> CandidatePaths:
    """Select the images in the directory nearest to ``label_file``, and then those in its split."""
    if len(images.paths) < 2:
        return images
    images = images.select_longest_match(label_file, _get_leading_key)
    return images.select_matching(label_file, _get_split_key) or images


def _has_disjoint_numbers(image: str, label_file: str) -> bool:
    """Return whether both directories have numbers but none in common, as two videos do."""
    image_numbers, label_numbers = (
        set(map(int, re.findall(r'\d{1,18}', _get_directory_key(path))))
        for path in (image, label_file)
    )
    return bool(image_numbers and label_numbers and not image_numbers & label_numbers)


def _is_in_numbered_sibling(image: str, reference: str) -> bool:
    """Return whether the parent directories differ only in a number, like video1 and video2."""
    actual, expected = (''.join(_get_trailing_key(path, 0)) for path in (image, reference))
    if actual == expected or re.sub(r'\d+', '0', actual) != re.sub(r'\d+', '0', expected):
        return False
    return re.findall(r'[1-9]\d*', actual) != re.findall(r'[1-9]\d*', expected)


def _get_directory_key(path: str) -> str:
    return strip_role_words(get_directory(path))


def _get_leading_key(path: str, depth: int) -> tuple[str, ...]:
    """Return the directory ``depth`` levels below the root, or an empty tuple."""
    return tuple(path.split('/')[:-1][depth : depth + 1])


def _get_trailing_key(path: str, depth: int) -> tuple[str, ...]:
    """Return the directory ``depth`` levels above the file's parent, or an empty tuple."""
    return tuple(normalise_name(path).split('/')[-2::-1][depth : depth + 1])


def _get_basename_key(path: str, depth: int) -> str:
    return normalise_name(get_basename(path))


def _get_split_key(path: str, depth: int) -> str | None:
    """Infer the split. A label file's basename may name it, but an image's does not."""
    return infer_split(path if path.lower().endswith(_LABEL_FILE_SUFFIXES) else get_directory(path))
