"""Loading a COCO file for training or evaluation, with the repairs of ``mmpolyp import``."""

import os
from pathlib import Path

from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.formats.coco import iter_coco_samples
from mmpolyp.data.labels.reading.sparse_frames import drop_unannotated_frames
from mmpolyp.data.labels.records import LabelledBox, LabelSet
from mmpolyp.data.labels.transforms.box_validation import align_with_images
from mmpolyp.data.video.reader import is_video_file
from mmpolyp.structures.coco import Coco, load_coco
from mmpolyp.structures.diagnostics import Diagnostic
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike, get_relative_path


def load_coco_labels(
    path: PathLike, image_directory: PathLike | None = None
) -> tuple[Coco, list[Diagnostic]]:
    """Load a COCO file whose boxes match its images as ``read_image`` returns them.

    Another tool's file is read as ``import`` reads it: images are found by the ends of their paths,
    boxes follow the image's size and EXIF orientation, and unreadable or unannotated images are
    skipped. Ids and all other fields are kept, and so is an entry whose image is missing.

    Args:
        image_directory: What each ``file_name`` is relative to. By default the file's directory.
    """
    if Path(path).is_dir() or Path(path).suffix.lower() in ('.xml', '.yaml', '.yml', '.zip'):
        raise MMPolypError(
            f'{path}: not a COCO file; convert it with: mmpolyp import {path} --out DIR'
        )
    coco = load_coco(path)
    if 'mmpolyp_version' in coco:
        return coco, []
    directory = Path(image_directory or Path(path).parent)
    tree, file = FileTree.from_label_file(directory / Path(path).name)
    records = {sample: record for record, sample in iter_coco_samples(tree, file, coco) if sample}
    label_set = LabelSet(tree.root, samples=list(records))
    drop_unannotated_frames(tree, label_set)
    video_frames = [sample for sample in label_set.samples if is_video_file(sample.image)]
    label_set.samples = [sample for sample in label_set.samples if not is_video_file(sample.image)]
    stated_boxes = {sample: sample.boxes for sample in label_set.samples}
    align_with_images(label_set)

    changed_boxes = {}
    for sample in label_set.samples:
        record = records[sample]
        record['width'], record['height'] = sample.size or (0, 0)
        if not os.path.isfile(directory / record['file_name']):
            record['file_name'] = get_relative_path(
                tree.get_path(sample.image), directory.resolve()
            )
        if sample.boxes != stated_boxes[sample]:
            changed_boxes[record['id']] = iter(sample.boxes)
    skipped_ids = {records[s]['id'] for s in records.keys() - {*label_set.samples, *video_frames}}
    coco['images'] = [record for record in coco['images'] if record['id'] not in skipped_ids]
    coco['annotations'] = [
        _replace_geometry(entry, next(changed_boxes[entry['image_id']]))
        if entry['image_id'] in changed_boxes
        else entry
        for entry in coco['annotations']
        if entry['image_id'] not in skipped_ids
    ]
    return coco, label_set.diagnostics


def _replace_geometry(annotation: dict, box: LabelledBox) -> dict:
    width, height = box.x2 - box.x1, box.y2 - box.y1
    return annotation | {
        'bbox': [box.x1, box.y1, width, height],
        'area': width * height,
        'segmentation': list(map(list, box.polygons)),
    }
