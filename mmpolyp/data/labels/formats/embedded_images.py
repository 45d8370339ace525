"""Label Studio tasks with base64 images, as ``suggest`` writes them and exports return them."""

import base64
from pathlib import Path

from mmpolyp.data.labels.formats.annotation_shapes import wrap_parse_errors
from mmpolyp.data.labels.suggested_frames import FrameOrigin
from mmpolyp.utils.files import read_json, write_json

JPEG_DATA_URL_PREFIX = 'data:image/jpeg;base64,'
_SNIFF_BYTES = 2**20  # the first task's image must start within these


def has_embedded_images(path: Path) -> bool:
    """Return whether ``path`` is a JSON list with a JPEG data URL."""
    if path.suffix.lower() != '.json':
        return False
    with path.open('rb') as stream:
        head = stream.read(_SNIFF_BYTES).replace(rb'\/', b'/')  # Label Studio escapes slashes
    return (
        head.lstrip(b'\xef\xbb\xbf \t\r\n').startswith(b'[')
        and JPEG_DATA_URL_PREFIX.encode() in head
    )


def extract_embedded_images(path: Path, output_directory: Path) -> None:
    """Write the tasks' images as files, and a ``tasks.json`` that refers to them by name."""
    tasks = read_json(path)
    output_directory.mkdir(parents=True)
    for task_number, task in enumerate(tasks, 1):
        with wrap_parse_errors(f'{path}: task {task_number}'):
            data = task.get('data', task)
            if data['image'].startswith(JPEG_DATA_URL_PREFIX):
                origin = FrameOrigin.from_file_name(data.pop('file_name', ''))
                file_name = origin.file_name if origin else f'task{task_number}.jpg'
                jpeg_bytes = base64.b64decode(data['image'].removeprefix(JPEG_DATA_URL_PREFIX))
                (output_directory / file_name).write_bytes(jpeg_bytes)
                data['image'] = file_name
    write_json(output_directory / 'tasks.json', tasks)
