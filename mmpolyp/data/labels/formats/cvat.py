"""CVAT XML of a job, a task or a project, in its "for images" and "for video" variants."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from xml.etree.ElementTree import Element

import numpy as np

from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.files.paths import (
    get_basename,
    get_directory,
    get_stem,
    infer_split,
    normalise_name,
)
from mmpolyp.data.labels.formats.annotation_shapes import build_sample, wrap_parse_errors
from mmpolyp.data.labels.formats.masks.label_map import is_lesion_class
from mmpolyp.data.labels.formats.masks.regions import MAX_RLE_PIXELS, convert_mask_to_box
from mmpolyp.data.labels.formats.text import parse_number
from mmpolyp.data.labels.formats.voc import read_xml
from mmpolyp.data.labels.records import MISSING_IMAGE, LabelledBox, LabelSet, Sample
from mmpolyp.data.labels.suggested_frames import CHECKED, UNCHECKED
from mmpolyp.data.video.reader import is_video_file
from mmpolyp.structures import shapes
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.structures.provenance import PERSON

_FRAME_STEM_PATTERN = re.compile(r'frame_(\d{6,9})', re.I)
_MAX_FRAME_COUNT = 10_000_000
_AREA_SHAPE_TAGS = ('box', 'polygon', 'ellipse', 'mask')
_NON_AREA_LABEL_TYPES = ('tag', 'points', 'polyline', 'skeleton', 'cuboid')

EMPTY_CVAT_FILE = Diagnostic(
    'empty-cvat-file', Severity.ERROR, 'Skipped CVAT tasks without shapes: their labels are unknown'
)
BETWEEN_KEYFRAMES = Diagnostic(
    'between-keyframes',
    Severity.ERROR,
    "Skipped frames between the keyframes of a track; CVAT's own export interpolates them",
)


@dataclass
class _Task:
    """One task of an export, or its only job.

    Attributes:
        video: The name of its video, which is unique in the dataset.
        source: The name of the uploaded video file, if the export states it.
        subset: Its subset in a project.
        frames: Its frame indices in that video. Without a stated end, the maximum range.
        offset: What a project adds to them, since it numbers frames across a subset's tasks.
        has_unique_source: False if another task has the same ``source``, perhaps another video.
        tracks, tags: Its ``<track>`` elements, and the ``<tag>`` elements of its frames.
    """

    video: str
    source: str
    subset: str
    size: tuple[int, int]
    frames: range
    offset: int
    has_unique_source: bool = True
    tracks: list[Element] = field(default_factory=list)
    tags: list[Element] = field(default_factory=list)


def read_cvat(tree: FileTree, file: str, label_set: LabelSet) -> list[Sample]:
    """Read the samples in an ``annotations.xml``. Add classes and diagnostics to ``label_set``."""
    root = read_xml(tree, file)
    if root.find('track') is None and root.find('image/*') is None:
        label_set.diagnostics.append(EMPTY_CVAT_FILE.with_path(file))
        return []
    label_set.classes += _get_class_names(root)
    with wrap_parse_errors(tree.get_path(file)):
        tasks = _parse_tasks(root, file)
    samples: list[Sample] = []
    samples_by_task = defaultdict(list)
    annotated_ids = {image.get('task_id') for image in root.iterfind('image') if len(image)}
    for element in root.iterfind('image'):
        image_name, task_id = element.get('name', element.get('id')), element.get('task_id')
        if task_id not in annotated_ids:
            label_set.diagnostics.append(EMPTY_CVAT_FILE.with_path(file, f'image {image_name}'))
            continue
        with wrap_parse_errors(f'{tree.get_path(file)}: image {image_name}'):
            if sample := _parse_image(tree, file, element, tasks, label_set):
                samples.append(sample)
                samples_by_task[task_id].append(sample)
    if root.find('track') is not None:
        with wrap_parse_errors(tree.get_path(file)):
            for task in tasks.values():
                samples_by_task[task.video] = _parse_tracks(tree, file, task, label_set)
                samples += samples_by_task[task.video]
    for task_samples in samples_by_task.values():
        _mark_model_negatives(task_samples)
    return samples


def _is_automatic(shape: Element) -> bool:
    """Return whether a model drew a shape or a track. Editing one makes it "semi-auto"."""
    return shape.get('source') == 'auto' and shape.get('label') not in (CHECKED, UNCHECKED)


def _mark_model_negatives(samples: list[Sample]) -> None:
    """Mark a task's untagged negative frames as model-labelled, if most of its other frames are."""
    labellers = [sample.provenance.labelled_by for sample in samples if sample.boxes]
    if 2 * labellers.count(PERSON) < len(labellers):
        for sample in samples:
            if not (sample.boxes or sample.is_checked):
                sample.mark_model_labelled()


def _get_class_names(root: Element) -> list[str]:
    """Return the labels that can have a box: by their shapes if they are used, else by type."""
    drawn = [(shape.get('label'), shape.tag) for shape in root.iterfind('image/*')]
    drawn += [(track.get('label'), shape.tag) for track in root.iter('track') for shape in track]
    area_labels = {label for label, tag in drawn if tag in _AREA_SHAPE_TAGS}
    other_labels = {label for label, tag in drawn if tag not in ('tag', 'attribute')} - area_labels
    return [
        name
        for label in root.iterfind('meta/*/labels/label')
        if (name := label.findtext('name'))
        and is_lesion_class(name)
        and label.findtext('type') not in _NON_AREA_LABEL_TYPES
        and name not in other_labels
    ]


def _parse_tasks(root: Element, file: str) -> dict[str | None, _Task]:
    """Return the tasks by id, with their tracks and tags. The only task has the id None."""
    elements = root.findall('meta/project/tasks/task')
    is_project = len(elements) > 1
    tasks: dict[str | None, _Task] = {}
    offsets: dict[str, int] = defaultdict(int)
    for element in elements if is_project else root.findall('meta')[:1] or [Element('meta')]:
        task_id = element.findtext('id') if is_project else None
        first, last, width, height = (
            element.findtext(f'.//{key}')
            for key in ('start_frame', 'stop_frame', 'original_size/width', 'original_size/height')
        )
        step = re.search(r'step=(\d+)', element.findtext('.//frame_filter') or '')
        stop = min(int(last) + 1, _MAX_FRAME_COUNT) if last else _MAX_FRAME_COUNT
        frames = range(int(first or 0), stop, int(step[1]) if step else 1)
        subset = element.findtext('subset') or ''
        tasks[task_id] = _Task(
            video=f'{file}#{task_id}' if is_project else file,
            source=element.findtext('.//source') or '',
            subset=subset,
            size=(int(width or 0), int(height or 0)),
            frames=frames,
            offset=offsets[subset],
        )
        offsets[subset] += frames.start + frames.step * len(frames)
    if not is_project and len({track.get('task_id') for track in root.iterfind('track')}) > 1:
        raise ValueError('its tracks are of tasks that <meta> lacks; export each task separately')
    sources = [task.source for task in tasks.values()]
    for task in tasks.values():
        task.has_unique_source = sources.count(task.source) == 1
    for track in root.iterfind('track'):
        _get_task(tasks, track).tracks.append(track)
    for tag in root.iterfind('tag'):
        _get_task(tasks, tag).tags.append(tag)
    return tasks


def _get_task(tasks: dict[str | None, _Task], element: Element) -> _Task:
    if task := tasks.get(None) or tasks.get(element.get('task_id')):
        return task
    raise ValueError(f'a <{element.tag}> has no task_id of <meta>; export each task separately')


def _parse_image(
    tree: FileTree, file: str, element: Element, tasks: dict[str | None, _Task], label_set: LabelSet
) -> Sample | None:
    reference = f'{element.get("subset", "")}/{element.attrib["name"]}'.lstrip('/')
    image = tree.image_index.resolve(reference, file)
    task = tasks.get(None) or tasks.get(element.get('task_id'))
    frame = _FRAME_STEM_PATTERN.fullmatch(get_stem(reference))
    if not image and task and task.source and frame:
        image = _find_video_file(tree, task)
    if not image:
        label_set.diagnostics.append(MISSING_IMAGE.with_path(file, reference))
        return None
    boxes = [_parse_shape(shape, shape.attrib['label']) for shape in element if shape.tag != 'tag']
    tags = [tag.attrib['label'] for tag in element.iterfind('tag')]
    size = int(element.get('width') or 0), int(element.get('height') or 0)
    if sample := build_sample(image, boxes, tags, size, label_set):
        sample.split = infer_split(element.get('subset', ''))
        if any(_is_automatic(shape) for shape in element if shape.tag in _AREA_SHAPE_TAGS):
            sample.mark_model_labelled()
        if task and frame and (is_video_file(image) or (len(tasks) > 1 and task.source)):
            _set_frame(sample, task, int(frame[1]) - task.offset)
    return sample


def _set_frame(sample: Sample, task: _Task, frame: int) -> None:
    sample.video = sample.image if is_video_file(sample.image) else task.video
    sample.frame_id = frame


def _parse_shape(element: Element, class_name: str) -> LabelledBox | None:
    """Return the shape's box, or None if it has no area."""

    def get_numbers(*keys: str) -> list[float]:
        return [parse_number(element.attrib[key].strip()) for key in keys]

    if element.tag == 'mask':
        rle = element.attrib['rle']
        left, top, width, height = map(int, get_numbers('left', 'top', 'width', 'height'))
        return convert_mask_to_box(_decode_rle(rle, width, height), class_name, (left, top))
    if element.tag == 'box':
        points = shapes.make_rectangle(*get_numbers('xtl', 'ytl', 'xbr', 'ybr'))
    elif element.tag == 'ellipse':
        points = shapes.make_ellipse(*get_numbers('cx', 'cy', 'rx', 'ry'))
    elif element.tag == 'polygon':
        pairs = [point.split(',') for point in element.attrib['points'].split(';')]
        points = np.array([(float(x), float(y)) for x, y in pairs])
    else:
        return None
    points = shapes.rotate_points(points, parse_number(element.get('rotation', '0')))
    return LabelledBox.from_points(points, class_name, is_polygon=element.tag != 'box')


def _decode_rle(rle: str, width: int, height: int) -> np.ndarray:
    """Decode alternating runs of 0 and 1, in row-major order within the mask's bounding box."""
    run_lengths = [int(length) for length in rle.split(',')]
    if not sum(run_lengths) == width * height <= MAX_RLE_PIXELS:
        raise ValueError(f'the run lengths of a mask do not sum to its {width}x{height} pixels')
    values = np.repeat(np.arange(len(run_lengths)) % 2, run_lengths)
    return values.astype(np.uint8).reshape(height, width)


def _parse_tracks(tree: FileTree, file: str, task: _Task, label_set: LabelSet) -> list[Sample]:
    """Return a sample for each frame of ``task``, except those between a track's keyframes."""
    if not task.tracks and not task.tags:
        label_set.diagnostics.append(EMPTY_CVAT_FILE.with_path(file, task.source or task.video))
        return []
    frame_files = _find_frame_files(tree, file, task)
    end_frame = max(frame_files, default=0) + 1  # of a track that is never marked as outside
    boxes_by_frame, interpolated_frames = defaultdict(list), set[int]()
    automatic_frames = set[int]()
    for track in task.tracks:
        keyframes = {
            int(shape.attrib['frame']) - task.offset: shape
            for shape in track
            if shape.tag != 'attribute'
        }
        visible = {
            frame
            for frame, shape in keyframes.items()
            if shape.get('outside', '').lower() not in ('1', 'true')
        }
        if task.offset and min(visible, default=0) < 0:
            raise ValueError(
                f'track {track.get("id")} starts before frame {task.offset}, which is the first of '
                'its task in the project; export each task separately'
            )
        if _is_automatic(track):
            automatic_frames |= visible
        for frame in visible:
            box = _parse_shape(keyframes[frame], track.attrib['label'])
            boxes_by_frame[frame].append(box and box._replace(instance_id=int(track.attrib['id'])))
        for frame, next_frame in pairwise([*sorted(keyframes), end_frame]):
            if frame in visible:
                interpolated_frames.update(range(frame + 1, min(next_frame, end_frame)))

    tags_by_frame = defaultdict(list)
    for tag in task.tags:
        tags_by_frame[int(tag.attrib['frame']) - task.offset].append(tag.attrib['label'])
    for frame in sorted(boxes_by_frame.keys() - frame_files.keys()):
        label_set.diagnostics.append(MISSING_IMAGE.with_path(file, f'frame {frame}'))
    samples = []
    for frame, frame_file in frame_files.items():
        if frame in interpolated_frames:
            label_set.diagnostics.append(BETWEEN_KEYFRAMES.with_path(frame_file))
            continue
        boxes, tags = boxes_by_frame[frame], tags_by_frame[frame]
        if sample := build_sample(frame_file, boxes, tags, task.size, label_set):
            sample.split = infer_split(task.subset)
            _set_frame(sample, task, frame)
            if frame in automatic_frames:
                sample.mark_model_labelled()
            samples.append(sample)
    return samples


def _find_frame_files(tree: FileTree, file: str, task: _Task) -> dict[int, str]:
    """Return the file of each frame of ``task``: an exported image, or else the video."""
    matches = map(_FRAME_STEM_PATTERN.fullmatch, set(map(get_stem, tree.get_files('image'))))
    stems = {int(match[1]) - task.offset: match[0] for match in matches if match}
    resolved = {
        frame: tree.image_index.resolve(f'{task.subset}/{stems[frame]}'.lstrip('/'), file)
        for frame in sorted(stems)
        if frame in task.frames
    }
    prefix = tree.get_export_prefix(file)
    prefix = prefix or f'{get_directory(file)}/'.lstrip('/').removesuffix('annotations/')
    if images := {key: path for key, path in resolved.items() if path and path.startswith(prefix)}:
        return images
    video = _find_video_file(tree, task)
    if not video or task.frames.stop == _MAX_FRAME_COUNT:
        raise ValueError(
            'found neither exported frames nor a unique video; export the task with "Save images", '
            f'or put {task.source or "the video"} next to the export. Export stills "for images"'
        )
    return dict.fromkeys(task.frames, video)


def _find_video_file(tree: FileTree, task: _Task) -> str | None:
    videos = tree.get_files('video')
    if source := normalise_name(get_basename(task.source)):
        videos = [video for video in videos if normalise_name(get_basename(video)) == source]
    if len(videos) != 1 or not task.has_unique_source:
        return None
    tree.consumed_files.add(videos[0])
    return videos[0]
