"""Writing the files of an import: the three splits, the summary and the preview."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from mmpolyp.data.io.images import write_image
from mmpolyp.data.labels.files.file_tree import IMPORT_SUMMARY_FILE
from mmpolyp.data.labels.output.preview import draw_preview
from mmpolyp.data.labels.output.summary import format_report_lines, format_summary
from mmpolyp.data.labels.records import LabelSet
from mmpolyp.data.splits.assignment import SPLITS
from mmpolyp.structures.coco import IMPORT_RECORD_KEY, Coco, save_coco
from mmpolyp.structures.coco_sets import map_coco_paths, select_coco_subset
from mmpolyp.utils.files import (
    get_relative_path,
    write_atomically,
)

IMPORT_PREVIEW_FILE = 'boxes.jpg'
OUTPUT_FILES = (*(f'{split}.json' for split in SPLITS), IMPORT_PREVIEW_FILE, IMPORT_SUMMARY_FILE)


def write_outputs(
    label_set: LabelSet,
    coco: Coco,
    output_directory: Path,
    split_method: str,
    settings: dict[str, Any],
) -> None:
    """Write ``OUTPUT_FILES``. ``coco`` has the samples of ``label_set``, in their order."""
    preview = draw_preview(label_set)
    get_file_name = make_file_name_mapper(label_set, output_directory)
    coco = map_coco_paths(coco, get_file_name)
    coco[IMPORT_RECORD_KEY] = {
        'settings': settings,
        'published': label_set.has_published_split,
        'notes': format_report_lines(label_set),
    }
    # A previous import is replaced only after every file of this one is written.
    with ExitStack() as stack:
        temporary_paths = {
            name: stack.enter_context(write_atomically(output_directory / name))
            for name in OUTPUT_FILES
        }
        summary = format_summary(label_set, split_method) + '\n'
        temporary_paths[IMPORT_SUMMARY_FILE].write_text(summary, 'utf-8', 'backslashreplace')
        write_image(temporary_paths[IMPORT_PREVIEW_FILE], preview, 90)
        for split in SPLITS:
            pairs = zip(coco['images'], label_set.samples, strict=True)
            images = (image for image, sample in pairs if sample.split == split)
            save_coco(temporary_paths[f'{split}.json'], select_coco_subset(coco, images))
        # A process that is killed now must not leave a new train.json with an old test.json.
        for split in SPLITS:
            (output_directory / f'{split}.json').unlink(missing_ok=True)


def make_file_name_mapper(label_set: LabelSet, output_directory: Path) -> Callable[[str], str]:
    """Return a function from ``Sample.image`` to a COCO ``file_name`` in ``output_directory``."""

    @cache
    def get_relative_directory(directory: str) -> str:
        return get_relative_path(os.path.realpath(label_set.get_path(directory)), output_directory)

    def get_file_name(image: str) -> str:
        directory, basename = os.path.split(image)
        return f'{get_relative_directory(directory)}/{basename}'

    return get_file_name
