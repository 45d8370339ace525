"""Writing synthetic clips and their COCO ground truth, for the demo and the tests."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mmpolyp.data.io.images import write_image
from mmpolyp.data.synthetic.scene import SyntheticClip
from mmpolyp.data.video.writer import open_video_writer
from mmpolyp.structures.coco import Coco, save_coco
from mmpolyp.utils.files import PathLike
from mmpolyp.utils.resizing import Size

_FPS = 25
_CRF = 20  # x264's constant rate factor


def write_clips(
    folder: PathLike,
    count: int = 2,
    frames: int = 50,
    size: Size = (256, 224),
    seed: int = 0,
    *,
    classes: Sequence[str] = ('polyp',),
    jpeg: bool = False,
    every: int = 1,
    **scene: Any,
) -> Path:
    """Write synthetic clips named ``synthetic-<seed>-<n>.mp4``, and their ``labels.json``.

    Args:
        folder: The output directory.
        count: The number of clips.
        frames: The number of frames in each clip.
        size: The frames' width and height, in pixels.
        seed: The random seed. The same arguments give the same clips.
        classes: At most four class names. With none, all frames are negative.
        jpeg: Whether to write each clip as a directory of its labelled frames, instead of an MP4.
        every: The stride between labelled frames.
        **scene: ``period``, ``panel`` and ``faults`` of ``SyntheticClip``.

    Returns:
        The path of ``labels.json``.
    """
    output_directory = Path(folder)
    width, height = size
    categories = [{'id': category_id, 'name': name} for category_id, name in enumerate(classes, 1)]
    coco: Coco = {'videos': [], 'images': [], 'annotations': [], 'categories': categories}
    instance_ids: dict[tuple[int, int], int] = {}  # by video_id and the id within the clip
    for video_id in range(1, count + 1):
        clip_name = f'synthetic-{seed}-{video_id:03d}' + ('' if jpeg else '.mp4')
        coco['videos'].append({'id': video_id, 'name': clip_name, 'fps': _FPS})
        clip = SyntheticClip(frames, size, (seed, video_id), len(classes), **scene)
        clip_path = output_directory / clip_name
        with nullcontext() if jpeg else open_video_writer(clip_path, _FPS, crf=_CRF) as write_frame:
            for frame_index, (image, lesions, _) in enumerate(clip):
                if write_frame:
                    write_frame(image)
                if frame_index % every:
                    continue
                file_name = f'{clip_name}/{frame_index:05d}.jpg' if jpeg else clip_name
                if jpeg:
                    write_image(output_directory / file_name, image)
                image_id = len(coco['images']) + 1
                coco['images'].append(
                    {'id': image_id, 'file_name': file_name, 'width': width, 'height': height}
                    | {'video_id': video_id, 'frame_id': frame_index}
                )
                for clip_instance_id, label, (x1, y1, x2, y2) in lesions:
                    key = (video_id, clip_instance_id)
                    coco['annotations'].append(
                        {
                            'id': len(coco['annotations']) + 1,
                            'image_id': image_id,
                            'category_id': label + 1,
                            'instance_id': instance_ids.setdefault(key, len(instance_ids) + 1),
                            'bbox': [x1, y1, x2 - x1, y2 - y1],
                            'area': (x2 - x1) * (y2 - y1),
                            'iscrowd': 0,
                        }
                    )
    labels_path = output_directory / 'labels.json'
    save_coco(labels_path, coco)
    return labels_path
